"""Whether a thread flushes subnormal floats to zero depends on who owns it, so each kernel sets its own mode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.graph.core import I32

_FLUSH_BITS = {"x86_64": 0x8040, "aarch64": 1 << 24}  # in MXCSR and in FPCR


@contextmanager
def subnormal_mode(code: Code, architecture: str, *, flush: bool) -> Iterator[None]:
    """The code emitted meanwhile flushes subnormals or keeps them. Then the thread gets its own mode back."""
    if architecture not in _FLUSH_BITS:  # RISC-V has no such mode
        yield
        return
    if architecture == "x86_64":
        cell = code.effect(f"llvm.alloca {code.constant(1)} x i32 : (i64) -> !llvm.ptr")
        code.emit(f'llvm.call_intrinsic "llvm.x86.sse.stmxcsr"({cell}) : (!llvm.ptr) -> ()')
        before = code.effect(f"llvm.load {cell} : !llvm.ptr -> i32", I32)
    else:
        before = code.effect('llvm.call_intrinsic "llvm.aarch64.get.fpcr"() : () -> i64')

    def switch(mode: Value) -> None:
        if architecture == "x86_64":
            code.emit(f"llvm.store {mode}, {cell} : i32, !llvm.ptr")
            code.emit(f'llvm.call_intrinsic "llvm.x86.sse.ldmxcsr"({cell}) : (!llvm.ptr) -> ()')
        else:
            code.emit(f'llvm.call_intrinsic "llvm.aarch64.set.fpcr"({mode}) : (i64) -> ()')

    bits = _FLUSH_BITS[architecture]
    switch(before | bits if flush else before & ~bits)
    yield
    switch(before)
