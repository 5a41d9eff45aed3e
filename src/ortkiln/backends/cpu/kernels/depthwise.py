"""Depthwise convolution, and that of small groups. A tile is a run of pixels in a line, for one vector of channels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from ortkiln.backends.codegen.expressions import CHOICE, LITERAL
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.filters import finish_all, is_stored_first
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.pieces import narrowed
from ortkiln.graph import dims, ops
from ortkiln.graph.convolution import Slide
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT
from ortkiln.steps.kernels import read_in_order
from ortkiln.steps.records import THREADS

_BAND = 8  # lines


class DepthwiseAttrs(NamedTuple):
    """An image with one spatial axis is a single line."""

    rows: Slide
    columns: Slide
    group: int = 1  # the channels that a filter reads, and the filters that read them


def _products(node: Tensor) -> tuple[Dim, Dim]:
    rows, columns, group = node.get(DepthwiseAttrs)
    depth = rows.taps * columns.taps * group
    return depth, 2 * node.size * depth


# Of an image without its padding, and finite weights `[rows, columns, channels]`.
DEPTHWISE = Op("depthwise", OpKind.KERNEL, DepthwiseAttrs, main_operands=2, products=_products)
# Its weights are `[vector, tap, channel of the group, lane, 1]`. A group divides a vector, or is whole vectors.
GROUPED = Op("grouped_conv", OpKind.KERNEL, DepthwiseAttrs, main_operands=2, products=_products)


def stores(node: Tensor) -> Iterator[Tensor]:
    return read_in_order(*node.args[:2])


def rereads(node: Tensor, position: int) -> bool:
    return position > 1 and is_stored_first(node.args[position], node.shape)


def tile_pixels(width: Dim) -> int:
    """Eight sums hide the latency, and leave registers for a row of weights."""
    return -(-width // -(-width // 8)) if isinstance(width, int) else 8


def image_sizes(shape: Shape) -> Shape:
    """The batch, height and width."""
    return shape[:-1] if len(shape) == 4 else (shape[0], 1, shape[1])


def image_index(rank: int, batch: Dim, row: Dim, column: Dim, channel: Dim) -> Shape:
    return (batch, row, column, channel) if rank == 4 else (batch, column, channel)


def tap_rows(k: CpuKernel, slide: Slide, row: Dim, height: Dim) -> tuple[Value, Value]:
    """The range of a window's rows that are no padding."""
    top = row * slide.step - slide.low
    first, end = (dims.clamp(dims.ceil_div(edge - top, slide.dilation), 0, slide.taps) for edge in (0, height))
    return k.size(first), k.size(end)


def add_taps(
    k: CpuKernel, slide: Slide, totals: Sequence[Value], read: Callable[[int], Value], weight: Callable[[int], Value]
) -> list[Value]:
    """One row of each pixel's window. `read` counts columns from the tile's first, and `weight` from a window's."""
    sums, weights = list(totals), [weight(tap) for tap in range(slide.taps)]
    uses: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for pixel, tap in product(range(len(sums)), range(slide.taps)):
        uses[pixel * slide.step + tap * slide.dilation].append((pixel, tap))
    for column in sorted(uses):
        x = read(column)
        for pixel, tap in uses[column]:
            sums[pixel] = k.code.multiply_add(x, weights[tap], sums[pixel])
    return sums


