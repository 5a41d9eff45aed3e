"""Runs a partition with the first variant that fits, or else with a more general one or on the CPU provider."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from ortkiln.backends.interface import Allocate, NativeExecutable, RunFailure, SharedWeights
from ortkiln.errors import CompileError, Error, InputError, ModelError, RefusedRun
from ortkiln.forks import ProcessLock
from ortkiln.graph.refusals import FailedCheck
from ortkiln.graph.source import Array, SourceGraph, TensorData
from ortkiln.runtime.overwrites import spoils_inputs
from ortkiln.steps.guard import Shapes
from ortkiln.variants.kernel_objects import calls_extern
from ortkiln.variants.partition import Partition
from ortkiln.variants.settings import Settings
from ortkiln.variants.variant import Draft, Variant, build_variant, draft_guard, trace_whole

if TYPE_CHECKING:
    from ortkiln.runtime.fallback import CpuRunner

_REMEMBERED_SHAPES = 256
# Each input's static sizes, with None for the others.
_Signature: TypeAlias = tuple[tuple[int | None, ...], ...]


class Stop(Exception):
    """Our programs cannot finish a run. `error` is the run's, unless the CPU provider knows better."""

    def __init__(
        self, error: Error, allocated: Mapping[int, tuple[int, ...]] = {}, written: Mapping[int, Array] = {}
    ) -> None:
        self.error = error
        self.allocated = allocated  # the shapes of the outputs that exist already, by position
        self.written = written  # those of them that the program may have changed


class Run(NamedTuple):
    """One run of a partition, as its caller offers it."""

    inputs: Sequence[TensorData]
    allocate: Allocate
    execute: Callable[[NativeExecutable], None]  # It raises `RunFailure` as `Executable.run` does.

    @property
    def shapes(self) -> Shapes:
        return tuple([tensor.shape for tensor in self.inputs])


class _Loaded:
    def __init__(self, variant: Variant, weights: SharedWeights) -> None:
        self.variant = variant  # keeps alive what the keys of the shared weights refer to
        self.executable = variant.compiled.load(weights)
        self._bind = lru_cache(_REMEMBERED_SHAPES)(variant.guard.bind)

    def try_run(self, run: Run) -> bool:
        """False, with no output made, if an assumption does not hold. Raises `Stop` for any other check."""
        try:
            binding = self._bind(run.shapes)
        except FailedCheck as error:
            raise Stop(error) from None
        if binding is None:
            return False
        outputs = [run.allocate(position, shape) for position, shape in binding.outputs]
        try:
            try:
                if isinstance(self.executable, NativeExecutable):
                    run.execute(self.executable)
                else:
                    self.executable.run([tensor.array for tensor in run.inputs], binding.sizes, outputs, run.allocate)
            except RunFailure as stop:
                self.variant.guard.fail(stop.failure, binding.sizes)
                return False
        except InputError as error:  # also for a tensor beyond the device's limits
            # A device with memory of its own copies a result to the host only after a whole run.
            is_native, given = isinstance(self.executable, NativeExecutable), zip(binding.outputs, outputs, strict=True)
            written = {at: output for (at, _), output in given if is_native or not isinstance(output, np.ndarray)}
            raise Stop(error, dict(binding.outputs), written) from None
        return True


