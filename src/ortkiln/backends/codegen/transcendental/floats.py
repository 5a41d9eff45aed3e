"""Building blocks that work on the representation of floats."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ortkiln.backends.codegen.mlir import Scalar, Value
from ortkiln.graph.core import F32, F64, I32

FRACTION_BITS = {F32: 23, F64: 52}
BIAS = {F32: 127, F64: 1023}

# ln(2) as a sum. The first part is short, so that its product with any exponent is exact.
LN2_PARTS = {
    F32: (float.fromhex("0x1.62e4p-1"), 1.4286068203094173e-06),
    F64: (float.fromhex("0x1.62e42fefa38p-1"), 5.497923018708371e-14),
}


def bits_of(x: Value) -> Value:
    return x.code.bitcast(x, f"i{x.dtype.itemsize}")


def fma(a: Value, b: Scalar, c: Scalar) -> Value:
    """`a * b + c`. Old processors round it twice, so nothing here depends on a single rounding."""
    return a.code.multiply_add(a, b, c)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def odd_polynomial(x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    """`x + x^3 P(x^2)`."""
    return fma(x * square, polynomial(square, coefficients), x)


def at_least(x: Value, low: float) -> Value:
    """One instruction, which keeps a NaN."""
    return x.code.where(x < low, low, x)


def at_most(x: Value, high: float) -> Value:
    return x.code.where(x > high, high, x)


def with_sign(size: Value, source: Value) -> Value:
    return size.code.pure(f"math.copysign {size}, {source} : {size.type}", size.dtype, size.lanes)


def nearest_integer(x: Value, factor: Scalar, offset: int = 0) -> tuple[Value, Value]:
    """`n = round(x * factor)` as a float, and an integer whose low bits are `n + offset`."""
    # A sum of this size has no bits left for a fraction.
    shifter = 1.5 * 2 ** FRACTION_BITS[x.dtype] + offset
    shifted = fma(x, factor, shifter)
    return shifted - shifter, bits_of(shifted)


def power_of_two(biased: Value) -> Value:
    """The float whose exponent field is the low bits of an integer of the same width."""
    dtype = np.dtype(f"f{biased.dtype.itemsize}")
    return biased.code.bitcast(biased << FRACTION_BITS[dtype], dtype)


def decompose(x: Value, least: float = math.sqrt(0.5)) -> tuple[Value, Value]:
    """`m` in `[least, 2 * least)` and a whole `e`, both floats, with `x = m * 2^e`. `x` is positive and finite."""
    code, width = x.code, FRACTION_BITS[x.dtype]
    # Float instructions may take a subnormal for zero, so its fraction is read as that of a number from 1 to 2.
    subnormal = bits_of(x) < 2**width
    fraction = code.bitcast(bits_of(x) | BIAS[x.dtype] << width, x.dtype) - 1
    bits = bits_of(code.where(subnormal, fraction, x))
    exponent = (bits - int(np.asarray(least, x.dtype).view(bits.dtype))) >> width
    mantissa = code.bitcast(bits - (exponent << width), x.dtype)
    whole = code.cast(code.cast(exponent, I32), x.dtype)  # only AVX-512 converts vectors of int64
    return mantissa, code.where(subnormal, whole + (1 - BIAS[x.dtype]), whole)


def split(x: Value) -> tuple[Value, Value]:
    """A float64 as its leading 26 bits and the rest, whose products with short numbers are exact."""
    head = x.code.bitcast(bits_of(x) & -(2**27), F64)
    return head, x - head
