"""Turns kernels into ELF files for the executor, with no more of IREE's and LLVM's passes than they need."""

from __future__ import annotations

from collections.abc import Mapping

from ortkiln.backends.iree.toolchain import Workshop
from ortkiln.options import Options

# Our kernels come vectorized, unrolled and without repeated expressions, so these passes find nothing in them.
_IDLE_PASSES = """
    adce aggressive-instcombine alignment-from-assumptions bdce called-value-propagation constraint-elimination
    correlated-propagation deadargelim dfa-jump-threading dse expand-memcmp float2int function-attrs globalopt gvn
    indvars infer-alignment inject-tli-mappings inline ipsccp jump-threading libcalls-shrinkwrap loop-deletion
    loop-distribute loop-idiom loop-instsimplify loop-interchange loop-load-elim loop-simplifycfg loop-sink loop-unroll
    loop-unroll-full loop-vectorize lower-constant-intrinsics mem2reg memcpyopt mergeicmps mldst-motion
    rpo-function-attrs sccp speculative-execution sroa tailcallelim vector-combine
"""
LLVM_FLAGS = (f"--opt-disable={','.join(_IDLE_PASSES.split())}", "--opt-bisect-verbose=false")
_PASSES = (
    "builtin.module(hal.executable("
    "hal.executable.variant(builtin.module(iree-convert-to-llvm,strip-debuginfo)),iree-hal-serialize-all-executables))"
)
_FLAGS = (
    f"--pass-pipeline={_PASSES}",
    "--verify-each=false",
    "--mlir-print-op-on-diagnostic=false",
    "--iree-llvmcpu-debug-symbols=false",
    *LLVM_FLAGS,
)
# What the executor's loader takes: no imports, a table of symbols that it can read, and one entry point.
_LINK_FLAGS = (
    *("-flavor", "gnu", "-nostdlib", "-static", "-shared", "--no-undefined", "--allow-multiple-definition"),
    *("--gc-sections", "-z", "now", "--discard-all", "--strip-debug", "--hash-style=sysv", "--threads=1"),
)
_ENTRY = "iree_hal_executable_library_query"


def object_settings(name: str) -> str:
    """For an executable's target. If IREE linked it, it would compile a C library for each, in a fifth of a second."""
    return f'link_embedded = false, link_static = true, static_library_output = "./{name}.o"'


def compile_libraries(text: str, objects: Mapping[str, bytes | None], options: Options) -> list[bytes]:
    """An ELF file for each executable of the text. `objects` has their names, and any user's object to link."""
    if not objects:
        return []
    with Workshop(options) as workshop:
        workshop.run("iree-opt", [[*_FLAGS, "-"]], text.encode())
        links = []
        for name, code in objects.items():
            entry = f"--defsym={_ENTRY}={name}_library_query"
            links.append([*_LINK_FLAGS, entry, "-o", f"{name}.so", f"{name}.o"])
            if code is not None:
                (workshop.folder / f"{name}.user.o").write_bytes(code)
                links[-1].append(f"{name}.user.o")
        workshop.run("iree-lld", links)
        return [(workshop.folder / f"{name}.so").read_bytes() for name in objects]
