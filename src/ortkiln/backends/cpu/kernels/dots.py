"""Dot-product instructions. Each 32-bit lane of an operand is a word of one, two or four numbers."""

from __future__ import annotations

import numpy as np

from ortkiln.backends.codegen.mlir import Code, Value, type_text
from ortkiln.graph.core import F32, I8, I32, DType
from ortkiln.targets import NEON, Dot, InstructionSet

_I16 = np.dtype(np.int16)
_ARM_DOTS = {Dot.INT8: "sdot", Dot.UINT8_INT8: "usdot", Dot.BFLOAT16: "bfdot"}
_ARM_MATRICES = {Dot.UINT8_INT8: "usmmla", Dot.BFLOAT16: "bfmmla"}


def reinterpret(code: Code, words: Value, element: str, count: int) -> Value:
    """The same bits as a vector of `count` times as many elements."""
    target = f"vector<{words.lanes * count}x{element}>"
    return code.pure(f"vector.bitcast {words} : {words.type} to {target}", opaque=target)


def retyped(code: Code, vector: Value, dtype: DType) -> Value:
    """The same bits as a vector of another type."""
    lanes = vector.lanes * vector.dtype.itemsize // dtype.itemsize
    return code.pure(f"vector.bitcast {vector} : {vector.type} to {type_text(dtype, lanes)}", dtype, lanes)


def intrinsic(code: Code, name: str, like: Value, *args: Value) -> Value:
    """Calls one of LLVM's intrinsics, whose result has the type of `like`."""
    operands, types = ", ".join(map(str, args)), ", ".join(arg.type for arg in args)
    text = f'llvm.call_intrinsic "llvm.{name}"({operands}) : ({types}) -> {type_text(like.dtype, like.lanes)}'
    return code.pure(text, like.dtype, like.lanes)


def has_instruction(isa: InstructionSet, dot: Dot) -> bool:
    return dot in isa.dots or (isa.name == NEON.name and dot is Dot.INT8)  # see `_widening_dot`


def spread_word(code: Code, isa: InstructionSet, dot: Dot, word: Value) -> Value:
    """In every lane. Arm's dot products can read one lane, but LLVM would rather spread a word as it loads it."""
    if isa.name == NEON.name and dot is not Dot.FLOAT and has_instruction(isa, dot):
        empty = code.pure("llvm.mlir.poison : vector<4xi32>", I32, 4)
        first = code.pure(f"llvm.insertelement {word}, {empty}[{code.constant(0)} : i64] : {empty.type}", I32, 4)
        held = _held(code, first)
        return code.shuffle(held, held, [0] * 4)
    return code.spread(word, isa.lanes)


def _held(code: Code, words: Value, *, in_order: bool = False) -> Value:
    """The same vector of Arm, in a register, of whose origin LLVM knows nothing."""
    text = f'"", "=w,0" {words} : ({words.type}) -> {words.type}'
    if in_order:
        return code.effect(f"llvm.inline_asm has_side_effects {text}", words.dtype, words.lanes)
    return code.pure(f"llvm.inline_asm {text}", words.dtype, words.lanes)


def _widening_dot(code: Code, total: Value, a: Value, b: Value) -> Value:
    """`sdot` for plain NEON, which multiplies 8 bytes at once, and adds neighbouring products to the sums."""

    def pairs(words: Value) -> list[Value]:
        """The first two bytes of each word, and the last two."""
        halves = retyped(code, words, _I16)
        both = retyped(code, _held(code, code.shuffle(halves, halves, [0, 2, 4, 6, 1, 3, 5, 7])), I8)
        return [code.shuffle(both, both, range(at, at + 8)) for at in (0, 8)]

    for left, right in zip(pairs(a), pairs(b), strict=True):
        # LLVM would multiply far ahead, and spill the sums.
        products = _held(
            code, intrinsic(code, "aarch64.neon.smull", Value(code, "", _I16, 8), left, right), in_order=True
        )
        total = _held(code, total + intrinsic(code, "aarch64.neon.saddlp", total, products), in_order=True)
    return total


def accumulate_dot(code: Code, isa: InstructionSet, dot: Dot, total: Value, a: Value, b: Value) -> Value:
    """`total` plus the products of the numbers in each word of `a` and of `b`. Nothing saturates."""
    if dot is Dot.FLOAT:
        return code.multiply_add(a, b, total)
    a, b = code.bitcast(a, I32), code.bitcast(b, I32)
    if not has_instruction(isa, dot):
        return spelled_out(code, dot, total, a, b)
    if dot not in isa.dots:
        return _widening_dot(code, total, a, b)
    parts = [reinterpret(code, words, dot.element, dot.group) for words in (a, b)]
    bits = 32 * total.lanes
    if dot is Dot.INT16:
        return total + _multiply_halves(code, parts[0], parts[1], total.lanes)
    if isa.name == NEON.name:
        return intrinsic(code, f"aarch64.neon.{_ARM_DOTS[dot]}", total, total, *parts)
    names = {
        Dot.UINT8_INT8: f"x86.avx512.vpdpbusd.{bits}",  # LLVM picks the AVX-VNNI encoding where only that exists
        Dot.BFLOAT16: f"x86.avx512bf16.dpbf16ps.{bits}",
    }
    return intrinsic(code, names[dot], total, total, *parts)


def accumulate_matrix(code: Code, isa: InstructionSet, dot: Dot, total: Value, a: Value, b: Value) -> Value:
    """`a` and `b` hold two lines of two words. Lane `2 * i + j` takes in the products of their lines `i` and `j`."""
    if has_instruction(isa, dot):
        parts = [reinterpret(code, words, dot.element, dot.group) for words in (a, b)]
        return intrinsic(code, f"aarch64.neon.{_ARM_MATRICES[dot]}", total, total, *parts)
    for word in (0, 1):
        left, right = code.shuffle(a, a, [word] * 2 + [word + 2] * 2), code.shuffle(b, b, [word, word + 2] * 2)
        total = spelled_out(code, dot, total, left, right)
    return total


def multiply_pairs(code: Code, unsigned: Value, signed: Value) -> Value:
    """x86's products of the bytes in two vectors of words. Neighbours are added, and saturate at 16 bits."""
    name = "x86.avx512.pmaddubs.w.512" if signed.lanes == 16 else "x86.avx2.pmadd.ub.sw"
    like = Value(code, "", _I16, 2 * signed.lanes)
    return intrinsic(code, name, like, retyped(code, unsigned, I8), retyped(code, signed, I8))


def add_halves(code: Code, halves: Value, ones: Value) -> Value:
    """Neighbouring 16-bit integers, added as int32."""
    return _multiply_halves(code, halves, ones, halves.lanes // 2)


def _multiply_halves(code: Code, a: Value, b: Value, lanes: int) -> Value:
    name = "x86.avx512.pmaddw.d.512" if lanes == 16 else "x86.avx2.pmadd.wd"
    return intrinsic(code, name, Value(code, "", I32, lanes), a, b)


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
