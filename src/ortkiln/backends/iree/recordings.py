"""Keeps the commands of recent runs, so that a run with the same sizes and buffers only submits them again."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from ortkiln.backends.iree.device import Allocation, ContextBound

_MOST_RECORDINGS = 16
_Key: TypeAlias = tuple[int, ...]


class RecordedRun(ContextBound):
    def __init__(self, results: Any, watched: Sequence[object], context: AbstractContextManager[None]) -> None:
        super().__init__(context)
        self.results = results  # of `main`, in a VmVariantList
        self._watched = watched

    @property
    def commands(self) -> Any:
        return self.results.get_as_ref(len(self.results) - 2)


class RecordedRuns:
    """Commands keep their buffers alive, so a recording goes once one of those is released, or a slot replaced."""

    def __init__(self, context: AbstractContextManager[None]) -> None:
        self._context = context
        self._kept: dict[_Key, RecordedRun] = {}  # the latest comes last

    def find(self, buffers: Sequence[Allocation], sizes: Sequence[int]) -> RecordedRun | None:
        key = _key(buffers, sizes)
        if recording := self._kept.pop(key, None):
            self._kept[key] = recording
        return recording

    def keep(self, buffers: Sequence[Allocation], sizes: Sequence[int], results: Any) -> None:
        if results.get_variant(len(results) - 1):  # These commands too may use a slot's former buffer.
            self._kept.clear()
            return
        key, owner = _key(buffers, sizes), weakref.ref(self)  # A cycle would delay the release of device memory.

        def forget(_: object) -> None:
            if recordings := owner():
                recordings._kept.pop(key, None)

        self._kept[key] = RecordedRun(results, [weakref.ref(buffer, forget) for buffer in buffers], self._context)
        for oldest in list(self._kept)[:-_MOST_RECORDINGS]:
            self._kept.pop(oldest, None)


def _key(buffers: Sequence[Allocation], sizes: Sequence[int]) -> _Key:
    return *map(id, buffers), *sizes
