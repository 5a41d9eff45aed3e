"""The bits of floating-point types that the core operators lack, to and from float32.

This is integer arithmetic wherever a float32 can be subnormal, because kernels may flush those to zero.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ortkiln.graph import ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I32, I64, Tensor, require
from ortkiln.graph.source import Array, ElementType

_FRACTION_BITS = 23
_BIAS = 127
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_NAN = 0x7FC00000


@dataclass(frozen=True)
class Format:
    """A sign, an exponent and a fraction in a byte or less."""

    width: int
    fraction_bits: int
    bias: int
    largest: int  # the code of the greatest number
    overflow: int  # the code for what is greater, without saturation
    nan: int
    anomaly: tuple[float, float, int] | None = None  # a range of overflows that the CPU provider gives another code

    @property
    def sign(self) -> int:
        return 1 << (self.width - 1)

    @property
    def has_negative_zero(self) -> bool:
        return self.nan != self.sign

    @property
    def has_infinity(self) -> bool:
        return self.overflow != self.nan

    def values(self) -> Array:
        """The float32 for each code. A NaN's lowest bits tell which of several codes it came from."""
        codes = np.arange(self.sign)
        exponent, fraction = np.divmod(codes, 1 << self.fraction_bits)
        significand = fraction + np.where(exponent > 0, 1 << self.fraction_bits, 0)
        finite = np.ldexp(significand, np.maximum(exponent, 1) - self.bias - self.fraction_bits).astype(F32)
        bits = np.where(codes > self.largest, _NAN + self.nan - codes, finite.view(I32))
        if self.has_infinity:
            bits[self.overflow] = _INFINITY
        bits = np.concatenate([bits, bits + 2**31])
        if not self.has_negative_zero:
            bits[self.nan] = _NAN + 2**31
        return bits.astype(np.uint32).view(F32)


FORMATS = {
    ElementType.FLOAT8E4M3FN: Format(8, 3, bias=7, largest=0x7E, overflow=0x7F, nan=0x7F, anomaly=(480, 496, 0x7E)),
    ElementType.FLOAT8E4M3FNUZ: Format(8, 3, bias=8, largest=0x7F, overflow=0x80, nan=0x80),
    ElementType.FLOAT8E5M2: Format(8, 2, bias=15, largest=0x7B, overflow=0x7C, nan=0x7F, anomaly=(61440, 65536, 0x7F)),
    ElementType.FLOAT8E5M2FNUZ: Format(8, 2, bias=16, largest=0x7F, overflow=0x80, nan=0x80),
    ElementType.FLOAT4E2M1: Format(4, 1, bias=1, largest=7, overflow=7, nan=7),
}
TYPES = frozenset({ElementType.BFLOAT16, ElementType.FLOAT8E8M0, *FORMATS})


def decode(g: Graph, codes: Tensor, element: ElementType) -> Tensor:
    if element in FORMATS:
        return g.gather(g.constant(FORMATS[element].values()), [g.cast(codes, I64)])
    bits = g.cast(codes, I32)
    if element == ElementType.BFLOAT16:
        return g.bitcast(bits << 16, F32)
    power = g.maximum(bits << _FRACTION_BITS, 1 << (_FRACTION_BITS - 1))  # 2**-127 is subnormal
    return g.bitcast(g.where(g.equal(bits, 0xFF), _NAN, power), F32)


def encode(g: Graph, x: Tensor, element: ElementType, *, saturate: bool = False, round_mode: str = "nearest") -> Tensor:
    """The nearest codes. It gives back those that `decode` took, also for NaN."""
    bits = g.bitcast(x, I32)
    if element == ElementType.BFLOAT16:
        codes = _to_bfloat16(g, bits)
    elif element == ElementType.FLOAT8E8M0:
        codes = _to_exponent(g, bits, saturate, round_mode)
    else:
        codes = _to_format(g, bits, FORMATS[element], saturate)
    return g.cast(codes, element.storage)


def without_payload(g: Graph, x: Tensor) -> Tensor:
    """Makes every NaN the usual one of its sign."""
    bits = g.bitcast(x, I32)
    return g.bitcast(g.where((bits & _MAGNITUDE) > _INFINITY, (bits & ~_MAGNITUDE) | _NAN, bits), F32)


def _round_off(bits: Tensor, count: int) -> Tensor:
    """Drops the lowest bits, rounding to even. A carry out of the fraction raises the exponent, as it should."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _to_bfloat16(g: Graph, bits: Tensor) -> Tensor:
    high = bits >> 16
    nan = g.where(g.equal(high & 0x7F, 0), high | 0x40, high)
    return g.where((bits & _MAGNITUDE) > _INFINITY, nan, _round_off(bits, 16))


def _to_format(g: Graph, bits: Tensor, kind: Format, saturate: bool) -> Tensor:
    magnitude = bits & _MAGNITUDE
    normal = _round_off(magnitude, _FRACTION_BITS - kind.fraction_bits) - ((_BIAS - kind.bias) << kind.fraction_bits)
    size = g.bitcast(magnitude, F32)
    steps = size * math.ldexp(1, kind.bias - 1 + kind.fraction_bits)
    is_subnormal = magnitude < (_BIAS - kind.bias + 1) << _FRACTION_BITS
    codes = g.where(is_subnormal, g.cast(g.apply(ops.ROUND, steps), I32), normal)
    codes = g.minimum(codes, kind.largest if saturate else kind.overflow)
    if kind.anomaly and not saturate:
        low, high, code = kind.anomaly
        codes = g.where((size >= low) & (size < high), code, codes)
    nan = kind.nan - g.minimum(bits & 3, 2) if kind.has_infinity else kind.nan
    codes = g.where(magnitude > _INFINITY, nan, codes)
    is_negative = bits < 0 if kind.has_negative_zero else (bits < 0) & (codes > 0)
    return g.where(is_negative, codes | kind.sign, codes)


def _to_exponent(g: Graph, bits: Tensor, saturate: bool, round_mode: str) -> Tensor:
    """float8e8m0 holds the powers of two from 2**-127 to 2**127, and NaN."""
    half = 1 << (_FRACTION_BITS - 1)
    carries = {"down": 0, "nearest": half, "up": 2 * half - 1}
    require(round_mode in carries, f"round_mode {round_mode!r} is none of {', '.join(carries)}")
    last_of_least = {"down": 2 * half - 1, "nearest": half + half // 2 - 1, "up": half}[round_mode]
    magnitude = bits & _MAGNITUDE
    codes = g.where(bits <= last_of_least, 0, g.maximum((bits + carries[round_mode]) >> _FRACTION_BITS, 1))
    codes = (
        g.minimum(codes, 0xFE) if saturate else g.where((bits < half) | (bits > 0xFE << _FRACTION_BITS), 0xFF, codes)
    )
    return g.where(magnitude > _INFINITY, 0xFF, codes)
