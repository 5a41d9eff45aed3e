"""Lowers a program for a GPU and compiles it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ortkiln.backends.gpu.library import GpuLibrary
from ortkiln.backends.gpu.prepare import KERNELS, prepare
from ortkiln.backends.gpu.schedule import GpuSchedule
from ortkiln.backends.gpu.targets import GpuTarget
from ortkiln.backends.interface import Program, StoredProgram
from ortkiln.backends.iree.compiler import Job, Lowered, compile_module
from ortkiln.backends.iree.convention import describe_call
from ortkiln.backends.iree.host import HostStyle, print_host_program
from ortkiln.options import Options
from ortkiln.steps.lowering import lower

_FLAGS = (
    "--compile-from=executable-configurations",  # the module is written at the level of IREE's HAL
    "--iree-hal-link-executables=false",
    "--iree-metal-compile-to-metallib=false",  # which needs Xcode; the driver compiles the source instead
    "--verify=false",
)
_STYLE = HostStyle("DeviceLocal", "Transfer|DispatchStorage", wide_sizes=False)
# IREE's Metal driver has 128 KiB for the kernels' bindings, at up to 256 bytes each, and reuses them only at a moment
# when none of its command buffers is alive. One outlives its signal a little, so there is room for two submissions.
_METAL_STYLE = replace(_STYLE, most_queued=256)


def compile_program(
    program: Program, target: GpuTarget, precision: str, options: Options, warn: Callable[[str], None]
) -> tuple[StoredProgram, bool]:
    """The code, and whether it came from the cache."""
    prepare(program.graph, precision)
    schedule = GpuSchedule(program.graph, KERNELS)

    def lower_all() -> Lowered:
        library = GpuLibrary(target, schedule.stored)
        library.require_room(program.graph)
        steps = lower(program.graph, schedule, program.guard, program.output_shapes, library.calls)
        host = print_host_program(steps, _METAL_STYLE if target.driver == "metal" else _STYLE)
        return Lowered("\n".join([library.text(), host]), describe_call(steps))

    job = Job(program, schedule.weights, f"{target.driver} {target.name}", _FLAGS, lower_all)
    return compile_module(job, options, warn)
