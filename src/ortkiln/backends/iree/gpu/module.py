"""Lowers a program for a GPU and compiles it."""

from __future__ import annotations

from collections.abc import Callable

from ortkiln.backends.interface import Code, Program
from ortkiln.backends.iree.compiler import Job, compile_module
from ortkiln.backends.iree.gpu.convention import SIZES_OFFSET
from ortkiln.backends.iree.gpu.host import RESERVE, GpuHost
from ortkiln.backends.iree.gpu.library import GpuLibrary
from ortkiln.backends.iree.gpu.prepare import prepare
from ortkiln.backends.iree.gpu.schedule import GpuSchedule
from ortkiln.backends.iree.gpu.targets import GpuTarget
from ortkiln.backends.iree.lower.module import describe_outputs
from ortkiln.options import Options

_FLAGS = (
    "--compile-from=executable-configurations",  # the module is written at the level of IREE's HAL
    "--iree-hal-link-executables=false",
    "--iree-metal-compile-to-metallib=false",  # which needs Xcode; the driver compiles the source instead
    "--verify=false",
)


def compile_program(
    program: Program, target: GpuTarget, precision: str, options: Options, warn: Callable[[str], None]
) -> tuple[Code, bool]:
    """The code, and whether it came from the cache."""
    prepare(program.graph, precision)
    schedule = GpuSchedule(program.graph)

    def text() -> str:
        library = GpuLibrary(target, schedule.stored)
        main = GpuHost(program, schedule, library).text()
        return "\n".join([library.text(), RESERVE, main])

    job = Job(program, schedule.weights, f"{target.driver} {target.name}", _FLAGS, text)
    module, cached = compile_module(job, options, warn)
    reads = [len(node.attrs["symbols"]) for node in program.graph.main.walk() if node.op == "read"]
    layout = {**describe_outputs(program, schedule), "status_bytes": SIZES_OFFSET + 8 * max(reads, default=0)}
    return Code(module, schedule.weights, layout), cached
