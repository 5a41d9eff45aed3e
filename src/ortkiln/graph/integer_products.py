"""Exact sums of products of 8-bit integers."""

from __future__ import annotations

from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph, replaced, scalar_value
from ortkiln.graph.convolution import as_convolution
from ortkiln.graph.core import I8, I32, U8, Tensor
from ortkiln.graph.evaluate import constant_value

MOST_VIEWS = 32  # that are looked through
# Adding this to a small float32 leaves the nearest integer in the low bits, in a third of a conversion's instructions.
ROUNDER = 1.5 * 2**23


def integer_contract(
    g: Graph, a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, *, batch: int = 0, depth: int = 1
) -> Tensor:
    """`contract(a - a_zero, b - b_zero)` in int32. `a_zero` is a scalar, and `b_zero` broadcasts against the result.

    Every 8-bit product comes here. The bytes are multiplied as they are, and the zero points are taken out afterwards.
    """
    a, a_zero = unsigned(g, a), g.cast(unsigned(g, a_zero), I32)
    b, b_zero = signed(g, b), g.cast(signed(g, b_zero), I32)
    sums = g.contract(a, b, batch=batch, depth=depth)
    shifts_b = not b_zero.is_constant or constant_value(b_zero).any()
    if shifts_b:
        totals = _row_sums(g, a, depth)
        sums = sums - b_zero * g.reshape(totals, (*totals.shape, 1))
    if scalar_value(a_zero) == 0:
        return sums
    columns = g.reduce(ops.ADD, g.cast(b, I32), range(batch, batch + depth))
    columns = g.reshape(columns, (*b.shape[:batch], *[1] * (sums.rank - 1 - batch), b.shape[-1]))
    if shifts_b:
        columns = columns - g.tensor(dims.product(a.shape[a.rank - depth :]), I32) * b_zero
    return sums - a_zero * columns


def integer_depthwise(g: Graph, taps: Tensor, weights: Tensor, zero: Tensor) -> Tensor:
    """The sums of `(taps - zero) * weights` over a window, for constant int16 weights as `[taps..., channel]`."""
    sums, zero = fused.integer_depthwise(g, unsigned(g, taps), weights), g.cast(unsigned(g, zero), I32)
    if scalar_value(zero) == 0:
        return sums
    return sums - zero * g.reduce(ops.ADD, g.cast(weights, I32), range(weights.rank - 1), keepdims=False)


def add_bias(g: Graph, sums: Tensor, bias: Tensor) -> Tensor:
    """`sums + bias` in int32. It joins the correction for a zero point, where there is one."""
    if sums.op is ops.SUB and sums.args[1].is_constant and bias.is_constant:
        return sums.args[0] + (bias - sums.args[1])
    return sums + bias


def _row_sums(g: Graph, a: Tensor, depth: int) -> Tensor:
    """A convolution sums each pixel's channels only once."""
    if (convolution := as_convolution(a)) and depth > 1:
        channel = convolution.image.rank - 1

        def summed(x: Tensor) -> Tensor:
            if x is convolution.image:
                return g.reduce(ops.ADD, g.cast(x, I32), [channel])
            return g.node(x.op, [summed(x.args[0])], replaced(x.shape, channel, 1), I32, x.attrs)

        a = g.transpose(summed(convolution.used), convolution.perm)
    return g.reduce(ops.ADD, g.cast(a, I32), range(a.rank - depth, a.rank), keepdims=False)


def signed(g: Graph, x: Tensor) -> Tensor:
    """uint8 as int8, 128 lower. Differences stay the same."""
    return x if x.dtype == I8 else g.bitcast(x ^ 128, I8)


def unsigned(g: Graph, x: Tensor, views: int = MOST_VIEWS) -> Tensor:
    """The inverse of `signed`. It looks for that through views, padding and maxima, so that the two cancel."""
    if x.dtype == U8:
        return x
    if x.op is ops.BITCAST and (flipped := x.args[0]).op is ops.XOR and flipped.args[1].is_literal:
        source, bits = flipped.args
        if source.shape == x.shape and scalar_value(bits) == 128:
            return source
    is_maximum = x.op is ops.REDUCE and x.get(ops.ReduceAttrs).kind is ops.MAX
    if views and (x.op.is_view or x.op is ops.PAD or is_maximum):
        return g.node(x.op, [unsigned(g, arg, views - 1) for arg in x.args], x.shape, U8, x.attrs)
    return g.beneath_views(x, lambda source: g.bitcast(source, U8) ^ 128)
