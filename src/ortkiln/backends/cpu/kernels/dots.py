"""Dot-product instructions. Each 32-bit lane of an operand is a word of one, two or four numbers."""

from __future__ import annotations

from ortkiln.backends.codegen.mlir import Code, Value, type_text
from ortkiln.graph.core import F32, I32
from ortkiln.targets import Dot, InstructionSet


def reinterpret(code: Code, words: Value, element: str, count: int) -> Value:
    """The same bits as a vector of `count` times as many elements."""
    target = f"vector<{words.lanes * count}x{element}>"
    return code.pure(f"vector.bitcast {words} : {words.type} to {target}", opaque=target)


def intrinsic(code: Code, name: str, like: Value, *args: Value) -> Value:
    """Calls one of LLVM's intrinsics, whose result has the type of `like`."""
    operands, types = ", ".join(map(str, args)), ", ".join(arg.type for arg in args)
    text = f'llvm.call_intrinsic "llvm.{name}"({operands}) : ({types}) -> {type_text(like.dtype, like.lanes)}'
    return code.pure(text, like.dtype, like.lanes)


def has_instruction(isa: InstructionSet, dot: Dot) -> bool:
    return dot in isa.dots


def accumulate_dot(code: Code, isa: InstructionSet, dot: Dot, total: Value, a: Value, b: Value) -> Value:
    """`total` plus the products of the numbers in each word of `a` and of `b`. Nothing saturates."""
    if dot is Dot.FLOAT:
        return code.multiply_add(a, b, total)
    a, b = code.bitcast(a, I32), code.bitcast(b, I32)
    if not has_instruction(isa, dot):
        return spelled_out(code, dot, total, a, b)
    parts = [reinterpret(code, words, dot.element, dot.group) for words in (a, b)]
    bits = 32 * total.lanes
    if dot is Dot.INT16:
        return total + intrinsic(code, "x86.avx512.pmaddw.d.512" if bits == 512 else "x86.avx2.pmadd.wd", total, *parts)
    names = {
        Dot.UINT8_INT8: f"x86.avx512.vpdpbusd.{bits}",  # LLVM picks the AVX-VNNI encoding where only that exists
        Dot.INT8: "aarch64.neon.sdot",
        Dot.BFLOAT16: f"x86.avx512bf16.dpbf16ps.{bits}",
    }
    return intrinsic(code, names[dot], total, total, *parts)


def spelled_out(code: Code, dot: Dot, total: Value, a: Value, b: Value) -> Value:
    """What the instruction computes, in plain arithmetic."""
    width = 32 // dot.group

    def part(words: Value, position: int, *, signed: bool) -> Value:
        top = words << (32 - width * (position + 1))
        if dot is Dot.BFLOAT16:
            return code.bitcast(top & -(2**16), F32)
        return top >> (32 - width) if signed else code.bitcast(code.bitcast(top, "u4") >> (32 - width), I32)

    for position in range(dot.group):
        total = total + part(a, position, signed=dot is not Dot.UINT8_INT8) * part(b, position, signed=True)
    return total
