"""The logarithm, and the inverse hyperbolic functions."""

from __future__ import annotations

import math

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.codegen.transcendental.coefficients import LOG
from ortkiln.backends.codegen.transcendental.floats import LN2_PARTS, bits_of, decompose, fma, polynomial, with_sign
from ortkiln.graph import ops

_LARGE = 2.0**56  # adding 1 to it changes nothing, and its square is a finite float32


def log(x: Value, correction: Value | None = None) -> Value:
    """`log(x) + correction`. The correction is small, and ignored unless the logarithm is finite."""
    code = x.code
    mantissa, exponent = decompose(x)
    # log(1 + f) = 2 atanh(s), and 2s = f - s f keeps the division's error out of the leading term.
    f = mantissa - 1
    s = f / (f + 2)
    square = s * s
    high, low = LN2_PARTS[x.dtype]
    small = exponent * low if correction is None else fma(exponent, low, correction)
    result = fma(exponent, high, f + fma(s, fma(square, polynomial(square, LOG[x.dtype]), -f), small))
    special = code.where(code.equal(x, 0), -math.inf, code.where(x < 0, math.nan, x))
    return code.where((bits_of(x) > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    total = x + 1
    lost = x - (total - 1)
    return x.code.where(x.code.equal(total, 1), x, log(total, lost / total))


def _log1p_unless_large(x: Value, argument: Value) -> Value:
    """`log1p(argument)`, or for a large `x`, whose square might overflow, the `log(2x)` that this tends to."""
    large = x > _LARGE
    result = log1p(x.code.where(large, x, argument))
    return x.code.where(large, result + math.log(2), result)


def asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    return with_sign(_log1p_unless_large(size, size + square / (x.code.apply(ops.SQRT, square + 1) + 1)), x)


def acosh(x: Value) -> Value:
    above = x - 1
    result = _log1p_unless_large(x, above + x.code.apply(ops.SQRT, fma(above, above, above + above)))
    return x.code.where(x < 1, math.nan, result)


def atanh(x: Value) -> Value:
    size = abs(x)
    return with_sign(log1p((size + size) / (1 - size)) * 0.5, x)
