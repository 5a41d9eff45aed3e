"""Matrix products, convolutions and quantized weights."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.backends.mlx.lower import mlx_ops
from ortkiln.graph import dims, fused, ops, storage
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.convolution import Convolution, as_convolution
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.fused import finish
from ortkiln.graph.source import ElementType

_HALVES = {"fp16": ElementType.FLOAT16, "bf16": ElementType.BFLOAT16}
_GROUP_SIZES = (128, 64, 32)  # of MLX's quantized weights


def lower_contract(g: Graph, node: Tensor, precision: str) -> Tensor:
    (a, b), batch = node.args, node.get(ops.ContractAttrs).batch
    if node.dtype.kind != "f":
        return g.node(mlx_ops.INTEGER_MATMUL, node.args, node.shape, node.dtype, mlx_ops.MatmulAttrs(batch))
    if precision in _HALVES and b.is_constant and b.dtype == F32:
        b = storage.narrow(g, b, _HALVES[precision])
    convolution = _as_mlx_convolution(a, grouped=batch == 1) if batch <= 1 else None
    if convolution is None or node.get(ops.ContractAttrs).depth != len(convolution.attrs.axes) + 1:
        return g.node(mlx_ops.MATMUL, [a, b], node.shape, node.dtype, mlx_ops.MatmulAttrs(batch))
    if batch == 0:
        return _convolve(g, convolution, g.move_axis(b, -1, 0), 1, node.shape)
    groups, *outer, width = node.shape
    filters = g.reshape(g.move_axis(b, -1, 1), (groups * width, *b.shape[1:-1]))
    y = _convolve(g, convolution, filters, groups, (*outer, groups * width))
    return g.move_axis(g.reshape(y, (*outer, groups, width)), -2, 0)


def lower_depthwise(g: Graph, node: Tensor) -> Tensor | None:
    """A sum of windows times weights, which as it stands would store each product."""
    [products] = node.args
    if node.get(ops.ReduceAttrs).kind is not ops.ADD or products.op is not ops.MUL:
        return None
    taps, weights = products.args
    convolution = _as_mlx_convolution(taps, grouped=False)
    if convolution is None or (first := len(convolution.attrs.axes) + 1) > 3 or taps.shape != products.shape:
        return None
    outer, (*kernel, channels) = taps.shape[:first], taps.shape[first:]
    is_depthwise = weights.shape == (*kernel, channels) and node.shape == (*outer, *[1] * len(kernel), channels)
    if not is_depthwise or not isinstance(channels, int):
        return None
    filters = g.reshape(g.move_axis(weights, -1, 0), (channels, *kernel, 1))
    return g.reshape(_convolve(g, convolution, filters, channels, (*outer, channels)), node.shape)


def _as_mlx_convolution(taps: Tensor, *, grouped: bool) -> Convolution | None:
    convolution = as_convolution(taps)
    if not convolution or taps.dtype != F32 or not convolution.is_standard(grouped=grouped):
        return None
    is_static = all(isinstance(size, int) for size in (*convolution.attrs.steps, *taps.shape[:grouped]))
    return convolution if is_static and len(convolution.attrs.axes) <= 3 - grouped else None


def _convolve(g: Graph, convolution: Convolution, filters: Tensor, groups: Dim, shape: Sequence[Dim]) -> Tensor:
    """`shape` may have fewer windows than fit."""
    x, outer = convolution.image, len(shape) - 1
    x, padding = _unpadded(g.reshape(x, (*x.shape[:outer], dims.product(x.shape[outer:]))))
    attrs = mlx_ops.ConvolveAttrs(convolution.attrs.steps, padding, convolution.attrs.dilations, groups)
    y = g.node(mlx_ops.CONVOLVE, [x, filters], (*convolution.windows.shape[:outer], shape[-1]), F32, attrs)
    if y.shape == tuple(shape):
        return y
    return g.node(ops.SLICE, [y], shape, F32, ops.SliceAttrs(starts=(0,) * y.rank, steps=(1,) * y.rank))


def _unpadded(x: Tensor) -> tuple[Tensor, dims.Shape]:
    """A convolution adds zeros itself, without a copy, if both ends of each axis get the same number."""
    if x.op is ops.PAD and scalar_value(x.args[1]) == 0:
        source, lows = x.args[0], x.get(ops.PadAttrs).lows
        is_even = x.shape == tuple(size + 2 * low for size, low in zip(source.shape, lows, strict=True))
        if is_even and lows[0] == lows[-1] == 0:
            return source, lows[1:-1]
    return x, (0,) * (x.rank - 2)


def lower_block_dense(g: Graph, node: Tensor) -> Tensor | None:
    """The weights stay packed: MLX too stores the lowest bits first, with a scale and a bias for each group."""
    (a, steps, scales, zeros), bits = node.args[:4], node.get(fused.BlockDenseAttrs).bits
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
    attrs = mlx_ops.QuantizedMatmulAttrs(group, bits)
    return finish(g, node, g.node(mlx_ops.QUANTIZED_MATMUL, [a, *weights], node.shape, F32, attrs))
