"""Matrix products, convolutions and quantized weights."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import dims, storage
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.fused import finish
from ortkiln.graph.source import ElementType

_HALVES = {"fp16": ElementType.FLOAT16, "bf16": ElementType.BFLOAT16}
_GROUP_SIZES = (128, 64, 32)  # of MLX's quantized weights


def lower_contract(g: Graph, node: Tensor, precision: str) -> Tensor:
    (a, b), batch = node.args, node.attrs["batch"]
    if node.dtype.kind != "f":
        return g.node("integer_matmul", node.args, node.shape, node.dtype, batch=batch)
    if precision in _HALVES and b.is_constant and b.dtype == F32:
        b = storage.narrow(g, b, _HALVES[precision])
    window = _window_beneath(a, grouped=batch == 1) if batch <= 1 else None
    if window is None or node.attrs["depth"] != len(window.attrs["axes"]) + 1:
        return g.node("matmul", [a, b], node.shape, node.dtype, batch=batch)
    if batch == 0:
        return _convolve(g, window, g.move_axis(b, -1, 0), 1, node.shape)
    groups, *outer, width = node.shape
    filters = g.reshape(g.move_axis(b, -1, 1), (groups * width, *b.shape[1:-1]))
    y = _convolve(g, window, filters, groups, (*outer, groups * width))
    return g.move_axis(g.reshape(y, (*outer, groups, width)), -2, 0)


def lower_depthwise(g: Graph, node: Tensor) -> Tensor | None:
    """A sum of windows times weights, which as it stands would store each product."""
    [products] = node.args
    if node.attrs["kind"] != "add" or products.op != "mul":
        return None
    taps, weights = products.args
    window = _window_beneath(taps, grouped=False)
    if window is None or (first := len(window.attrs["axes"]) + 1) > 3 or taps.shape != products.shape:
        return None
    outer, (*kernel, channels) = taps.shape[:first], taps.shape[first:]
    is_depthwise = weights.shape == (*kernel, channels) and node.shape == (*outer, *[1] * len(kernel), channels)
    if not is_depthwise or not isinstance(channels, int):
        return None
    filters = g.reshape(g.move_axis(weights, -1, 0), (channels, *kernel, 1))
    return g.reshape(_convolve(g, window, filters, channels, (*outer, channels)), node.shape)


def _window_beneath(taps: Tensor, *, grouped: bool) -> Tensor | None:
    """The `window` node, if `taps` is `[group, n, windows..., taps..., channels]` in a form that MLX convolves."""
    if taps.op != "transpose" or taps.dtype != F32:
        return None
    window = cut = taps.args[0]
    while window.op == "slice" and set(window.attrs["starts"]) == {0} and set(window.attrs["steps"]) == {1}:
        window = window.args[0]
    if window.op != "window":
        return None
    rank = len(window.attrs["axes"])
    channel = rank + 1 + grouped
    perm = (*[rank + 1] * grouped, *range(rank + 1), *range(channel + 1, channel + 1 + rank), channel)
    is_convolution = window.attrs["axes"] == tuple(range(1, rank + 1)) and taps.attrs["perm"] == perm
    if not is_convolution or cut.shape[rank + 1 :] != window.shape[rank + 1 :] or rank > 3 - grouped:
        return None
    static = [*window.attrs["steps"], *taps.shape[:grouped]]
    return window if all(isinstance(size, int) for size in static) else None


def _convolve(g: Graph, window: Tensor, filters: Tensor, groups: Dim, shape: Sequence[Dim]) -> Tensor:
    """`shape` may have fewer windows than fit."""
    [x], outer = window.args, len(shape) - 1
    x, padding = _unpadded(g.reshape(x, (*x.shape[:outer], dims.product(x.shape[outer:]))))
    attrs = {"steps": window.attrs["steps"], "dilations": window.attrs["dilations"], "padding": padding}
    y = g.node("convolve", [x, filters], (*window.shape[:outer], shape[-1]), F32, groups=groups, **attrs)
    if y.shape == tuple(shape):
        return y
    return g.node("slice", [y], shape, F32, starts=(0,) * y.rank, steps=(1,) * y.rank)


def _unpadded(x: Tensor) -> tuple[Tensor, dims.Shape]:
    """A convolution adds zeros itself, without a copy, if both ends of each axis get the same number."""
    if x.op == "pad" and scalar_value(x.args[1]) == 0:
        source, lows = x.args[0], x.attrs["lows"]
        is_even = x.shape == tuple(size + 2 * low for size, low in zip(source.shape, lows, strict=True))
        if is_even and lows[0] == lows[-1] == 0:
            return source, lows[1:-1]
    return x, (0,) * (x.rank - 2)


def lower_block_dense(g: Graph, node: Tensor) -> Tensor | None:
    """The weights stay packed: MLX too stores the lowest bits first, with a scale and a bias for each group."""
    (a, steps, scales, zeros), bits = node.args[:4], node.attrs["bits"]
    columns, blocks, length = steps.shape
    block = length * 8 // bits
    group = next((size for size in _GROUP_SIZES if block % size == 0), None)
    if group is None or a.dtype != F32:
        return None

    def per_group(x: Tensor) -> Tensor:
        repeated = g.broadcast(g.reshape(x, (columns, blocks, 1)), (columns, blocks, block // group))
        return g.reshape(repeated, (columns, blocks * block // group))

    a = g.pad(a, [0] * a.rank, [0] * (a.rank - 1) + [blocks * block - a.shape[-1]])
    scales = g.cast(scales, F32)
    weights = g.reshape(steps, (columns, blocks * length)), per_group(scales), per_group(-g.cast(zeros, F32) * scales)
    return finish(g, node, g.node("quantized_matmul", [a, *weights], node.shape, F32, group=group, bits=bits))
