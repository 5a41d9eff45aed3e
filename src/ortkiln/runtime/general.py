"""A partition's general variants, which assume nothing about sizes and are compiled when a run needs one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from ortkiln.background import BackgroundTask
from ortkiln.errors import CompileError
from ortkiln.forks import ProcessLock
from ortkiln.graph.refusals import FailedCheck
from ortkiln.graph.source import SourceGraph
from ortkiln.runtime.loaded import LoadedVariant
from ortkiln.steps.guard import Shapes
from ortkiln.variants.settings import Settings
from ortkiln.variants.variant import Draft, Variant, build_variant, draft_guard, trace_whole

# Each input's static sizes, with None for the others.
_Signature: TypeAlias = tuple[tuple[int | None, ...], ...]
# With a number, as a variant holds only one branch of an If whose branches differ in rank.
_Key: TypeAlias = tuple[_Signature, int]


class GeneralVariants:
    """One for each key. Text in the place of one says why there can be none."""

    def __init__(self, graph: SourceGraph, settings: Settings, load: Callable[[Variant], LoadedVariant]) -> None:
        self._graph, self._settings, self._load = graph, settings, load
        self._found: dict[_Key, LoadedVariant | Draft | str] = {}
        self._tasks: dict[_Key, BackgroundTask] = {}
        self._making, self._starting = ProcessLock(), ProcessLock()

    @property
    def loaded(self) -> list[LoadedVariant]:
        return [each for each in self._found.copy().values() if isinstance(each, LoadedVariant)]

    @property
    def are_loaded(self) -> bool:
        """Whether all are that were asked for in the background."""
        return all(isinstance(self._found.get(key), LoadedVariant) for key in self._tasks.copy())

    def find(self, shapes: Shapes) -> LoadedVariant | str | None:
        """None if it is yet to be compiled. Raises `FailedCheck` if it is known that it would refuse these shapes."""
        found = self._found.get(self._key(shapes))
        for task in self._tasks.copy().values():
            task.run_deferred()
        if isinstance(found, Draft):
            found.guard.bind(shapes)
            return None
        return found

    def make(self, shapes: Shapes) -> LoadedVariant | str:
        """Raises `FailedCheck`, with nothing compiled, for shapes that it would refuse."""
        graph, settings = self._graph, self._settings
        with self._making:
            key = self._key(shapes)
            try:
                if (found := self._found.get(key)) is None:
                    sizes = dict(zip(graph.inputs, key[0], strict=True))
                    example = dict(zip(graph.inputs, shapes, strict=True))
                    traced = trace_whole(graph, settings, sizes, optimistic=False, example=example)
                    found = self._found[key] = Draft(traced, draft_guard(graph, traced, settings))
                if isinstance(found, Draft):
                    found.guard.bind(shapes)
                    del self._found[key]  # Building changes the trace, even if it is interrupted.
                    found = self._load(build_variant(graph, found.traced, settings))
            except CompileError as error:
                found = str(error)
            self._found[key] = found
            return found

    def make_in_background(self, shapes: Shapes, when_done: Callable[[], None]) -> None:
        key = self._key(shapes)
        with self._starting:
            if (task := self._tasks.get(key)) and task.is_alive():
                return
            if not isinstance(self._found.get(key), LoadedVariant | str):
                task = self._tasks[key] = BackgroundTask(partial(self._work, shapes, when_done))
                task.start()

    def cancel(self) -> None:
        for task in self._tasks.copy().values():
            task.cancel()

    def _work(self, shapes: Shapes, when_done: Callable[[], None]) -> None:
        try:
            with suppress(FailedCheck):  # The next run with such shapes finds the draft, and reports it.
                self.make(shapes)
        except Exception as error:  # such as a device without memory, which a run that waited would have raised
            self._found[self._key(shapes)] = f"it does not load: {error!r}"
        when_done()

    def _key(self, shapes: Shapes) -> _Key:
        """The first of their signature whose variant, if there is one, made no choice that these shapes contradict."""
        signature, number = self._signature(shapes), 0
        with suppress(FailedCheck):
            while isinstance(found := self._found.get((signature, number)), Draft | LoadedVariant):
                if (found if isinstance(found, Draft) else found.variant).guard.bind(shapes) is not None:
                    break
                number += 1
        return signature, number

    def _signature(self, shapes: Shapes) -> _Signature:
        """Keeps the declared static sizes of the inputs that have them all right."""
        signature = []
        for name, shape in zip(self._graph.inputs, shapes, strict=True):
            static = tuple(size if isinstance(size, int) else None for size in self._graph.values[name].shape or ())
            truthful = len(static) == len(shape) and all(a in (None, b) for a, b in zip(static, shape, strict=True))
            signature.append(static if truthful else (None,) * len(shape))
        return tuple(signature)
