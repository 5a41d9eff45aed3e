"""Runs a partition with the first variant that fits, or else with a more general one or on the CPU provider."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from ortkiln.backends.interface import Allocate, NativeExecutable, SharedWeights
from ortkiln.errors import CompileError, ModelError, RefusedRun, Status
from ortkiln.forks import ProcessLock
from ortkiln.graph.refusals import FailedCheck
from ortkiln.graph.source import Array, TensorData
from ortkiln.pages import release_pages
from ortkiln.runtime.general import GeneralVariants
from ortkiln.runtime.loaded import LoadedVariant, Run, Stop
from ortkiln.runtime.overwrites import spoils_inputs
from ortkiln.variants.kernel_objects import calls_extern
from ortkiln.variants.partition import Partition
from ortkiln.variants.settings import Settings

if TYPE_CHECKING:
    from ortkiln.runtime.fallback import CpuRunner


class Runner:
    def __init__(self, partition: Partition, settings: Settings) -> None:
        self.graph, self._settings = partition.graph, settings
        load = partial(LoadedVariant, weights=SharedWeights())
        self._planned = [load(variant) for variant in partition.variants]
        self._general = GeneralVariants(self.graph, settings, load)
        self._may_fall_back = settings.allow_fallback and not any(map(calls_extern, self.graph.nodes))
        self._cpu: CpuRunner | None = None
        self._lock = ProcessLock()
        self._release_weights()

    @property
    def native_programs(self) -> list[NativeExecutable]:
        """Those that the executor can try by itself, in order. General variants join them at the end."""
        loaded = (*self._planned, *self._general.loaded)
        return [each.executable for each in loaded if isinstance(each.executable, NativeExecutable)]

    def run(self, run: Run) -> None:
        """A run that fits no planned variant needs a general one. One that is stopped goes to the CPU provider."""
        if self._may_fall_back and not self._planned:  # Whoever made such a partition has given the warning.
            self._open_cpu().run(run.inputs, run.allocate)
            return
        try:
            if not any(planned.try_run(run) for planned in self._planned):
                self._run_general(run)
        except Stop as stop:
            self._ask_cpu(run.inputs, run.allocate, stop)

    def close(self) -> None:
        self._general.cancel()

    def _run_general(self, run: Run) -> None:
        try:
            general = self._general.find(run.shapes)
            if general is None and self._answer_meanwhile(run):
                return
            general = general or self._general.make(run.shapes)
        except FailedCheck as error:
            raise Stop(error) from None
        if isinstance(general, str):
            barred = "" if self._settings.allow_fallback else ", and fallback to the CPU provider is disabled"
            raise Stop(CompileError(f"ortkiln cannot run a partition with inputs of these shapes ({general}){barred}"))
        if not general.try_run(run):
            raise CompileError("ortkiln has a bug: a program without assumptions refused its inputs")

    def _answer_meanwhile(self, run: Run) -> bool:
        """Has the CPU provider answer or refuse, and compiles only for a run that it answers. False if it cannot."""
        if not (self._may_fall_back and self._settings.options.background_compile):
            return False
        try:
            self._open_cpu().run(run.inputs, run.allocate)
        except RefusedRun as refusal:
            if refusal.status == Status.NOT_IMPLEMENTED:
                return False
            raise
        except ModelError:  # It lacks a kernel.
            return False
        self._general.make_in_background(run.shapes, self._close_cpu)
        self._close_cpu()  # The variant may have been loaded during this run.
        return True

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
        from ortkiln.runtime.fallback import CpuRunner

        with self._lock:
            threads, flushes = self._settings.threads, self._settings.flushes_subnormals
            cpu = self._cpu = self._cpu or CpuRunner(self.graph, threads, flushes, doubts_inputs=bool(self._planned))
        return cpu

    def _close_cpu(self) -> None:
        """Frees its threads and its packed weights, once no variant is awaited. A run that uses it keeps it."""
        if self._general.are_loaded:
            self._cpu = None
            self._release_weights()

    def _release_weights(self) -> None:
        """Whatever has read them has made its own copy. The pages that kernels read in place come back with a run."""
        release_pages(tensor.array for _, tensor in self.graph.all_constants())
