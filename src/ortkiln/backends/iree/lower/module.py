"""Lowers a program for a CPU and compiles it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from ortkiln.backends.interface import Code, Program
from ortkiln.backends.iree.compiler import Job, compile_module
from ortkiln.backends.iree.lower.board import BOARD_GLOBAL
from ortkiln.backends.iree.lower.cpu_host import RESERVE, CpuHost
from ortkiln.backends.iree.lower.cpu_library import CpuLibrary
from ortkiln.backends.iree.lower.prepare import prepare
from ortkiln.backends.iree.lower.reuse import reusable_inputs
from ortkiln.backends.iree.lower.schedule import Schedule
from ortkiln.backends.iree.lower.work import serial_up_to
from ortkiln.graph.indexing import underlying
from ortkiln.options import Options
from ortkiln.targets import Target

FLAGS = (
    "--compile-from=executable-configurations",  # the module is written at the level of IREE's HAL
    "--iree-hal-link-executables=false",
    "--iree-llvmcpu-debug-symbols=false",
    "--verify=false",
)


def compile_program(
    program: Program, target: Target, options: Options, warn: Callable[[str], None]
) -> tuple[Code, bool]:
    """The code, and whether it came from the cache."""
    schedule = schedule_program(program, target, options)
    # A profiled program writes to a log that only a session provides.
    standalone = partial(_standalone_text, program, schedule, target, options) if program.timeline is None else None
    job = Job(program, schedule.weights, target.key, FLAGS, lambda: module_text(program, schedule, target), standalone)
    module, cached = compile_module(job, options, warn)
    layout = {
        **describe_outputs(program, schedule),
        "inputs": len(program.graph.main.parameters),
        "serial_up_to": serial_up_to(program.graph, schedule),
    }
    return Code(module, schedule.weights, layout), cached


def schedule_program(program: Program, target: Target, options: Options) -> Schedule:
    """Rewrites the program's graph for the target, so it is called once."""
    prepare(program.graph, target, options)
    return Schedule(program.graph)


def module_text(program: Program, schedule: Schedule, target: Target) -> str:
    library = CpuLibrary(target, schedule.stored)
    main = CpuHost(program, schedule, library).text()
    return "\n".join([library.text(), RESERVE, BOARD_GLOBAL * ("@board" in main), main])


def _standalone_text(program: Program, schedule: Schedule, target: Target, options: Options) -> str:
    from ortkiln.backends.iree.standalone import make_standalone

    return make_standalone(program, schedule, target, options.threads or os.cpu_count() or 1).text


def describe_outputs(program: Program, schedule: Schedule) -> dict[str, Any]:
    main, reusable = program.graph.main, reusable_inputs(program, schedule)
    given = enumerate(underlying(result) for at, result in enumerate(main.results) if program.in_place[at])
    return {
        # The position and the rank of each output that the program returns.
        "returned": [[at, len(shape)] for at, shape in enumerate(program.output_shapes) if not program.in_place[at]],
        # Pairs of an input and the in-place output that may update it where it lies.
        "reusable": [[main.parameters.index(reusable[result]), at] for at, result in given if result in reusable],
    }
