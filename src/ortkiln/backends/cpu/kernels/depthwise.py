"""Depthwise convolution. A tile is a run of pixels in a line, for one vector of channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ortkiln.backends.codegen.expressions import CHOICE, LITERAL
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.filters import finish_all
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.pieces import narrowed
from ortkiln.graph import dims, ops
from ortkiln.graph.convolution import Slide
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT
from ortkiln.steps.records import THREADS

_BAND = 8  # lines


class DepthwiseAttrs(NamedTuple):
    """An image with one spatial axis is a single line."""

    rows: Slide
    columns: Slide


def _products(node: Tensor) -> tuple[Dim, Dim]:
    taps = dims.product(node.args[1].shape[:2])
    return taps, 2 * node.size * taps


# Of an image without its padding, and finite weights `[rows, columns, channels]`.
DEPTHWISE = Op("depthwise", OpKind.KERNEL, DepthwiseAttrs, main_operands=2, products=_products)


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


def sum_tile(
    k: CpuKernel,
    slide: Slide,
    pixels: int,
    rows: tuple[Value, Value],
    read: Callable[[Dim, int], Value],
    weight: Callable[[Dim, int], Value],
) -> list[Value]:
    """Both functions take a row of the window, and a column: from the tile's first, or of the window."""
    row = k.symbol()

    def one_row(*totals: Value) -> Sequence[Value]:
        sums, weights = list(totals), [weight(row.dim, tap) for tap in range(slide.taps)]
        uses: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(pixels):
            for tap in range(slide.taps):
                uses.setdefault(pixel * slide.step + tap * slide.dilation, []).append((pixel, tap))
        for column in sorted(uses):
            x = read(row.dim, column)
            for pixel, tap in uses[column]:
                sums[pixel] = k.code.multiply_add(x, weights[tap], sums[pixel])
        return sums

    return k.loop(row, *rows, one_row, [k.code.constant(0, F32, k.lanes)] * pixels)


def depthwise(k: CpuKernel, node: Tensor) -> None:
    """Reads the image where it lies. Only the columns that can be padding in some tile are tested."""
    (image, weights), (rows, columns) = node.args[:2], node.get(DepthwiseAttrs)
    (count, height, width), (_, image_height, image_width) = image_sizes(node.shape), image_sizes(image.shape)
    pixels, channels = tile_pixels(width), dims.static(node.shape[-1])
    tiles = dims.ceil_div(width, pixels)
    bands = dims.minimum(dims.ceil_div(height, _BAND * THREADS.dim) * THREADS.dim, height)
    number, batch, row = (k.symbol() for _ in range(3))
    tile = k.symbol(max(dims.bounds(tiles)[1] - 1, 0))
    zero = k.expressions.make(LITERAL, F32, payload=0)
    places = [dims.minimum(tile.dim * pixels + pixel, width - 1) for pixel in range(pixels)]

    def one_vector(channel: Dim, inside: tuple[Value, Value]) -> None:
        def read(tap_row: Dim, offset: int) -> Value:
            y = row.dim * rows.step + tap_row * rows.dilation - rows.low
            x = tile.dim * pixels * columns.step + offset - columns.low
            element = k.expressions.element(image, image_index(node.rank, batch.dim, y, x, channel))
            exists = dims.all_of(dims.at_most(0, x), dims.less(x, image_width))
            return k.vector(element if exists == 1 else k.expressions.make(CHOICE, F32, [element, zero], exists))

        def weight(tap_row: Dim, tap: int) -> Value:
            return k.vector(k.expressions.element(weights, (tap_row, tap, channel)))

        # Pixels past the line's end go to its last, which is written after them.
        sums = sum_tile(k, columns, pixels, inside, read, weight)[::-1]
        indices = [image_index(node.rank, batch.dim, row.dim, x, channel) for x in places[::-1]]
        extras = [[k.expressions.operand(extra, index) for extra in node.extras] for index in indices]
        for index, value in zip(indices, finish_all(k, node.epilogue, sums, extras), strict=True):
            k.store(k.buffer(RESULT, node.dtype), ravel(index, node.shape), value)

    vectors = -(-channels // (lanes := min(k.lanes, 1 << (channels.bit_length() - 1))))
    cost = pixels * dims.ceil_div(height, dims.maximum(bands, 1)) * (rows.taps * columns.taps // 2 + 4)
    first, last = k.share(count * bands * tiles * vectors, cost)
    image_number, band, tile_number = unravel(number.dim, (count, bands, tiles))

    def one_block() -> None:
        before, channel = k.size(number.dim) * vectors, k.symbol(channels - lanes)
        top, bottom = (k.size(height * edge // bands) for edge in (band, band + 1))

        def down(vector: Value) -> None:
            with k.bound({channel: k.code.apply(ops.MIN, vector * lanes, channels - lanes)}):
                k.loop(
                    row,
                    top,
                    bottom,
                    lambda: one_vector(channel.dim + k.lane.dim, tap_rows(k, rows, row.dim, image_height)),
                )

        with k.bound({batch: k.size(image_number), tile: k.size(tile_number)}), narrowed(k, channels):
            k.code.loop(
                k.code.apply(ops.MAX, first - before, 0), k.code.apply(ops.MIN, last - before, vectors), 1, down
            )

    k.loop(number, first / vectors, (last + (vectors - 1)) / vectors, one_block)
