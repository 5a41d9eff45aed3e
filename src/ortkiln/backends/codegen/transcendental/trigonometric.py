"""The circular functions and their inverses."""

from __future__ import annotations

import math

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.codegen.transcendental.angles import reduce_angle
from ortkiln.backends.codegen.transcendental.coefficients import ASIN, ATAN, COS, SIN
from ortkiln.backends.codegen.transcendental.floats import bits_of, fma, odd_polynomial, polynomial, with_sign
from ortkiln.graph import ops


def _near_axis(x: Value) -> tuple[Value, Value, Value]:
    """The sine and cosine of what is left of `|x|` after whole quarter turns, and the count of those."""
    r, turns = reduce_angle(abs(x))
    square = r * r
    return odd_polynomial(r, square, SIN[x.dtype]), polynomial(square, (1, *COS[x.dtype])), turns


def _has_bit(turns: Value, bit: int) -> Value:
    return turns.code.equal(turns & bit, bit)


def _turned_sine(sine: Value, cosine: Value, turns: Value) -> Value:
    value = sine.code.where(_has_bit(turns, 1), cosine, sine)
    return sine.code.where(_has_bit(turns, 2), -value, value)


def _odd(value: Value, x: Value) -> Value:
    """An odd function at `x`, from its value at `|x|`."""
    return x.code.where(bits_of(x) < 0, -value, value)


def sin(x: Value) -> Value:
    return _odd(_turned_sine(*_near_axis(x)), x)


def cos(x: Value) -> Value:
    sine, cosine, turns = _near_axis(x)
    return _turned_sine(sine, cosine, turns + 1)


def tan(x: Value) -> Value:
    sine, cosine, turns = _near_axis(x)
    steep = _has_bit(turns, 1)
    return _odd(x.code.where(steep, -cosine, sine) / x.code.where(steep, sine, cosine), x)


def _small_arcsine(x: Value) -> tuple[Value, Value]:
    """Whether `|x| > 1/2`, and `acos(|x|) / 2` if so, else `asin(|x|)`."""
    code, size = x.code, abs(x)
    steep = size > 0.5
    square = code.where(steep, fma(size, -0.5, 0.5), x * x)
    return steep, odd_polynomial(code.where(steep, code.apply(ops.SQRT, square), size), square, ASIN[x.dtype])


def asin(x: Value) -> Value:
    steep, angle = _small_arcsine(x)
    return with_sign(x.code.where(steep, fma(angle, -2, math.pi / 2), angle), x)


def acos(x: Value) -> Value:
    steep, angle = _small_arcsine(x)
    near_end = x.code.where(x < 0, fma(angle, -2, math.pi), angle + angle)
    return x.code.where(steep, near_end, math.pi / 2 - with_sign(angle, x))


def atan(x: Value) -> Value:
    size = abs(x)
    steep = size > 1
    slope = x.code.where(steep, 1 / size, size)
    angle = odd_polynomial(slope, slope * slope, ATAN[x.dtype])
    return with_sign(x.code.where(steep, math.pi / 2 - angle, angle), x)
