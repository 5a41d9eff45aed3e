"""The exponential, and the functions that are built on it."""

from __future__ import annotations

import math

from ortkiln.backends.codegen.mlir import Code, Scalar, Value
from ortkiln.backends.codegen.transcendental.coefficients import ERF, EXP, EXP2, EXP_SHORT, SINH
from ortkiln.backends.codegen.transcendental.floats import (
    BIAS,
    FRACTION_BITS,
    LN2_PARTS,
    at_least,
    at_most,
    fma,
    nearest_integer,
    odd_polynomial,
    polynomial,
    power_of_two,
    with_sign,
)
from ortkiln.graph.core import F32, F64

LOG2_E = 1 / math.log(2)
EXP_RANGE = {F32: (-105, 90), F64: (-747, 711)}  # beyond it, exp(x) and exp(x) / 2 are 0 or infinite
_EXPM1_RANGE = {F32: (-20, 89), F64: (-40, 710)}
_ERF_IS_ONE = {F32: 4, F64: 6}
_TANH_IS_ONE = 20


def _reduce(x: Value, offset: int) -> tuple[Value, Value]:
    """`r` with `x = n ln(2) + r`, and an integer whose low bits are `n + offset`."""
    n, bits = nearest_integer(x, LOG2_E, offset)
    high, low = LN2_PARTS[x.dtype]
    return fma(n, -low, fma(n, -high, x)), bits


def scale(x: Value, twice_biased: Value) -> Value:
    """`x * 2^n`, given `n + 2 * BIAS`. Two factors reach the subnormals and infinity, where one would not."""
    half = twice_biased >> 1
    return x * power_of_two(half) * power_of_two(twice_biased - half)


def exp(x: Value, doublings: int = 0) -> Value:
    """`exp(x) * 2^doublings`."""
    low, high = EXP_RANGE[x.dtype]
    r, bits = _reduce(at_most(at_least(x, low), high), 2 * BIAS[x.dtype] + doublings)
    return scale(polynomial(r, (1, 1, *EXP[x.dtype])), bits)


def exp_nonpositive(code: Code, x: Value) -> Value:
    """The cheapest float32 `exp` for `x <= 0`. It is exactly 0 below -104, and NaN for NaN.

    Its relative error is below `3e-7 + 6e-8 * |x|`, whose second term is the rounding error of `x` itself.
    The 0 of a masked score comes without subnormal arithmetic, which is slow on many processors.
    """
    assert x.dtype == F32
    # The power is too large and the polynomial too small by this many doublings, so their product can be subnormal.
    lift = FRACTION_BITS[F32] + 1
    x = at_least(x, -(BIAS[F32] + lift) * math.log(2))  # here the power's exponent field spells 0
    n, bits = nearest_integer(x, LOG2_E, BIAS[F32] + lift)
    coefficients = [coefficient / 2**lift for coefficient in (1, *EXP_SHORT[F32])]
    return polynomial(code.multiply_add(n, -math.log(2), x), coefficients) * power_of_two(bits)


def sigmoid(x: Value) -> Value:
    """Added to 1, a tiny exponential need not be right, which saves a third of the steps."""
    low, high = _EXPM1_RANGE[x.dtype]
    x = at_most(at_least(x, -high), -low)
    n, bits = nearest_integer(x, -LOG2_E, BIAS[x.dtype] - 1)  # 2^n itself overflows before the result does
    head, tail = LN2_PARTS[x.dtype]
    terms = (1, *EXP_SHORT[F32]) if x.dtype == F32 else (1, 1, *EXP[F64])
    doubled = polynomial(fma(n, tail, fma(n, head, x)), [2 * term * (-1) ** power for power, term in enumerate(terms)])
    return 1 / fma(doubled, power_of_two(bits), 1)


def expm1(x: Value) -> Value:
    low, high = _EXPM1_RANGE[x.dtype]
    r, bits = _reduce(at_most(at_least(x, low), high), BIAS[x.dtype] - 1)
    half = power_of_two(bits)  # 2^n itself overflows before the result does
    result = fma(half, fma(r * r, polynomial(r, EXP[x.dtype]), r), half - 0.5) * 2
    return x.code.where(abs(x) < 2.0 ** -(FRACTION_BITS[x.dtype] + 1), x, result)


def _exp2m1(x: Value, factor: Scalar) -> Value:
    """`2^(x * factor) - 1` for a moderate product that is not positive, so that its rounding matters little."""
    n, bits = nearest_integer(x, factor, BIAS[x.dtype])
    r, power = fma(x, factor, -n), power_of_two(bits)
    return fma(power * r, polynomial(r, EXP2[x.dtype]), power - 1)


def erf(x: Value) -> Value:
    size = at_most(abs(x), _ERF_IS_ONE[x.dtype])
    return with_sign(_exp2m1(size, polynomial(size, ERF[x.dtype])), x)


def tanh(x: Value) -> Value:
    below = _exp2m1(at_most(abs(x), _TANH_IS_ONE), -2 * LOG2_E)
    return with_sign(below / (below + 2), x)


def cosh(x: Value) -> Value:
    half = exp(abs(x), doublings=-1)
    return half + 0.25 / half


def sinh(x: Value) -> Value:
    size = abs(x)
    half = exp(size, doublings=-1)
    small = odd_polynomial(size, size * size, SINH[x.dtype])
    return with_sign(x.code.where(size < 1, small, half - 0.25 / half), x)
