"""The elementwise operators that need another form on GPUs than on CPUs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ortkiln.backends.codegen import transcendental
from ortkiln.backends.codegen.expressions import MULTIPLY_ADD
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.codegen.transcendental.coefficients import COS, SIN
from ortkiln.backends.codegen.transcendental.floats import bits_of, fma, odd_polynomial, polynomial
from ortkiln.backends.gpu.targets import GpuTarget
from ortkiln.graph import ops
from ortkiln.graph.core import F16, F32, I32, I64, DType
from ortkiln.graph.op import Op

_CIRCULAR = (ops.SIN, ops.COS, ops.TAN)
_U32, _U64 = np.dtype("u4"), np.dtype("u8")
# The binary fraction of 2 / pi, after a word of zeros.
_TWO_OVER_PI = (0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB)


def apply(code: Code, target: GpuTarget, op: Op, dtype: DType, args: Sequence[Value]) -> Value:
    x = args[0]
    if op is ops.CAST:
        return _cast(x, dtype) if target.is_spirv else code.cast(x, dtype)
    if op is ops.BITCAST:
        return code.bitcast(x, dtype)
    if op is ops.SELECT:
        return code.where(*args)
    if op is MULTIPLY_ADD:
        return code.multiply_add(*args)
    if op is ops.DIV and dtype == F32 and target.is_spirv:
        return _divide(*args)
    if op is ops.SQRT and dtype == F32:
        return _square_root(x)
    if op in _CIRCULAR and dtype == F32:
        return _circular(op, x)
    if op.is_transcendental or (op is ops.REM and dtype.kind == "f"):
        return transcendental.apply(code, op, args)
    return code.apply(op, *args)


def _cast(x: Value, dtype: DType) -> Value:
    """Vulkan leaves open how float16 is rounded, and whether it has subnormals."""
    code = x.code
    if x.dtype == dtype or F16 not in (x.dtype, dtype):
        return code.cast(x, dtype)
    return _to_half(code.cast(x, F32)) if dtype == F16 else code.cast(_from_half(x), dtype)


def _to_half(x: Value) -> Value:
    code, bits = x.code, bits_of(x)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13
    subnormal = bits_of(abs(x) + 0.5) - (126 << 23)  # the last bit of this sum is worth 2^-24
    rounded = code.where(size < 113 << 23, subnormal, code.apply(ops.MIN, normal, 0x7C00))
    half = code.where(size > 255 << 23, 0x7E00, rounded) | ((bits >> 16) & 0x8000)
    return code.bitcast(code.cast(half, np.int16), F16)


def _from_half(x: Value) -> Value:
    code = x.code
    bits = code.cast(code.bitcast(x, np.uint16), I32)
    size = bits & 0x7FFF
    normal = (size << 13) + code.where(size < 0x7C00, code.constant(112 << 23, I32), 224 << 23)
    subnormal = bits_of(code.cast(size, F32) * 2.0**-24)
    return code.bitcast(code.where(size < 0x400, subnormal, normal) | ((bits & 0x8000) << 16), F32)


def to_bfloat16_bits(x: Value) -> Value:
    code, bits = x.code, bits_of(x)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return code.cast(code.where((bits & 0x7FFFFFFF) > 255 << 23, 0x7FC0, rounded), np.int16)


def to_tf32_bits(x: Value) -> Value:
    """A matrix unit would cut off the last 13 bits, which biases sums and may make an infinity of a NaN."""
    code, bits = x.code, bits_of(x)
    rounded = (bits + 0xFFF + ((bits >> 13) & 1)) & -(2**13)
    return code.where((bits & 0x7FFFFFFF) > 255 << 23, 0x7FC00000, rounded)


def _divide(a: Value, b: Value) -> Value:
    """A shader's quotient may be 2.5 ulp off, so that 6 / 3 rounds down to 1. Its exact remainder corrects it."""
    code, quotient = a.code, a / b
    better = quotient + _remainder(a, quotient, b) / b
    return code.where((abs(a) > 2.0**-80) & (abs(better) < math.inf) & (abs(quotient) > 2.0**-80), better, quotient)


def _square_root(x: Value) -> Value:
    """CUDA's and shaders' are approximate, so that the root of a square may round down to the integer below."""
    code, root = x.code, x.code.apply(ops.SQRT, x)
    better = root + _remainder(x, root, root) / (root + root)
    return code.where((x > 2.0**-80) & (better < math.inf) & (better > 0), better, root)


def _remainder(total: Value, a: Value, b: Value) -> Value:
    """`total - a * b`, where the two nearly cancel. A shader's `fma` may round twice."""
    for part in _halves(a):
        for other in _halves(b):
            total = fma(-part, other, total)
    return total


def _halves(x: Value) -> tuple[Value, Value]:
    """Of 12 bits each, so that their products are exact."""
    head = x.code.bitcast(bits_of(x) & -(2**12), F32)
    return head, x - head


def _circular(op: Op, x: Value) -> Value:
    """The CPU's form reduces the angle in float64, which GPUs lack or are slow at."""
    code = x.code
    rest, turns = _reduce_angle(abs(x))
    square = rest * rest
    sine, cosine = odd_polynomial(rest, square, SIN[F32]), polynomial(square, (1, *COS[F32]))

    def turned_sine(turns: Value) -> Value:
        value = code.where((turns & 1) > 0, cosine, sine)
        return code.where((turns & 2) > 0, -value, value)

    if op is ops.COS:
        return turned_sine(turns + 1)
    value = turned_sine(turns) if op is ops.SIN else turned_sine(turns) / turned_sine(turns + 1)
    return code.where(bits_of(x) < 0, -value, value)


def _reduce_angle(x: Value) -> tuple[Value, Value]:
    """What is left after the nearest count of quarter turns, and that count modulo 4, by Payne and Hanek's method."""
    code, bits = x.code, bits_of(x)
    skipped = (bits >> 23) - 120  # the digits before these give whole turns
    words = [code.constant(word, _U32) for word in _TWO_OVER_PI[:4]]
    for first in range(1, 5):
        words = [code.where(skipped >= 32 * first, _TWO_OVER_PI[first + at], word) for at, word in enumerate(words)]
    shift, mantissa = code.cast(skipped & 31, _U32), code.cast((bits & (2**23 - 1)) | 2**23, _U64)
    high, middle, low = (
        mantissa * code.cast((words[at] << shift) | (words[at + 1] >> (32 - shift)), _U64) for at in range(3)
    )
    quarters = (high << 32) + middle + (low >> 32)  # with 62 bits of fraction
    turns = (quarters + 2**61) >> 62
    rest = code.cast(code.bitcast(quarters - (turns << 62), I64), F32) * (math.pi / 2 * 2.0**-62)
    small = x < math.pi / 4
    rest = code.where(small, x, code.where(bits < 255 << 23, rest, math.nan))
    return rest, code.where(small, 0, code.cast(turns, I32))
