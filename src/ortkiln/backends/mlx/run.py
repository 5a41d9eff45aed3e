"""The state of one run. MLX is lazy: steps only describe arrays, until the run waits for some."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, TypeAlias

import mlx.core as mx

from ortkiln.backends.interface import RunFailure
from ortkiln.backends.timeline import KernelRun

Step: TypeAlias = Callable[["MlxRun"], None]


class Routine(NamedTuple):
    """A block. Its numbers are slots of `MlxRun.values`."""

    parameters: Sequence[int]
    steps: Sequence[tuple[Step, Sequence[int]]]  # each with the slots that nothing reads after it
    results: Sequence[int]


class MlxRun:
    def __init__(self, values: Sequence[Any]) -> None:
        self.values = list(values)  # arrays, sizes and shapes
        self.doubts: list[tuple[int, mx.array]] = []  # a failure, and whether it has happened
        self.kernels: list[KernelRun] = []
        self._cancelled = False

    def call(self, routine: Routine, arguments: Sequence[mx.array]) -> list[Any]:
        values = self.values
        self.assign(routine.parameters, arguments)
        for step, released in routine.steps:
            step(self)
            for slot in released:  # MLX reuses the memory of an array only if nothing else refers to it.
                values[slot] = None
        return [values[slot] for slot in routine.results]

    def assign(self, slots: Sequence[int], values: Sequence[Any]) -> None:
        for slot, value in zip(slots, values, strict=True):
            self.values[slot] = value

    def wait(self, *arrays: mx.array) -> None:
        """Computes the arrays, and raises if anything has failed so far."""
        if self._cancelled:
            raise CancelledError
        doubts, self.doubts = self.doubts, []
        mx.eval(*arrays, *(happened for _, happened in doubts))
        for failure, happened in doubts:
            if happened.item():
                raise RunFailure(failure)

    def cancel(self) -> None:
        """Ends the run when it next waits. For other threads."""
        self._cancelled = True
