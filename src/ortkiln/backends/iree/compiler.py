"""Compiles a module with IREE, or finds it in the cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from ortkiln.artifacts.archive import Archive
from ortkiln.artifacts.cache import Cache, make_key
from ortkiln.backends.interface import Program, StoredProgram
from ortkiln.backends.iree.toolchain import compiler_identity, run_tool
from ortkiln.errors import CompileError, CompileTimeout
from ortkiln.graph.core import Tensor
from ortkiln.graph.structure import describe_structure
from ortkiln.options import Options

_FLAGS = (
    "--iree-opt-strip-assertions=false",  # from O1 on, IREE would drop our checks of sizes and indices
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-vm-emit-polyglot-zip=false",
    "--mlir-print-op-on-diagnostic=false",
)


class Lowered(NamedTuple):
    text: str
    layout: Mapping[str, Any]  # as in `StoredProgram`
    make_module: Callable[[str], bytes] | None = None  # from the text, if `iree-compile` is not to


@dataclass(frozen=True)
class Job:
    """One module to compile. It must follow from the program's structure, its guard and the target."""

    program: Program
    weights: Sequence[Tensor]  # arguments of the compiled code, so their values are not part of the key
    target: str
    flags: Sequence[str]
    lower: Callable[[], Lowered]  # not called if the module is in the cache


def compile_module(
    job: Job, options: Options, warn: Callable[[str], None], standalone: Callable[[], tuple[str, bytes]] | None = None
) -> tuple[StoredProgram, bool]:
    """The module, and whether it came from the cache. If files are kept, `standalone` gives their text and module."""
    program, lower = job.program, cache(job.lower)
    source = {
        "graph": describe_structure(program.graph),
        "guard": program.guard.describe(),
        "outputs": repr(program.output_shapes),
        "profiled": repr(program.timeline is not None),
        "target": job.target,
    }
    try:
        entry, cached = _find_or_compile(source, job.flags, lower, options, warn)
    except CompileError:
        if options.save_intermediates:
            _keep(warn, lower().text)
        raise
    stored = StoredProgram(bytes(entry.buffers[0]), job.weights, entry.content)
    if options.save_intermediates or options.enable_ep_context_cache:
        try:
            text, module = standalone() if standalone else (lower().text, stored.module)
            _keep(warn, text if options.save_intermediates else None, module, job.weights)
        except CompileError as error:
            warn(f"ortkiln cannot keep a program's files for iree-run-module: {error}")
    return stored, cached


def compile_text(text: str, flags: Sequence[str], options: Options, warn: Callable[[str], None]) -> bytes:
    """`run_compiler` through the cache."""
    entry, _ = _find_or_compile({"text": text}, flags, lambda: Lowered(text, {}), options, warn)
    return bytes(entry.buffers[0])


def _find_or_compile(
    source: Mapping[str, str],
    flags: Sequence[str],
    lower: Callable[[], Lowered],
    options: Options,
    warn: Callable[[str], None],
) -> tuple[Archive, bool]:
    """`source` tells the module from every other."""
    parts = {**source, "flags": repr(_all_flags(flags, options)), "compiler": compiler_identity(options)}
    store, key, timeout_key = Cache(options, warn), make_key(parts), make_key(parts | {"outcome": "timeout"})

    def make() -> Archive:
        if (earlier := store.read(timeout_key)) and (seconds := earlier.content["seconds"]) >= options.compile_timeout:
            raise CompileTimeout(
                f"the compiler did not finish within compile_timeout ({seconds:g} s) before; a longer one tries again"
            )
        text, layout, make_module = lower()
        try:
            return Archive(layout, [make_module(text) if make_module else run_compiler(text, flags, options)])
        except CompileTimeout:
            store.write(timeout_key, Archive({"seconds": options.compile_timeout}, []))
            raise

    return store.read_or_make(key, make)


def _keep(
    warn: Callable[[str], None], text: str | None, module: bytes | None = None, weights: Sequence[Tensor] = ()
) -> None:
    from ortkiln.backends.iree.intermediates import keep_files  # It loads IREE's runtime, which a CPU does without.

    keep_files(warn, text, module, weights)


def run_compiler(text: str, flags: Sequence[str], options: Options) -> bytes:
    return run_tool([*_all_flags(flags, options), "-"], text.encode(), options)


def _all_flags(flags: Sequence[str], options: Options) -> list[str]:
    return [*_FLAGS, f"--iree-opt-level={options.opt_level}", *flags]
