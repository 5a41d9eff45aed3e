"""Discrete Fourier transforms as contractions.

Signals here are `[..., parts, samples]`, where the parts are the real one and perhaps the imaginary one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F64, DType, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.operators import common

LONGEST = 2**30  # squares of positions must fit in int64
_DIRECT = 1024  # the most numbers in a signal that one matrix transforms
_RADICES = tuple(2**power for power in range(2, 12))  # the cube of the last exceeds 2 * LONGEST


def transform(g: Graph, x: Tensor, length: Dim, bins: Dim, sign: int) -> Tensor:
    """The first `bins` sums of `x[j] * exp(sign * 2 pi i j k / length)`. `x` has at most `length` samples."""
    parts = common.static(x.shape[-2], "whether the signal is complex")
    if not isinstance(length, int):
        return _chirp_z(g, x, length, bins, sign)
    if length.bit_count() != 1:
        # For these lengths, one infinite sample makes all of the CPU provider's results NaN.
        x = g.beneath_views(x, lambda samples: g.where(abs(samples) < math.inf, samples, math.nan))
    if length * parts <= _DIRECT:
        return _direct(g, x, length, bins, sign)
    factors = _factors(length)
    if max(factors) > _DIRECT:
        return _chirp_z(g, x, length, bins, sign)
    return g.slice(_factored(g, _extend(g, x, length), factors, sign), x.rank - 1, 0, bins)


def _factors(length: int) -> list[int]:
    """Factors of balanced sizes, split until each is small or prime."""
    divisor = next(d for d in range(math.isqrt(length), 0, -1) if length % d == 0)
    if divisor == 1 or 2 * length <= _DIRECT // 4:
        return [length]
    return _factors(divisor) + _factors(length // divisor)


def _extend(g: Graph, x: Tensor, length: Dim) -> Tensor:
    return g.pad(x, [0] * x.rank, [0] * (x.rank - 1) + [length - x.shape[-1]])


def _roots(g: Graph, turns: Tensor, period: Dim, sign: int, dtype: DType) -> tuple[Tensor, Tensor]:
    """The parts of `exp(sign * 2 pi i * turns / period)`. The integer remainder keeps the angle exact."""
    angle = g.cast(g.apply(ops.REM, turns, period), F64) * (sign * 2 * math.pi) / period
    return g.cast(g.apply(ops.COS, angle), dtype), g.cast(g.apply(ops.SIN, angle), dtype)


def _multiply(g: Graph, x: Tensor, real: Tensor, imaginary: Tensor) -> Tensor:
    axis = x.rank - 2
    if x.shape[axis] == 1:
        return x * g.where(g.equal(g.iota(2, 0, 2), 0), real, imaginary)
    return x * real + g.slice(x, axis, 1, 2, -1) * (imaginary * g.constant([[-1], [1]], x.dtype))


def _direct(g: Graph, x: Tensor, length: Dim, bins: Dim, sign: int) -> Tensor:
    parts, samples = x.shape[-2:]
    cos, sin = _roots(g, g.iota(samples, 0, 2) * g.iota(bins), length, sign, x.dtype)
    rows = [g.concat([cos, sin], 1)] + ([g.concat([-sin, cos], 1)] if parts == 2 else [])
    matrix = g.concat([common.unsqueeze(g, row, 0) for row in rows], 0)
    return g.reshape(g.contract(x, matrix, depth=2), (*x.shape[:-2], 2, bins))


def _factored(g: Graph, x: Tensor, factors: Sequence[Dim], sign: int) -> Tensor:
    """Cooley and Tukey's splitting. It costs the length times the sum of the factors."""
    first, rest = factors[0], dims.product(factors[1:])
    if len(factors) == 1:
        return _direct(g, x, first, first, sign)
    outer, rows = x.shape[:-2], dims.product(x.shape[:-2])
    columns = g.transpose(g.reshape(x, (rows, x.shape[-2], first, rest)), [0, 3, 1, 2])
    twiddles = _roots(g, g.iota(rest, 0, 3) * g.iota(first), first * rest, sign, x.dtype)
    turned = _multiply(g, _direct(g, columns, first, first, sign), *twiddles)
    y = _factored(g, g.transpose(turned, [0, 3, 2, 1]), factors[1:], sign)
    return g.reshape(g.transpose(y, [0, 2, 3, 1]), (*outer, 2, first * rest))


def _chirp_z(g: Graph, x: Tensor, length: Dim, bins: Dim, sign: int) -> Tensor:
    """Bluestein's form for any length: a circular convolution, whose own length is chosen to have three factors."""
    needed = length + bins - 1
    radix: Dim = _RADICES[-1]
    for candidate in reversed(_RADICES[:-1]):
        radix = dims.select(dims.at_most(needed, 2 * candidate**3), candidate, radix)
    factors = [radix, radix, dims.maximum(dims.ceil_div(needed, radix * radix), 1)]
    padded = dims.product(factors)

    def chirp(places: Tensor, direction: int) -> tuple[Tensor, Tensor]:
        return _roots(g, places * places, 2 * length, direction, x.dtype)

    lags = g.iota(padded, 1, 2)
    response = g.concat(chirp(g.where(lags < bins, lags, padded - lags), -sign), 0)
    response = _factored(g, response, factors, -1) / padded
    spectrum = _factored(g, _extend(g, _multiply(g, x, *chirp(g.iota(x.shape[-1]), sign)), padded), factors, -1)
    y = _factored(g, _multiply(g, spectrum, g.slice(response, 0, 0, 1), g.slice(response, 0, 1, 1)), factors, 1)
    return _multiply(g, g.slice(y, y.rank - 1, 0, bins), *chirp(g.iota(bins), sign))