class Runner:
    def __init__(self, partition: Partition, settings: Settings) -> None:
        self.graph, self._settings = partition.graph, settings
        self._weights: SharedWeights = {}
        self._planned = [_Loaded(variant, self._weights) for variant in partition.variants]
        self._general: dict[_Signature, _Loaded | Draft | str] = {}  # the text says why there can be none
        self._may_fall_back = settings.allow_fallback and not any(map(calls_extern, self.graph.nodes))
        self._cpu: CpuRunner | None = None
        self._lock = ProcessLock()

    @property
    def native_programs(self) -> list[NativeExecutable]:
        """Those that the executor can try by itself, in order. General variants join them at the end."""
        loaded = (each for each in (*self._planned, *self._general.copy().values()) if isinstance(each, _Loaded))
        return [each.executable for each in loaded if isinstance(each.executable, NativeExecutable)]

    def run(self, run: Run) -> None:
        """A run that fits no planned variant gets a general one. One that is stopped goes to the CPU provider."""
        if self._may_fall_back and not self._planned:  # Whoever made such a partition has given the warning.
            self._open_cpu().run(run.inputs, run.allocate)
            return
        try:
            if not any(planned.try_run(run) for planned in self._planned):
                self._run_general(run)
        except Stop as stop:
            self._ask_cpu(run.inputs, run.allocate, stop)

    def _run_general(self, run: Run) -> None:
        shapes = run.shapes
        signature = _signature(self.graph, shapes)
        if not isinstance(self._general.get(signature), _Loaded | str):  # Only those runs wait that need a compilation.
            with self._lock:
                self._make_general(signature, shapes)
        general = self._general[signature]
        if not isinstance(general, _Loaded):
            barred = "" if self._settings.allow_fallback else ", and fallback to the CPU provider is disabled"
            raise Stop(CompileError(f"ortkiln cannot run a partition with inputs of these shapes ({general}){barred}"))
        if not general.try_run(run):
            raise CompileError("ortkiln has a bug: a program without assumptions refused its inputs")

    def _make_general(self, signature: _Signature, shapes: Shapes) -> None:
        graph, settings = self.graph, self._settings
        try:
            if signature not in self._general:
                traced = trace_whole(graph, settings, dict(zip(graph.inputs, signature, strict=True)), optimistic=False)
                self._general[signature] = Draft(traced, draft_guard(graph, traced, settings))
            if isinstance(draft := self._general[signature], Draft):
                draft.guard.bind(shapes)  # Nothing is compiled for shapes that would be refused.
                del self._general[signature]  # Building changes the trace, even if it is interrupted.
                self._general[signature] = _Loaded(build_variant(graph, draft.traced, settings), self._weights)
        except FailedCheck as error:
            raise Stop(error) from None
        except CompileError as error:
            self._general[signature] = str(error)

    def _ask_cpu(self, inputs: Sequence[TensorData], allocate: Allocate, stop: Stop) -> None:
        ours = stop.error
        is_final = isinstance(ours, FailedCheck) and ours.is_final
        if not self._may_fall_back or is_final or spoils_inputs(self.graph, inputs, stop.written):
            raise ours

        def allocate_again(position: int, shape: tuple[int, ...]) -> Array:
            if stop.allocated.get(position, shape) != shape:  # ONNX Runtime lets no output change its shape.
                raise ModelError(f"the CPU provider gives an output another shape, {list(shape)}")
            return allocate(position, shape)

        try:
            self._open_cpu().run(inputs, allocate_again)
        except RefusedRun as theirs:
            raise RefusedRun(f"{ours}. The CPU provider refuses too: {theirs}", theirs.status) from theirs
        except ModelError as error:
            raise ours from error
        # Without the sizes, as each text is logged once.
        cause = f"ortkiln does not take some inputs of {ours.origin}" if isinstance(ours, FailedCheck) else ours
        self._settings.warn(f"{cause}; the CPU provider runs it for them")

    def _open_cpu(self) -> CpuRunner:
        if self._cpu is None:
            from ortkiln.runtime.fallback import CpuRunner

            with self._lock:
                threads, flushes = self._settings.threads, self._settings.flushes_subnormals
                self._cpu = self._cpu or CpuRunner(self.graph, threads, flushes, doubts_inputs=bool(self._planned))
        return self._cpu


def _signature(graph: SourceGraph, shapes: Shapes) -> _Signature:
    """Keeps the declared static sizes of the inputs that have them all right."""
    signature = []
    for name, shape in zip(graph.inputs, shapes, strict=True):
        static = tuple(size if isinstance(size, int) else None for size in graph.values[name].shape or ())
        truthful = len(static) == len(shape) and all(a in (None, b) for a, b in zip(static, shape, strict=True))
        signature.append(static if truthful else (None,) * len(shape))
    return tuple(signature)
