"""C's `fmod`, which is exact."""

from __future__ import annotations

import math

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.codegen.transcendental.floats import (
    BIAS,
    at_most,
    decompose,
    fma,
    nearest_integer,
    power_of_two,
    split,
    with_sign,
)
from ortkiln.graph.core import F64

_STEP = 23  # bits of quotient at a time: so few that both parts of the divisor multiply and subtract exactly


def remainder(x: Value, y: Value) -> Value:
    """Long division of the mantissas. It loops only while a lane's quotient has more than `_STEP` bits."""
    code = x.code
    a, b = code.cast(abs(x), F64), code.cast(abs(y), F64)
    defined = (a < math.inf) & (b > 0)
    divides = defined & (b <= a)
    (dividend, a_exponent), (divisor, b_exponent) = decompose(a, 1), decompose(b, 1)
    head, tail = split(divisor)
    inverse = 1 / divisor

    def step(rest: Value, bits_left: Value) -> list[Value]:
        bits, biased = nearest_integer(at_most(bits_left, _STEP), 1, BIAS[F64])
        rest = rest * power_of_two(biased)
        quotient, _ = nearest_integer(rest, inverse)
        return [fma(-quotient, tail, fma(-quotient, head, rest)), bits_left - bits]

    first = step(dividend, code.where(divides, a_exponent - b_exponent, 0))
    rest, _ = code.repeat(lambda _, bits_left: code.any(bits_left > 0), step, first)
    size = code.where(rest < 0, rest + divisor, rest) * (b / divisor)
    return code.where(divides, with_sign(code.cast(size, x.dtype), x), code.where(defined, x, math.nan))
