"""Lowers a program for a GPU and compiles it."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

from ortkiln.backends.gpu.library import GpuLibrary
from ortkiln.backends.gpu.prepare import KERNELS, prepare
from ortkiln.backends.gpu.schedule import GpuSchedule
from ortkiln.backends.gpu.targets import GpuTarget
from ortkiln.backends.interface import Program, StoredProgram
from ortkiln.backends.iree.compiler import Job, Lowered, compile_module
from ortkiln.backends.iree.convention import describe_call
from ortkiln.backends.iree.host import HostStyle, print_host_program
from ortkiln.fusions.names import kernel_kind
from ortkiln.graph import cost, dims
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim
from ortkiln.options import Options
from ortkiln.steps.lowering import length_of, lower
from ortkiln.steps.records import Dispatch, walk

_FLAGS = (
    "--compile-from=executable-configurations",  # the module is written at the level of IREE's HAL
    "--iree-hal-link-executables=false",
    "--iree-metal-compile-to-metallib=false",  # which needs Xcode; the driver compiles the source instead
    "--verify=false",
)
_STYLE = HostStyle("DeviceLocal", "Transfer|DispatchStorage", wide_sizes=False, keeps_commands=True)
# IREE's Metal driver has 128 KiB for the kernels' bindings, at up to 256 bytes each, and reuses them only at a moment
# when none of its command buffers is alive. One outlives its signal a little, so there is room for two submissions.
_METAL_STYLE = replace(_STYLE, most_queued=256, keeps_commands=False)


def compile_program(
    program: Program, target: GpuTarget, precision: str, options: Options, warn: Callable[[str], None]
) -> tuple[StoredProgram, bool]:
    """The code, and whether it came from the cache."""
    prepare(program.graph, precision)
    schedule = GpuSchedule(program.graph, KERNELS)
    nodes = list(program.graph.main.walk())

    def lower_all() -> Lowered:
        library = GpuLibrary(target, schedule.stored)
        library.require_room(program.graph)
        steps = lower(program.graph, schedule, program.guard, program.output_shapes, library.calls)
        dispatched = (step.node for step in walk(steps.steps) if isinstance(step, Dispatch))
        notes = {number: _notes_for(nodes[number], schedule.stored) for number in dispatched}
        host = print_host_program(steps, _METAL_STYLE if target.driver == "metal" else _STYLE, notes)
        return Lowered("\n".join([library.text(), host]), describe_call(steps, notes))

    # The same code serves profiles, and all models that differ only in their names.
    job = Job(replace(program, timeline=None), schedule.weights, f"{target.driver} {target.name}", _FLAGS, lower_all)
    stored, cached = compile_module(job, options, warn)
    names = {at: [nodes[int(at)].origin, kernel_kind(nodes[int(at)])] for at in stored.layout["notes"]}
    return replace(stored, layout={**stored.layout, "kernels": names}), cached


def _notes_for(node: Tensor, stored: Container[Tensor]) -> list[Dim]:
    return [dims.total(cost.reads(node, stored).values()) + length_of(node), *cost.products(node), *node.shape]
