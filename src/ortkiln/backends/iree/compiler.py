"""Compiles a module with IREE, or finds it in the cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ortkiln.artifacts.archive import Archive
from ortkiln.artifacts.cache import Cache, make_key
from ortkiln.backends.interface import Program
from ortkiln.backends.iree.extension import VERSION
from ortkiln.backends.iree.intermediates import keep_files
from ortkiln.backends.iree.toolchain import compiler_identity, run_tool
from ortkiln.errors import CompileError
from ortkiln.graph.core import Tensor
from ortkiln.graph.structure import describe_structure
from ortkiln.options import Options

_FLAGS = (
    "--iree-opt-strip-assertions=false",  # from O1 on, IREE would drop our checks of sizes and indices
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
    standalone_text: Callable[[], str] | None = None  # the form for IREE's own tools, if they cannot run `text`


def compile_module(job: Job, options: Options, warn: Callable[[str], None]) -> tuple[bytes, bool]:
    """The module, and whether it came from the cache."""
    source = {
        "graph": describe_structure(job.program.graph),
        "outputs": repr((job.program.output_shapes, job.program.in_place)),
        "profiled": repr(job.program.timeline is not None),
    }
    try:
        module, cached = _find_or_compile(job, source, options, warn)
    except CompileError:
        if options.save_intermediates:
            keep_files(warn, job.text())
        raise
    if options.save_intermediates or options.enable_ep_context_cache:
        _keep(job, module, options, warn)
    return module, cached


def _find_or_compile(
    job: Job, source: Mapping[str, str], options: Options, warn: Callable[[str], None]
) -> tuple[bytes, bool]:
    """`source` tells the job's text from every other."""
    flags = repr(_all_flags(job.flags, options))
    key = make_key({**source, "target": job.target, "flags": flags, "compiler": compiler_identity(options)})
    entry, cached = Cache(options, warn).read_or_make(
        key, lambda: Archive(None, [run_compiler(job.text(), job.flags, options)])
    )
    return bytes(entry.buffers[0]), cached


def _keep(job: Job, module: bytes, options: Options, warn: Callable[[str], None]) -> None:
    if job.standalone_text:
        try:
            text = job.standalone_text()
            standalone = replace(job, text=lambda: text)
            job, module = standalone, _find_or_compile(standalone, {"text": text}, options, warn)[0]
        except CompileError as error:
            warn(f"iree-run-module cannot run the files that ortkiln keeps next: {error}")
    keep_files(warn, job.text() if options.save_intermediates else None, module, job.weights)


def runtime_version() -> str:
    return f"IREE {VERSION}"


def run_compiler(text: str, flags: Sequence[str], options: Options) -> bytes:
    return run_tool([*_all_flags(flags, options), "-"], text.encode(), options)


def _all_flags(flags: Sequence[str], options: Options) -> list[str]:
    return [*_FLAGS, f"--iree-opt-level={options.opt_level}", *flags]
