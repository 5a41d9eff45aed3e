"""Compiles a program with IREE in a child process, or finds it in the cache."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache as remember
from pathlib import Path

from ortkiln.artifacts import cache
from ortkiln.backends.interface import Executable, Program
from ortkiln.backends.iree.lower.commands import RESERVE
from ortkiln.backends.iree.lower.host import Host
from ortkiln.backends.iree.lower.library import Library
from ortkiln.backends.iree.lower.prepare import prepare
from ortkiln.backends.iree.lower.reuse import reusable_inputs
from ortkiln.backends.iree.lower.schedule import Schedule
from ortkiln.errors import CompileError
from ortkiln.graph.core import Tensor
from ortkiln.graph.structure import describe_structure
from ortkiln.options import Options
from ortkiln.targets import Target

_FLAGS = (
    "--compile-from=executable-configurations",  # the module is written at the level of IREE's HAL
    "--iree-hal-link-executables=false",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-vm-emit-polyglot-zip=false",
    "--mlir-print-op-on-diagnostic=false",
    "--verify=false",
)


@dataclass(frozen=True)
class CompiledProgram:
    program: Program
    module: bytes
    weights: list[Tensor]
    reusable: dict[Tensor, Tensor]
    cached: bool

    def load(self, driver: str, threads: int) -> Executable:
        from ortkiln.backends.iree.runtime import LoadedProgram

        return LoadedProgram(self.program, self.module, self.weights, self.reusable, driver, threads)


def build(program: Program, target: Target, options: Options, warn: Callable[[str], None]) -> CompiledProgram:
    prepare(program.graph, target, bfloat16=options.precision == "bf16")
    schedule = Schedule(program.graph)
    reusable = reusable_inputs(program, schedule)
    # Weights are arguments of the compiled code, so their values are not part of the key.
    key = cache.make_key(
        {
            "graph": describe_structure(program.graph),
            "outputs": repr((program.output_shapes, program.in_place)),
            "target": target.name,
            "profiled": repr(program.timeline is not None),
            "compiler": (_compiler_folder() / "version.py").read_text(),
        }
    )
    if (module := cache.read(options.cache_dir, key)) is not None:
        return CompiledProgram(program, module, schedule.weights, reusable, cached=True)
    module = run_compiler(module_text(program, schedule, target), options.compile_timeout)
    try:
        cache.write(options.cache_dir, key, module)
    except OSError as error:
        warn(f"ortkiln cannot write to its cache, so the next session will compile again: {error}")
    return CompiledProgram(program, module, schedule.weights, reusable, cached=False)


def module_text(program: Program, schedule: Schedule, target: Target) -> str:
    library = Library(target, schedule.stored)
    main = Host(program, schedule, library).text()
    return "\n".join([library.text(), RESERVE, main])


@remember
def _compiler_folder() -> Path:
    """Found without importing the package, which would load the compiler into this process."""
    spec = importlib.util.find_spec("iree.compiler")
    if spec is None or spec.origin is None:
        raise CompileError("the package iree-base-compiler is not installed")
    return Path(spec.origin).parent


def compiler_command() -> list[str]:
    return [str(_compiler_folder() / "_mlir_libs" / "iree-compile"), *_FLAGS, "-"]


def run_compiler(text: str, timeout: float) -> bytes:
    # The compiler's own temporary files go in a folder of ours, so that a killed compiler leaves none behind.
    with tempfile.TemporaryDirectory(prefix="ortkiln-") as folder:
        environment = os.environ | {"TMPDIR": folder, "TMP": folder}
        try:
            child = subprocess.run(
                compiler_command(), input=text.encode(), capture_output=True, timeout=timeout, env=environment
            )
        except subprocess.TimeoutExpired:
            raise CompileError(f"the compiler did not finish within compile_timeout ({timeout:g} s)") from None
        except OSError as error:
            raise CompileError(f"the compiler cannot be started: {error}") from error
    if child.returncode:
        diagnostics = child.stderr.decode(errors="replace")[:2000]
        raise CompileError(f"the compiler stopped with status {child.returncode}\n{diagnostics}".strip())
    return child.stdout
