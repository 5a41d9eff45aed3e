"""Takes whole quarter turns out of an angle of any size, keeping the precision of what is left."""

from __future__ import annotations

import math

import numpy as np

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.codegen.transcendental.floats import BIAS, FRACTION_BITS, fma, nearest_integer
from ortkiln.graph.core import F32, F64, I64

_U64 = np.dtype("u8")
_HUGE = 2.0**20
# pi / 2 as a sum of float64s. All but the last have 33 bits, so their products with a count below `_HUGE` are exact.
_HALF_PI_PARTS = {
    F32: (1.5707963267341256, 6.077100506506192e-11),
    F64: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32),
}
# The hexadecimal fraction of 2 / pi.
_TWO_OVER_PI = (
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424d"
    "d2e006492eea09d1921cfe1deb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639"
    "835339f49c845f8bbdf9283b1ff897ffde05980fef2f118b5a0a6d1f6d367ecf27cb09b74f46"
    "3f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d0856033046fc7b6bab"
)


def reduce_angle(x: Value) -> tuple[Value, Value]:
    """`r` within pi / 4 of 0, and an integer whose last two bits are those of `n`, where `x = n pi / 2 + r >= 0`."""
    code = x.code
    rest = wide = code.cast(x, F64)
    n, turns = nearest_integer(wide, 2 / math.pi)
    for part in _HALF_PI_PARTS[x.dtype]:
        rest = fma(n, -part, rest)
    usual = [rest, turns]
    huge = (x >= _HUGE) & (x < math.inf)

    def mixed() -> list[Value]:
        return [code.where(huge, *pair) for pair in zip(_reduce_huge(wide, BIAS[x.dtype]), usual, strict=True)]

    rest, turns = code.branch(code.any(huge), mixed, lambda: usual)
    return code.cast(rest, x.dtype), code.cast(turns, f"i{x.dtype.itemsize}")


def _reduce_huge(x: Value, largest_exponent: int) -> tuple[Value, Value]:
    """Payne and Hanek's method: multiplies the mantissa by only those digits of 2 / pi that give no whole turns."""
    code, width = x.code, FRACTION_BITS[F64]
    bits = code.bitcast(x, _U64)
    mantissa = (bits & (2**width - 1)) | 2**width
    # x = mantissa * 2^(exponent - width). Skip the word of zeros, and all but the last two digits before the point.
    skipped = 64 - width - 2
    first, second, third = _digits((bits >> width) - (BIAS[F64] - skipped), largest_exponent + skipped)
    # x * 2 / pi modulo 4 in two words, with 126 bits of fraction. No float64 cancels more than 62 of them.
    middle = mantissa * second
    low = middle + _high_product(mantissa, third)
    high = mantissa * first + _high_product(mantissa, second) + code.cast(low < middle, _U64)
    high = high + (low >> 63)  # so that both words can be read as signed
    turns = (high + 2**61) >> 62
    upper, lower = (code.cast(code.bitcast(word, I64), F64) for word in (high - (turns << 62), low))
    return fma(lower, 2.0**-64, upper) * (math.pi / 2 * 2.0**-62), code.bitcast(turns, I64)


def _digits(start: Value, last_start: int) -> list[Value]:
    """Three words of 2 / pi from bit `start` on, where a word of zeros comes first."""
    code = start.code
    table = [0] + [int(_TWO_OVER_PI[at : at + 16], 16) for at in range(0, len(_TWO_OVER_PI), 16)]
    words = [code.spread(word, start.lanes, _U64) for word in table[:4]]
    for index in range(1, last_start // 64 + 1):
        reached = start >= 64 * index
        words = [code.where(reached, table[index + offset], word) for offset, word in enumerate(words)]
    shift = start & 63
    return [(words[at] << shift) | (words[at + 1] >> (64 - shift)) for at in range(3)]


def _high_product(a: Value, b: Value) -> Value:
    """The upper 64 bits of an unsigned product."""
    mask = 2**32 - 1
    inner = (a >> 32) * (b & mask) + (((a & mask) * (b & mask)) >> 32)
    outer = (a & mask) * (b >> 32) + (inner & mask)
    return (a >> 32) * (b >> 32) + (inner >> 32) + (outer >> 32)
