"""Group and instance normalization of an image with its channels last.

One pass sums each channel's distances from its first pixel, and their squares, in float64. So the mean of constant
data is exact, and a large offset does not cancel the variance. Whatever reads the result applies the statistics.
"""

from __future__ import annotations

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.pieces import each_vector
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, F64, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT

_MOST_BLOCKS, _LEAST_PIXELS = 32, 16  # of an image, and of a block

BLOCK_MOMENTS = Op("block_moments", OpKind.KERNEL)  # `[n, block, 2, channel]` of an image
GROUP_STATISTICS = Op("group_statistics", OpKind.KERNEL, fused.GroupAttrs)  # `[2, n, channel]` of it and those


def pack(g: Graph, node: Tensor) -> Tensor:
    [x] = node.args
    batch, *pixels, channels = x.shape
    blocks = dims.clamp(dims.product(pixels) // _LEAST_PIXELS, 1, _MOST_BLOCKS)
    moments = g.node(BLOCK_MOMENTS, [x], (batch, blocks, 2, channels), F64)
    statistics = g.node(GROUP_STATISTICS, [x, moments], (2, batch, channels), F32, node.attrs)
    mean, scale = (g.reshape(g.slice(statistics, 0, at, 1), (batch, *[1] * len(pixels), channels)) for at in range(2))
    return (x - mean) * scale


def _read(k: CpuKernel, x: Tensor, batch: Dim, pixel: Dim, channel: Dim) -> Value:
    return k.code.cast(k.value(k.expressions.element(x, (batch, *unravel(pixel, x.shape[1:-1]), channel))), F64)


def block_moments(k: CpuKernel, node: Tensor) -> None:
    [x], (count, blocks, _, channels), code = node.args, node.shape, k.code
    number, batch, block, pixel = (k.symbol() for _ in range(4))
    pixels = dims.product(x.shape[1:-1])

    def one_vector(channel: Dim, start: Value, stop: Value) -> None:
        def take_in(total: Value, squares: Value) -> list[Value]:
            distance = _read(k, x, batch.dim, pixel.dim, channel) - first
            return [total + distance, code.multiply_add(distance, distance, squares)]

        first = _read(k, x, batch.dim, 0, channel)
        for at, moment in enumerate(k.loop(pixel, start, stop, take_in, [code.constant(0, F64, k.lanes)] * 2)):
            k.store(k.buffer(RESULT, F64), ravel((batch.dim, block.dim, at, channel), node.shape), moment)

    def one_block() -> None:
        with k.bound(dict(zip((batch, block), map(k.size, unravel(number.dim, (count, blocks))), strict=True))):
            start, stop = (k.size(pixels * edge // blocks) for edge in (block.dim, block.dim + 1))
            with k.widened(2 if channels % (2 * k.lanes) == 0 else 1):
                each_vector(k, dims.static(channels), lambda channel: one_vector(channel, start, stop))

    cost = dims.ceil_div(pixels, blocks) * dims.ceil_div(channels, k.lanes) * 8
    k.loop(number, *k.share(count * blocks * dims.minimum(pixels, 1), cost), one_block)


def group_statistics(k: CpuKernel, node: Tensor) -> None:
    """The means, and the inverses of the deviations. Each channel's moments are moved to its group's first value."""
    (x, moments), (groups, epsilon), code = node.args, node.get(fused.GroupAttrs), k.code
    number, member, block = (k.symbol() for _ in range(3))
    pixels, members = dims.product(x.shape[1:-1]), dims.static(x.shape[-1]) // groups
    zeros = [code.constant(0, F64)] * 2
    batch, group = unravel(number.dim, (x.shape[0], groups))
    channel = group * members + member.dim

    def add_block(*sums: Value) -> list[Value]:
        parts = (k.value(k.expressions.element(moments, (batch, block.dim, at, channel))) for at in range(2))
        return [total + part for total, part in zip(sums, parts, strict=True)]

    def one_group() -> None:
        def add_channel(total: Value, squares: Value) -> list[Value]:
            shift = _read(k, x, batch, 0, channel) - first
            own, own_squares = k.loop(block, 0, k.size(moments.shape[1]), add_block, zeros)
            moved = own + count * shift
            return [total + moved, squares + own_squares + shift * (own + moved)]

        def write() -> None:
            for at, value in enumerate((code.cast(first + offset, F32), scale)):
                k.store(k.buffer(RESULT, F32), ravel((at, batch, channel), node.shape), value)

        first, count = _read(k, x, batch, 0, group * members), code.cast(k.size(pixels), F64)
        offset, spread = (total / (count * members) for total in k.loop(member, 0, k.size(members), add_channel, zeros))
        scale = 1 / code.apply(ops.SQRT, code.cast(code.apply(ops.MAX, spread - offset * offset, 0), F32) + epsilon)
        k.loop(member, 0, k.size(members), write)

    k.loop(
        number, *k.share(x.shape[0] * groups * dims.minimum(pixels, 1), members * moments.shape[1] * 3 + 50), one_group
    )
