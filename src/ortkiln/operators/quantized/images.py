"""Convolution and average pooling of 8-bit tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ortkiln.graph import dims, flow, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import BOOL, F32, I32, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.graph.integer_products import add_bias, integer_contract
from ortkiln.operators import pooling, windows
from ortkiln.operators.convolution import convolve
from ortkiln.operators.quantized import scaling
from ortkiln.operators.rule import MICROSOFT, Family

lowers = Family()

_MOST_UNROLLED_TAPS = 64


@lowers("ConvInteger", versions=(10,))
def conv_integer(
    g: Graph,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank = windows.spatial_rank(x)
    require(w.rank == x.rank, f"its weights have rank {w.rank}; they must have the input's rank {x.rank}")
    x_zero = scaling.single_zero(g, x_zero, x.dtype)
    w_zero = g.constant(0, w.dtype) if w_zero is None else scaling.per_axis(g, w_zero, w.shape[0], rank + 1)
    geometry: dict[str, Any] = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    convolution: Callable[..., Tensor] = functools.partial(
        convolve, g, group=group, kernel_shape=kernel_shape, **geometry
    )
    if group > 1 and w.shape[1] == 1:  # depthwise, which has no contraction
        return convolution(g.cast(x, I32) - g.cast(x_zero, I32), g.cast(w, I32) - g.cast(w_zero, I32))
    if w_zero.rank:
        w_zero = g.reshape(w_zero, w.shape[:1] if group == 1 else [group, *[1] * (rank + 1), w.shape[0] // group])
    return convolution(x, w, fill=x_zero, contract=functools.partial(integer_contract, g, a_zero=x_zero, b_zero=w_zero))


@lowers("QLinearConv", versions=(10,))
@lowers("QLinearConv", versions=(1,), domain=MICROSOFT)
def qlinear_conv(
    g: Graph,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    geometry: dict[str, Any] = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    x = _from_layout(g, x, channels_last)
    sums = conv_integer(g, x, w, x_zero, w_zero, group=group, kernel_shape=kernel_shape, **geometry)
    sums = windows.channels_last(g, sums)
    if bias is not None:
        sums = add_bias(g, sums, g.with_shape(bias, sums.shape[-1:]))
    y_scale, y_zero = scaling.per_tensor(g, y_scale, y_zero, y_zero.dtype)
    scale = scaling.single(g, x_scale, "a scale") * scaling.per_axis(g, w_scale, sums.shape[-1]) / y_scale
    return _to_layout(g, scaling.requantize(g, sums, scale, y_zero), channels_last)


@lowers("QLinearGlobalAveragePool", versions=(1,), domain=MICROSOFT)
def qlinear_global_average_pool(
    g: Graph,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None,
    *,
    channels_last: int = 0,
) -> Tensor:
    x = windows.channels_last(g, _from_layout(g, x, channels_last))
    x_scale, x_zero = scaling.per_tensor(g, x_scale, x_zero, x.dtype)
    y_scale, y_zero = scaling.per_tensor(g, y_scale, y_zero, x.dtype)
    sums = g.reduce(ops.ADD, g.cast(x, I32) - g.cast(x_zero, I32), range(1, x.rank - 1))
    scale = x_scale / (y_scale * dims.product(x.shape[1:-1]))
    return _to_layout(g, scaling.requantize(g, sums, scale, y_zero), channels_last)


@lowers("QLinearAveragePool", versions=(1,), domain=MICROSOFT)
def qlinear_average_pool(
    g: Graph,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    real = scaling.dequantize(g, _from_layout(g, x, channels_last), *scaling.per_tensor(g, x_scale, x_zero, x.dtype))
    pool = pooling.Pooling(g, real, kernel_shape, strides, None, pads, auto_pad, ceil_mode)
    count = math.prod(kernel_shape)
    total = _sum_in_order(g, pool.taps(pool.x), kernel_shape)
    mean = total / (count if count_include_pad else pool.count_taps(padding=False))
    y_scale, y_zero = scaling.per_tensor(g, y_scale, y_zero, x.dtype)
    y = scaling.nearest(g, mean / y_scale + g.cast(y_zero, F32), x.dtype)
    y = _to_layout(g, y, channels_last)

    # For one window over the whole image, the CPU provider turns to its global pooling, which rounds differently.
    is_global = dims.all_of(
        *(dims.equal(size, kernel) for size, kernel in zip(pool.sizes, kernel_shape, strict=True)),
        *(dims.equal(sweep.low, 0) for sweep in pool.sweeps),
        *(dims.equal(end, size) for end, size in zip(pool.ends, pool.sizes, strict=True)),
    )
    if g.assume(1 - is_global):
        return y
    whole = qlinear_global_average_pool(g, x, x_scale, x_zero, y_scale, y_zero, channels_last=channels_last)
    return g.where(g.tensor(is_global, BOOL), whole, y)


def _sum_in_order(g: Graph, taps: Tensor, kernel: Sequence[int]) -> Tensor:
    """Adds a window's taps one by one. Averages often lie on ties, which the order of the sum decides."""
    first = taps.rank - 1 - len(kernel)
    shape, count = (*taps.shape[:first], taps.shape[-1]), math.prod(kernel)

    def tap(number: Dim) -> Tensor:
        part = taps
        for axis, (size, stride) in enumerate(zip(kernel, dims.strides(kernel), strict=True), first):
            part = g.slice(part, axis, number // stride % size, 1)
        return g.reshape(part, shape)

    if count <= _MOST_UNROLLED_TAPS:
        return sum(map(tap, range(1, count)), tap(0))
    [total], _ = flow.loop(g, count - 1, [tap(0)], lambda done, sums: flow.Iteration([sums[0] + tap(done + 1)]))
    return total


def _from_layout(g: Graph, x: Tensor, channels_last: int) -> Tensor:
    """The image with its channels first."""
    windows.spatial_rank(x)
    return windows.channels_first(g, x) if channels_last else x


def _to_layout(g: Graph, y: Tensor, channels_last: int) -> Tensor:
    """Takes an image with its channels last."""
    return y if channels_last else windows.channels_first(g, y)