class _Depthwise:
    """Goes down a band of lines for each tile and vector, so that weights and rows stay in the nearest cache."""

    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        self.k, self.node, (self.image, self.weights) = k, node, node.args[:2]
        self.rows, self.columns, self.group = node.get(DepthwiseAttrs)
        self.width, self.channels = node.shape[-2], dims.static(node.shape[-1])
        self.pixels = tile_pixels(self.width)
        self.tiles = dims.ceil_div(self.width, self.pixels)
        self.batch, self.row, self.tap_row, self.vector, self.first_channel = (k.symbol() for _ in range(5))
        self.tile = k.symbol(max(dims.bounds(self.tiles)[1] - 1, 0))
        self.channel = self.first_channel.dim + k.lane.dim

    def emit(self) -> None:
        k, code, number, (count, height, _) = self.k, self.k.code, self.k.symbol(), image_sizes(self.node.shape)
        bands = dims.minimum(dims.ceil_div(height, _BAND * THREADS.dim) * THREADS.dim, height)
        vectors, depth = -(-self.channels // k.lanes), _products(self.node)[0]
        cost = self.pixels * dims.ceil_div(height, dims.maximum(bands, 1)) * (depth // 2 + 4)
        first, last = k.share(count * bands * self.tiles * vectors, cost)
        batch, band, tile = unravel(number.dim, (count, bands, self.tiles))

        def one_block() -> None:
            def down() -> None:
                channel = k.size(dims.minimum(self.vector.dim * k.lanes, self.channels - k.lanes))
                with k.bound({self.first_channel: channel}):
                    k.loop(self.row, top, bottom, self._one_tile)

            before = k.size(number.dim) * vectors
            top, bottom = (k.size(height * edge // bands) for edge in (band, band + 1))
            start, stop = code.apply(ops.MAX, first - before, 0), code.apply(ops.MIN, last - before, vectors)
            with k.bound({self.batch: k.size(batch), self.tile: k.size(tile)}):
                k.loop(self.vector, start, stop, down)

        k.loop(number, first / vectors, (last + (vectors - 1)) / vectors, one_block)

    def _read(self, channel: Dim, offset: int) -> Value:
        """Only the columns that can be padding in some tile are tested."""
        k, rows, columns = self.k, self.rows, self.columns
        y = self.row.dim * rows.step + self.tap_row.dim * rows.dilation - rows.low
        x = self.tile.dim * self.pixels * columns.step + offset - columns.low
        element = k.expressions.element(self.image, image_index(self.node.rank, self.batch.dim, y, x, channel))
        exists = dims.all_of(dims.at_most(0, x), dims.less(x, self.image.shape[-2]))
        zero = k.expressions.make(LITERAL, F32, payload=0)
        return k.vector(element if exists == 1 else k.expressions.make(CHOICE, F32, [element, zero], exists))

    def _weight(self, member: Dim, tap: int) -> Value:
        index: Shape = self.tap_row.dim, tap, self.channel
        if self.node.op is GROUPED:
            index = self.vector.dim, self.tap_row.dim * self.columns.taps + tap, member, self.k.lane.dim, 0
        return self.k.vector(self.k.expressions.element(self.weights, index))

    def _add_row(self, *totals: Value) -> Sequence[Value]:
        k, group, add = self.k, self.group, partial(add_taps, self.k, self.columns)
        if group >= k.lanes and group > 1:
            member = k.symbol()
            read = partial(self._read, self.first_channel.dim // group * group + member.dim)
            return k.loop(member, 0, group, lambda *sums: add(sums, read, partial(self._weight, member.dim)), totals)

        def spread(member: int, offset: int) -> Value:
            x = self._read(self.channel, offset)
            return k.code.shuffle(x, x, [lane // group * group + member for lane in range(k.lanes)]) if group > 1 else x

        for place in range(group):
            totals = tuple(add(totals, partial(spread, place), partial(self._weight, place)))
        return totals

    def _one_tile(self) -> None:
        """Pixels past the line's end go to its last, which is written after them."""
        k, node, first = self.k, self.node, self.tile.dim * self.pixels
        inside = tap_rows(k, self.rows, self.row.dim, image_sizes(self.image.shape)[1])
        sums = k.loop(self.tap_row, *inside, self._add_row, [k.code.constant(0, F32, k.lanes)] * self.pixels)
        places = [dims.minimum(first + pixel, self.width - 1) for pixel in reversed(range(self.pixels))]
        indices = [image_index(node.rank, self.batch.dim, self.row.dim, x, self.channel) for x in places]
        extras = [[k.expressions.operand(extra, index) for extra in node.extras] for index in indices]
        for index, value in zip(indices, finish_all(k, node.epilogue, sums[::-1], extras), strict=True):
            k.store(k.buffer(RESULT, node.dtype), ravel(index, node.shape), value)


def depthwise(k: CpuKernel, node: Tensor) -> None:
    with narrowed(k, dims.static(node.shape[-1])):
        _Depthwise(k, node).emit()
