"""Runs a partition with the first variant whose assumptions hold, and makes a more general one if none does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ortkiln.backends.interface import Allocate, HostExecutable, RunFailure, SharedWeights
from ortkiln.errors import CompileError
from ortkiln.forks import ProcessLock
from ortkiln.graph.source import SourceGraph, TensorData
from ortkiln.planner.contract import Call, Contract, Shapes
from ortkiln.planner.partition import Partition
from ortkiln.planner.settings import Settings
from ortkiln.planner.variant import Variant, build_variant, trace_whole

if TYPE_CHECKING:
    from ortkiln.planner.fallback import CpuRunner

_REMEMBERED_SHAPES = 256
# Each input's static sizes, with None for the others.
_Signature: TypeAlias = tuple[tuple[int | None, ...], ...]


class Shortcut(NamedTuple):
    """A run whose outputs' shapes are all known, for a caller that has addresses."""

    call: Call
    executable: HostExecutable
    contract: Contract

    def run(self, spans: bytes) -> None:
        try:
            self.executable.run_at(spans, self.call.sizes)
        except RunFailure as stop:
            self.contract.fail(stop.failure, self.call.sizes)
            raise


class _Loaded:
    def __init__(self, variant: Variant, weights: SharedWeights) -> None:
        self._variant = variant  # keeps alive what the keys of the shared weights refer to
        self._executable = variant.compiled.load(weights)
        self.prepare = lru_cache(_REMEMBERED_SHAPES)(variant.contract.prepare)

    def shortcut(self, call: Call) -> Shortcut | None:
        if not isinstance(self._executable, HostExecutable) or self._variant.contract.may_be_wrong:
            return None
        return Shortcut(call, self._executable, self._variant.contract)

    def try_run(self, inputs: Sequence[TensorData], shapes: Shapes, allocate: Allocate) -> bool:
        """False, with no output made, if an assumption does not hold."""
        call = self.prepare(shapes)
        if call is None:
            return False
        outputs = [allocate(position, shape) for position, shape in call.outputs]
        try:
            self._executable.run([tensor.array for tensor in inputs], call.sizes, outputs, allocate)
        except RunFailure as stop:
            self._variant.contract.fail(stop.failure, call.sizes)
            return False
        return True


class Runner:
    def __init__(self, partition: Partition, settings: Settings) -> None:
        self._graph, self._settings = partition.graph, settings
        self._weights: SharedWeights = {}
        self._planned = [_Loaded(variant, self._weights) for variant in partition.variants]
        self._general: dict[_Signature, _Loaded | CpuRunner] = {}
        self._lock = ProcessLock()

    def run(self, inputs: Sequence[TensorData], allocate: Allocate) -> None:
        shapes = tuple([tensor.shape for tensor in inputs])
        for planned in self._planned:
            if planned.try_run(inputs, shapes, allocate):
                return
        signature = _signature(self._graph, shapes)
        if signature not in self._general:  # Only those runs wait that need a compilation.
            with self._lock:
                if signature not in self._general:
                    self._general[signature] = self._make_general(signature)
        general = self._general[signature]
        if not isinstance(general, _Loaded):
            general.run(inputs, allocate)
        elif not general.try_run(inputs, shapes, allocate):
            raise CompileError("ortkiln has a bug: a program without assumptions refused its inputs")

    def find_shortcut(self, shapes: Shapes) -> Shortcut | None:
        for planned in self._planned:
            if call := planned.prepare(shapes):
                return planned.shortcut(call) if len(call.outputs) == len(self._graph.outputs) else None
        return None

    def _make_general(self, signature: _Signature) -> _Loaded | CpuRunner:
        try:
            shapes = dict(zip(self._graph.inputs, signature, strict=True))
            traced = trace_whole(self._graph, self._settings, shapes, optimistic=False)
            return _Loaded(build_variant(self._graph, traced, self._settings), self._weights)
        except CompileError as error:
            problem = f"ortkiln cannot run a partition with inputs of these shapes ({error})"
            if not self._settings.allow_fallback:
                raise CompileError(f"{problem}, and fallback to the CPU provider is disabled") from error
            self._settings.warn(f"{problem}; the CPU provider runs it for them")
            from ortkiln.planner.fallback import CpuRunner

            return CpuRunner(self._graph, self._settings.threads)


def _signature(graph: SourceGraph, shapes: Shapes) -> _Signature:
    """Keeps the declared static sizes of the inputs that have them all right."""
    signature = []
    for name, shape in zip(graph.inputs, shapes, strict=True):
        static = tuple(size if isinstance(size, int) else None for size in graph.values[name].shape or ())
        truthful = len(static) == len(shape) and all(a in (None, b) for a, b in zip(static, shape, strict=True))
        signature.append(static if truthful else (None,) * len(shape))
    return tuple(signature)
