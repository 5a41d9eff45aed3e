"""Compiles a module with IREE in a child process, or finds it in the cache."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache as remember
from pathlib import Path

from ortkiln.artifacts.archive import Archive
from ortkiln.artifacts.cache import Cache, make_key
from ortkiln.backends.interface import Program
from ortkiln.errors import CompileError
from ortkiln.graph.core import Tensor
from ortkiln.graph.structure import describe_structure
from ortkiln.options import Options

_FLAGS = (
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-vm-emit-polyglot-zip=false",
    "--mlir-print-op-on-diagnostic=false",
)


@dataclass(frozen=True)
class Job:
    """One module to compile. Its text must follow from the program's structure and the target."""

    program: Program
    weights: Sequence[Tensor]  # arguments of the compiled code, so their values are not part of the key
    target: str
    flags: Sequence[str]
    text: Callable[[], str]  # not called if the module is in the cache


def compile_module(job: Job, options: Options, warn: Callable[[str], None]) -> tuple[bytes, bool]:
    """The module, and whether it came from the cache."""
    key = make_key(
        {
            "graph": describe_structure(job.program.graph),
            "outputs": repr((job.program.output_shapes, job.program.in_place)),
            "target": job.target,
            "flags": repr(job.flags),
            "profiled": repr(job.program.timeline is not None),
            "compiler": (_compiler_folder() / "version.py").read_text(),
        }
    )
    entry, cached = Cache(options, warn).read_or_make(
        key, lambda: Archive(None, [run_compiler(job.text(), job.flags, options)])
    )
    return bytes(entry.buffers[0]), cached


@remember
def runtime_version() -> str:
    from iree._runtime.libs import version

    return f"IREE {version.VERSION}"


@remember
def _compiler_folder() -> Path:
    """Found without importing the package, which would load the compiler into this process."""
    spec = importlib.util.find_spec("iree.compiler")
    if spec is None or spec.origin is None:
        raise CompileError("the package iree-base-compiler is not installed")
    return Path(spec.origin).parent


def compiler_command() -> list[str]:
    return [str(_compiler_folder() / "_mlir_libs" / "iree-compile"), *_FLAGS, "-"]


def run_compiler(text: str, flags: Sequence[str], options: Options) -> bytes:
    timeout = options.compile_timeout
    # The compiler's own temporary files go in a folder of ours, so that a killed compiler leaves none behind.
    with tempfile.TemporaryDirectory(prefix="ortkiln-") as folder:
        environment = os.environ | {"TMPDIR": folder, "TMP": folder}
        try:
            child = subprocess.run(
                [*compiler_command(), *flags],
                input=text.encode(),
                capture_output=True,
                timeout=timeout,
                env=environment,
            )
        except subprocess.TimeoutExpired:
            raise CompileError(f"the compiler did not finish within compile_timeout ({timeout:g} s)") from None
        except OSError as error:
            raise CompileError(f"the compiler cannot be started: {error}") from error
    if child.returncode:
        diagnostics = child.stderr.decode(errors="replace")[:2000]
        raise CompileError(f"the compiler stopped with status {child.returncode}\n{diagnostics}".strip())
    return child.stdout
