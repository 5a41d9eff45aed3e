"""Lowers a program for a CPU and compiles it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ortkiln.backends.cpu.encoding import encode_program
from ortkiln.backends.cpu.library import CpuLibrary
from ortkiln.backends.cpu.machine_code import compile_libraries
from ortkiln.backends.cpu.notes import notes_for
from ortkiln.backends.cpu.plain import FLAGS, HOST_STYLE
from ortkiln.backends.cpu.prepare import KERNELS, prepare
from ortkiln.backends.cpu.standalone import Standalone, make_standalone
from ortkiln.backends.interface import Program, StoredProgram
from ortkiln.backends.iree.compiler import Job, Lowered, compile_module, compile_text
from ortkiln.backends.iree.convention import describe_call
from ortkiln.backends.iree.host import print_host_program
from ortkiln.forks import cached_property
from ortkiln.fusions.names import kernel_kind
from ortkiln.graph.dims import Dim
from ortkiln.graph.source import ElementType
from ortkiln.options import Options
from ortkiln.steps.lowering import lower
from ortkiln.steps.records import Dispatch, StepList, walk
from ortkiln.steps.schedule import Schedule
from ortkiln.targets import Target


class CpuModule:
    """A program's kernels and steps, which are generated only if the cache lacks its code."""

    def __init__(self, program: Program, target: Target, options: Options) -> None:
        prepare(program.graph, target, options)
        self._program, self._options, self._schedule = program, options, Schedule(program.graph, KERNELS)
        self._library = CpuLibrary(target, self._schedule.stored)

    def compile(self, warn: Callable[[str], None], *, for_executor: bool) -> tuple[StoredProgram, bool]:
        """The code, and whether it came from the cache."""
        flags, make = ((), self._for_executor) if for_executor else (FLAGS, self._for_iree)
        job = Job(self._program, self._schedule.weights, self._library.target.key, flags, make)
        stored, cached = compile_module(job, self._options, warn, partial(self._compile_standalone, warn))
        return self._with_names(stored) if for_executor else stored, cached

    def standalone(self, threads: int, output_types: Sequence[ElementType] = ()) -> Standalone:
        return make_standalone(self._for_iree(), self._program, self._schedule.weights, threads, output_types)

    def _compile_standalone(self, warn: Callable[[str], None]) -> tuple[str, bytes]:
        source = self.standalone(self._options.threads)
        return source.text, compile_text(source.text, source.flags, self._options, warn)

    @cached_property
    def _steps(self) -> StepList:
        program = self._program
        self._library.require_room(program.graph)
        return lower(program.graph, self._schedule, program.guard, program.output_shapes, self._library.calls)

    def _with_names(self, stored: StoredProgram) -> StoredProgram:
        """For profiles. Models that differ only in their names share an entry of the cache, so that has numbers."""
        nodes = list(self._program.graph.main.walk())
        names = {str(at): [nodes[at].origin, kernel_kind(nodes[at])] for at in stored.layout["dispatched"]}
        return replace(stored, layout={"kernels": names})

    def _for_iree(self) -> Lowered:
        host = print_host_program(self._steps, HOST_STYLE)
        return Lowered("\n".join([self._library.text(for_executor=False), host]), describe_call(self._steps))

    def _for_executor(self) -> Lowered:
        steps, nodes = self._steps, list(self._program.graph.main.walk())
        is_profiled, executables = self._program.timeline is not None, self._library.executables
        last_calls = {step.node: step for step in walk(steps.steps) if isinstance(step, Dispatch)}

        def notes(step: Dispatch) -> list[Dim]:
            is_last = step is last_calls[step.node]
            return notes_for(step, nodes[step.node], self._schedule.stored, is_last=is_last) if is_profiled else []

        def make_module(text: str) -> bytes:
            objects = {each.name: each.linked.code if each.linked else None for each in executables}
            return encode_program(
                steps,
                [entry.name for each in executables for entry in each.entries],
                compile_libraries(text, objects, self._options),
                self._library.scratch_bytes,
                notes,
            )

        return Lowered(self._library.text(for_executor=True), {"dispatched": list(last_calls)}, make_module)
