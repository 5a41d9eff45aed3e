"""Scales and zero points: their shapes, and the arithmetic between real and quantized values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph, replaced, scalar_value
from ortkiln.graph.core import F32, I8, I32, U8, DType, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.graph.integer_products import MOST_VIEWS, ROUNDER, signed


def single(g: Graph, x: Tensor, what: str) -> Tensor:
    """A parameter of a whole tensor, as a scalar."""
    g.check(dims.equal(x.size, 1), what + " has shape {}; it must be a single value", x.shape)
    return g.reshape(x, ())


def single_zero(g: Graph, zero: Tensor | None, dtype: DType) -> Tensor:
    return g.constant(0, dtype) if zero is None else single(g, zero, "a zero point")


def per_tensor(g: Graph, scale: Tensor, zero: Tensor | None, dtype: DType) -> tuple[Tensor, Tensor]:
    return single(g, scale, "a scale"), single_zero(g, zero, dtype)


def per_axis(g: Graph, parameter: Tensor, size: Dim, later_axes: int = 0) -> Tensor:
    """A single value or a vector of `size`, shaped to broadcast along an axis that has `later_axes` after it."""
    require(parameter.rank <= 1, f"a scale or zero point has rank {parameter.rank}; it must be a scalar or a vector")
    if parameter.size == 1:
        return g.reshape(parameter, ())
    return g.reshape(g.broadcast(parameter, [size]), (size,) + (1,) * later_axes)


def blockwise(
    g: Graph, function: Callable[..., Tensor], x: Tensor, *parameters: Tensor, axis: int, block: int
) -> Tensor:
    """Applies an elementwise function to `x` and to parameters that change every `block` steps along an axis."""
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    count = dims.ceil_div(size, block)
    blocked = (*before, count, block, *after)
    spread = [
        g.reshape(g.with_shape(parameter, replaced(x.shape, axis, count)), replaced(blocked, axis + 1, 1))
        for parameter in parameters
    ]
    if count * block == size:
        return g.reshape(function(g.reshape(x, blocked), *spread), x.shape)
    padded = [g.reshape(g.broadcast(parameter, blocked), (*before, count * block, *after)) for parameter in spread]
    return function(x, *(g.slice(parameter, axis, 0, size) for parameter in padded))


def limits(dtype: DType, bits: int | None = None) -> tuple[int, int]:
    """The least and the greatest value of an integer type, or of its lowest bits."""
    unused = 8 * dtype.itemsize - bits if bits else 0
    return int(np.iinfo(dtype).min) >> unused, int(np.iinfo(dtype).max) >> unused


def _saturate(g: Graph, x: Tensor, dtype: DType, bits: int | None) -> Tensor:
    """Whole floats as integers. NaN becomes the least."""
    return g.cast(_clamp(g, x, *limits(dtype, bits)), dtype)


def _clamp(g: Graph, x: Tensor, low: Tensor | int, high: Tensor | int) -> Tensor:
    x = g.where(x > low, x, low)
    return g.where(x < high, x, high)


def to_steps(g: Graph, x: Tensor, zero: Tensor, bits: int | None = None) -> Tensor:
    """Rounds `x` to even, and only then moves it by the zero point, whose type it takes."""
    if x.dtype != F32 or zero.dtype.itemsize > 2:
        return _saturate(g, g.apply(ops.ROUND, x) + g.cast(zero, F32), zero.dtype, bits)
    low, high = (limit - g.cast(zero, F32) for limit in limits(zero.dtype, bits))
    rounded = g.bitcast(_clamp(g, x, low, high) + ROUNDER, I32)
    if zero.dtype == I8:  # Products take uint8, so that is what is stored between them.
        return signed(g, g.cast(rounded + (g.cast(zero, I32) + 128), U8))
    return g.cast(rounded + g.cast(zero, I32), zero.dtype)


def nearest(g: Graph, x: Tensor, dtype: DType) -> Tensor:
    return to_steps(g, x, g.constant(0, dtype))


def quantize(g: Graph, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return to_steps(g, x / scale, zero)


def requantize(g: Graph, sums: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Brings int32 sums to the type of `zero`."""
    return to_steps(g, g.cast(sums, F32) * scale, zero)


def centered(g: Graph, x: Tensor, zero: Tensor) -> Tensor:
    """`x - zero` in float32, which is exact for 16 bits or fewer."""
    if x.dtype == zero.dtype == I32:
        return g.cast(x - zero, F32)
    return g.cast(x, F32) - g.cast(zero, F32)


def dequantize(g: Graph, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return centered(g, x, zero) * scale


def original_steps(g: Graph, x: Tensor, scale: Tensor, zero: Tensor, views: int = MOST_VIEWS) -> Tensor | None:
    """What quantizing `x` gives, if it only moves or pools bytes that were dequantized by the same scalars."""
    if not views or zero.dtype not in (U8, I8) or not is_ordinary(scale):
        return None
    if x.op is ops.PAD and ((fill := scalar_value(x.args[1])) is None or np.isnan(fill)):
        return None  # NaN would win a maximum, but quantizes to the least step
    if x.op.is_view or x.op in (ops.PAD, ops.GATHER) or (x.op is ops.REDUCE and x.get(ops.ReduceAttrs).kind is ops.MAX):
        inner = original_steps(g, x.args[0], scale, zero, views - 1)
        if inner is None:
            return None
        others = [quantize(g, x.args[1], scale, zero)] if x.op is ops.PAD else x.args[1:]
        return g.node(x.op, [inner, *others], x.shape, zero.dtype, x.attrs)
    parts = dequantized_from(g, x)
    return parts[0] if parts and parts[1:] == (scale, zero) else None


def dequantized_from(g: Graph, x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The bytes, the scale and the zero point that give `x`, if these two are ordinary constant scalars."""
    steps, scale = x.args if x.op is ops.MUL else (x, g.constant(1, F32))
    steps, zero = steps.args if steps.op is ops.SUB else (steps, g.constant(0, F32))
    if steps.op is not ops.CAST or steps.args[0].dtype not in (U8, I8) or not (is_ordinary(scale) and zero.is_literal):
        return None
    parts = steps.args[0], scale, g.cast(zero, steps.args[0].dtype)
    return parts if dequantize(g, *parts) is x else None


def is_ordinary(scale: Tensor) -> bool:
    """Whether it is a positive constant scalar, so far from the ends of float32 that ratios of such are too."""
    return scale.rank == 0 and 2.0**-50 < (scalar_value(scale) or 0) < 2.0**50


def quantize_dynamically(g: Graph, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8, with the scale and zero point that span its values and 0. NaN counts as 0 for the span."""
    ends = fused.span(g, flat := g.reshape(x, [x.size]))
    below, above = (g.reshape(g.slice(ends, 1, side, 1), ()) for side in (0, 1))
    scale = g.where(g.equal(below + above, 0), 1, (below + above) / 255)
    # The CPU provider keeps only a NaN that ends its last whole vector of 8, and so none in fewer elements.
    last = g.reshape(g.slice(g.pad(flat, [1], [0]), 0, x.size // 8 * 8, 1), ())
    scale = g.where(g.equal(last, last), scale, last)
    place = below / scale
    zero = g.cast(g.apply(ops.ROUND, g.where(place < 255, place, 255)), U8)
    return quantize(g, x, scale, zero), scale, zero
