"""`pow`, with the special cases of C."""

from __future__ import annotations

import math
from typing import NamedTuple

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.codegen.transcendental.coefficients import EXP, LOG_TAIL
from ortkiln.backends.codegen.transcendental.exponential import EXP_RANGE, LOG2_E, exp, scale
from ortkiln.backends.codegen.transcendental.floats import (
    BIAS,
    LN2_PARTS,
    at_least,
    at_most,
    decompose,
    fma,
    nearest_integer,
    polynomial,
    split,
    with_sign,
)
from ortkiln.backends.codegen.transcendental.logarithmic import log
from ortkiln.graph import ops
from ortkiln.graph.core import F32, F64

_SATURATING = 2.0**70  # an exponent that takes any base but 1 to zero or infinity
_TWO_THIRDS = (2 / 3, 2.0**-53 / 3)


class _Pair(NamedTuple):
    """A number with about twice the precision of float64, as a sum."""

    high: Value
    low: Value


def _sum(a: Value | float, b: Value, extra: Value | float | None = None) -> _Pair:
    """`a + b` without rounding, plus a small `extra`."""
    high = a + b
    from_b = high - a
    low = (a - (high - from_b)) + (b - from_b)
    return _Pair(high, low if extra is None else low + extra)


def _product(a: Value, b: Value) -> _Pair:
    (a_head, a_tail), (b_head, b_tail) = split(a), split(b)
    high = a * b
    return _Pair(high, fma(a_tail, b_tail, fma(a_tail, b_head, fma(a_head, b_tail, fma(a_head, b_head, -high)))))


def _multiply(a: _Pair, b: _Pair) -> _Pair:
    high, low = _product(a.high, b.high)
    return _Pair(high, fma(a.high, b.low, fma(a.low, b.high, low)))


def _precise_log(x: Value) -> _Pair:
    """To about 64 bits, because `exp` turns an absolute error in its argument, up to 745, into a relative one."""
    mantissa, exponent = decompose(x)
    above, below = mantissa - 1, _sum(1, mantissa)
    quotient = above / below.high
    back = _product(quotient, below.high)
    s = _Pair(quotient, fma(-quotient, below.low, (above - back.high) - back.low) / below.high)
    square = _multiply(s, s)
    series = _sum(_TWO_THIRDS[0], square.high * polynomial(square.high, LOG_TAIL[F64]), _TWO_THIRDS[1])
    fraction = _multiply(s, _sum(2, *_multiply(square, series)))
    high, low = LN2_PARTS[F64]
    return _sum(*_sum(exponent * high, fraction.high, fma(exponent, low, fraction.low)))


def _precise_exp(x: _Pair) -> Value:
    """Within a quarter of an ulp before the last rounding, so a result that float64 can hold is exact."""
    code = x.high.code
    clamped = at_most(at_least(x.high, EXP_RANGE[F64][0]), EXP_RANGE[F64][1])
    n, bits = nearest_integer(clamped, LOG2_E, 2 * BIAS[F64])
    high, low = LN2_PARTS[F64]
    r, rest = _sum(fma(n, -high, clamped), fma(n, -low, code.where(code.equal(clamped, x.high), x.low, 0)))
    total = _sum(1, r, fma(r * r, polynomial(r, EXP[F64]), fma(rest, r, rest)))
    return scale(total.high + total.low, bits)


def _positive_power(x: Value, y: Value) -> Value:
    code = x.code
    y = at_most(at_least(y, -_SATURATING), _SATURATING)
    if x.dtype == F32:
        return code.cast(exp(code.cast(y, F64) * log(code.cast(x, F64))), F32)
    logarithm = _precise_log(x)
    high, low = _product(y, logarithm.high)
    result = _precise_exp(_Pair(high, fma(y, logarithm.low, low)))
    # For the other bases, y log(x) is infinite or NaN, and exp only turns -inf into 0.
    limit = at_least(code.where(code.equal(x, 0), -math.inf, x) * y, 0)
    return code.where((x > 0) & (x < math.inf), result, limit)


def _is_whole(x: Value) -> Value:
    return x.code.equal(x.code.apply(ops.ROUND, x), x)


def power(x: Value, y: Value) -> Value:
    code = x.code
    result = _positive_power(abs(x), y)
    whole = _is_whole(y)
    result = code.where(whole & ~_is_whole(y * 0.5), with_sign(result, x), result)
    result = code.where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return code.where(code.equal(x, 1) | code.equal(y, 0), 1, result)
