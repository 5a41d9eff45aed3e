"""Runs a chain of convolutions line by line, so that what lies between them never leaves the cache.

At most one layer has a window. Each layer reads from scratch memory: that one from a ring of padded lines, and the
others from a single line. The first's is filled from any expression, so padding, concatenation, resizing and
activations before the chain need no pass of their own. Wide images are cut into strips.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from ortkiln.backends.codegen.expressions import LOAD, Expression
from ortkiln.backends.codegen.memory import Memref
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.depthwise import add_taps, image_index, image_sizes, tap_rows
from ortkiln.backends.cpu.kernels.filters import (
    SummedAxis,
    Tile,
    add_products,
    finish_all,
    is_stored_first,
    sums_by_filter,
)
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.microkernel import free_registers
from ortkiln.backends.cpu.kernels.pieces import each_piece, each_vector, narrowed, overlapping_starts
from ortkiln.backends.cpu.kernels.tiles import LINE
from ortkiln.graph import dims, ops
from ortkiln.graph.convolution import POINT, Slide
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.epilogue import Epilogue
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT
from ortkiln.steps.kernels import read_in_order
from ortkiln.steps.records import THREADS

MOST_PIXELS = 14  # of a tile


class Layer(NamedTuple):
    """Its operands are its weights, which are finite, and its epilogue's extras."""

    is_depthwise: bool
    rows: Slide
    columns: Slide
    channels: int  # that it reads
    shape: Shape
    tile: Tile
    epilogue: Epilogue
    extras: int

    @property
    def has_window(self) -> bool:
        return (self.rows, self.columns) != (POINT, POINT)

    @property
    def depth(self) -> int:
        return self.rows.taps * self.columns.taps * (1 if self.is_depthwise else self.channels)


class ChainAttrs(NamedTuple):
    layers: tuple[Layer, ...]
    strip: int  # the most pixels in a line of the result
    granule: int  # what a strip's width is a multiple of, if there are several


def _products(node: Tensor) -> tuple[Dim, Dim]:
    layers = node.get(ChainAttrs).layers
    return max(layer.depth for layer in layers), dims.total(
        2 * dims.product(each.shape) * each.depth for each in layers
    )


CHAIN = Op("conv_chain", OpKind.KERNEL, ChainAttrs, products=_products)  # of the image, and each layer's operands


def operands_by_layer(node: Tensor) -> list[list[Tensor]]:
    rest = iter(node.args[1:])
    return [list(islice(rest, 1 + layer.extras)) for layer in node.get(ChainAttrs).layers]


def stores(node: Tensor) -> Iterator[Tensor]:
    return read_in_order(*(operands[0] for operands in operands_by_layer(node)))


def rereads(node: Tensor, position: int) -> bool:
    pairs = zip(node.get(ChainAttrs).layers, operands_by_layer(node), strict=True)
    shapes = [layer.shape for layer, operands in pairs for _ in operands]
    return position > 0 and is_stored_first(node.args[position], shapes[position - 1])


def window_of(layers: Sequence[Layer]) -> int:
    """The position of the layer that reads the ring."""
    return next((at for at, layer in enumerate(layers) if layer.has_window), 0)


def line_sizes(layers: Sequence[Layer], strip: int, lanes: int) -> list[tuple[int, int, int]]:
    """The lines, pixels and pitch of what each layer reads. A last tile reads past the strip."""
    middle, sizes = window_of(layers), []
    for at, layer in enumerate(layers):
        pixels = strip + MOST_PIXELS
        if at <= middle:
            pixels = layers[middle].columns.reach(pixels) + MOST_PIXELS * (at < middle)
        is_aligned = layer.is_depthwise and layer.channels > lanes
        sizes.append(
            (layer.rows.reach(1), pixels, -(-layer.channels // lanes) * lanes if is_aligned else layer.channels)
        )
    return sizes


class _Lines(NamedTuple):
    """Scratch memory. Line `row` of an image is at `row % count`."""

    memory: Memref
    ring: int
    pixels: int
    pitch: int
    origin: Dim  # the image's column that comes first
    is_planar: bool  # whether a line has all of a channel's pixels together

    @property
    def distance(self) -> int:
        return 1 if self.is_planar else self.pitch

    def offset(self, row: Dim, column: Dim, channel: Dim) -> Dim:
        within = (column - self.origin) * self.distance + channel * (self.pixels if self.is_planar else 1)
        return (row % self.ring if self.ring > 1 else 0) * self.pixels * self.pitch + within


class _Chain:
    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        self.k, self.node, self.image = k, node, node.args[0]
        self.layers, self.strip, self.granule = node.get(ChainAttrs)
        self.operands, self.middle = operands_by_layer(node), window_of(self.layers)
        self.window = self.layers[self.middle]
        self.count, self.height, self.width = self._sizes(node.shape)
        _, self.image_height, self.image_width = self._sizes(self.image.shape)
        self.batch, self.left, self.right = (k.symbol() for _ in range(3))  # of a strip
        self.origin = self.left.dim * self.window.columns.step - self.window.columns.low
        self.lines = [
            _Lines(
                k.scratch(F32, ring * pixels * pitch + k.lanes),
                ring,
                pixels,
                pitch,
                self.origin if at <= self.middle else self.left.dim,
                at == 0 and self._reads_planes(),
            )
            for at, (ring, pixels, pitch) in enumerate(line_sizes(self.layers, self.strip, k.lanes))
        ]

    def _sizes(self, shape: Shape) -> Shape:
        """Without a window, an image is one long line."""
        return image_sizes(shape) if self.window.has_window else (shape[0], 1, dims.product(shape[1:-1]))

    def _index(self, row: Dim, column: Dim, channel: Dim) -> Shape:
        if self.window.has_window:
            return image_index(self.node.rank, self.batch.dim, row, column, channel)
        return (self.batch.dim, *unravel(column, self.node.shape[1:-1]), channel)

    def _source(self, row: Dim, column: Dim, channel: Dim) -> Expression:
        return self.k.expressions.element(self.image, self._index(row, column, channel))

    def _reads_planes(self) -> bool:
        """Whether the image is better read along its lines, as one with its channels first is."""
        k, first = self.k, self.layers[0]
        if first.is_depthwise or first.tile.depth > 1:
            return False
        row, column, channel = (k.symbol().dim for _ in range(3))
        along = k.irregularity([self._source(row, column + k.lane.dim, channel)])
        across = k.irregularity([self._source(row, column, channel + k.lane.dim)])
        return first.channels == 1 or (across > 0 and along == 0)

    def emit(self) -> None:
        k, code, number, row = self.k, self.k.code, self.k.symbol(), self.k.symbol()
        granules = dims.ceil_div(self.width, self.granule)
        strips = dims.ceil_div(granules, -(-self.strip // self.granule))
        # A few lines cannot occupy all workers, or not evenly.
        shared = dims.minimum(dims.ceil_div(strips, THREADS.dim) * THREADS.dim, granules)
        strips = dims.select(dims.less(self.count * self.height, 4 * THREADS.dim), shared, strips)
        width = self.width // dims.maximum(strips, 1)
        per_pixel = sum((layer.depth // 2 + 8) * -(-dims.static(layer.shape[-1]) // k.lanes) for layer in self.layers)
        # Each workgroup fills the ring anew.
        overlap = self.window.rows.reach(1) - self.window.rows.step
        per_worker = dims.clamp(self.height * strips // (THREADS.dim * 8 * overlap), 1, 4) if overlap > 0 else 4
        first, last = k.share(self.count * strips * self.height, width * per_pixel // 2, per_worker)
        height = k.size(self.height)
        batch, strip = unravel(number.dim, (self.count, strips))

        def one_strip() -> None:
            before = k.size(number.dim) * height
            top, bottom = code.apply(ops.MAX, first - before, 0), code.apply(ops.MIN, last - before, height)
            left, right = (
                k.size(dims.minimum(granules * at // strips * self.granule, self.width)) for at in (strip, strip + 1)
            )
            with k.bound({self.batch: k.size(batch), self.left: left, self.right: right}):
                self._clear_margins()
                k.loop(row, top, bottom, lambda: self._one_line(row.dim, top))

        k.loop(number, k.quotient(first, height), k.quotient(last + height - 1, height), one_strip)

    def _columns(self, position: int) -> tuple[Dim, Dim]:
        """Those that are written of the lines that a layer reads."""
        if position > self.middle:
            return self.left.dim, self.right.dim
        end = self.origin + self.window.columns.reach(self.right.dim - self.left.dim)
        start = dims.maximum(self.origin, 0)
        return start, dims.maximum(dims.minimum(end, self.image_width), start)

    def _clear_margins(self) -> None:
        """The padding, and what a last tile reads. Stale numbers might be subnormal, and so slow."""
        k, code = self.k, self.k.code
        zero = code.constant(0, F32, k.lanes)
        for position, lines in enumerate(self.lines):
            start, stop = (dims.minimum(edge - lines.origin, lines.pixels) for edge in self._columns(position))
            layer, length = self.layers[position], lines.pixels * lines.distance
            low, high = self._columns(position + 1)
            read = layer.columns.reach(dims.ceil_div(high - low, layer.tile.pixels) * layer.tile.pixels)
            read += start if position < self.middle else 0
            margins = [(0, start)] * (position == self.middle) + [(stop, dims.minimum(read, lines.pixels))]

            def one_plane(plane: Value, lines: _Lines = lines, margins: list[tuple[Dim, Dim]] = margins) -> None:
                for margin in margins:
                    first, end = (plane + k.size(edge * lines.distance) for edge in margin)
                    code.loop(first, end, k.lanes, lambda at: lines.memory.store(zero, at))

            code.loop(0, lines.ring * lines.pixels * lines.pitch, length, one_plane)

    def _one_line(self, row: Dim, top: Value) -> None:
        """The lines of the ring that the line before has not needed, and then one of the result."""
        k, code, slide, new = self.k, self.k.code, self.window.rows, self.k.symbol()
        start = k.size(row * slide.step - slide.low)
        kept = code.where(k.size(row) > top, max(slide.reach(1) - slide.step, 0), 0)
        stop = code.apply(ops.MIN, start + slide.reach(1), k.size(self.image_height))

        def fill_ring() -> None:
            self._fetch(new.dim)
            for position in range(self.middle):
                self._run(position, new.dim)

        k.loop(new, code.apply(ops.MAX, start + kept, 0), stop, fill_ring)
        for position in range(self.middle, len(self.layers)):
            self._run(position, row)

    def _fetch(self, row: Dim) -> None:
        k, lines, channels, column = self.k, self.lines[0], self.layers[0].channels, self.k.symbol()
        start, stop = self._columns(0)

        def one_pixel() -> None:
            def write(channel: Dim, element: Expression) -> None:
                k.store(lines.memory, lines.offset(row, column.dim, channel), k.vector(element))

            k.hoist(self._source(row, column.dim, (probe := k.symbol()).dim), probe)
            each_piece(k, channels, partial(self._source, row, column.dim), write)

        def one_plane() -> None:
            x = start + column.dim + k.lane.dim
            element, offset = self._source(row, x, channel.dim), lines.offset(row, x, channel.dim)
            k.vector_loop(column, stop - start, lambda: k.store(lines.memory, offset, k.vector(element)))

        k.size(lines.offset(row, lines.origin, 0))
        if lines.is_planar:
            k.loop(channel := k.symbol(), 0, channels, one_plane)
        else:
            k.loop(column, k.size(start), k.size(stop), one_pixel)

    def _run(self, position: int, row: Dim) -> None:
        """One line of a layer."""
        k, layer, column = self.k, self.layers[position], self.k.symbol()
        start, stop = self._columns(position + 1)
        rows = tap_rows(k, layer.rows, row, self.image_height) if layer.has_window else (k.size(0), k.size(1))
        filters = dims.static(layer.shape[-1])

        def each_tile(panel: Dim, body: Callable[[], object]) -> None:
            def one_tile() -> None:
                if position + 1 == len(self.layers) and not layer.is_depthwise:
                    self._prefetch(row, column.dim, panel)
                body()

            k.loop(column, k.size(start), k.size(stop), one_tile, step=layer.tile.pixels)

        if layer.is_depthwise:
            each_tile(0, lambda: each_vector(k, filters, partial(self._sum_taps, position, row, column.dim, rows)))
        else:
            multiply = partial(self._multiply, position, row, column.dim, rows, (panel := k.symbol()).dim)
            k.loop(panel, 0, -(-filters // layer.tile.width(k.lanes)), lambda: each_tile(panel.dim, multiply))

    def _prefetch(self, row: Dim, column: Dim, panel: Dim) -> None:
        """A tile's results and residuals, which arrive while it sums."""
        k, node, layer, pixel = self.k, self.node, self.layers[-1], self.k.symbol()
        width = min(layer.tile.width(k.lanes), dims.static(layer.shape[-1]))

        def one_pixel() -> None:
            for channel in range(0, width, LINE):
                index = self._index(row, column + pixel.dim, panel * width + channel)
                offset = ravel(index, node.shape)
                k.buffer(RESULT, node.dtype).prefetch(k.size(offset), locality=2)
                for extra in (k.expressions.operand(extra, index) for extra in self.operands[-1][1:]):
                    if extra.kind is LOAD and extra.dim == offset:
                        k.buffer(extra.payload, extra.dtype).prefetch(k.size(offset), locality=2)

        k.loop(pixel, 0, layer.tile.pixels, one_pixel, step=max(LINE // width, 1))

    def _corner(self, position: int, row: Dim, column: Dim, tap_row: Dim, channel: Dim) -> Dim:
        """Where a row of a pixel's window starts in the layer's lines."""
        rows, columns = self.layers[position].rows, self.layers[position].columns
        line = dims.maximum(row * rows.step + tap_row * rows.dilation - rows.low, 0)
        return self.lines[position].offset(line, column * columns.step - columns.low, channel)

    def _sum_taps(self, position: int, row: Dim, column: Dim, rows: tuple[Value, Value], channel: Dim) -> None:
        k, layer, lines, tap_row = self.k, self.layers[position], self.lines[position], self.k.symbol()

        def read(offset: int) -> Value:
            corner = k.size(self._corner(position, row, column, tap_row.dim, channel - k.lane.dim))
            return lines.memory.load(corner + offset * lines.pitch, k.lanes)

        def weight(tap: int) -> Value:
            return k.vector(k.expressions.element(self.operands[position][0], (tap_row.dim, tap, channel)))

        zeros = [k.code.constant(0, F32, k.lanes)] * layer.tile.pixels
        sums = k.loop(tap_row, *rows, lambda *totals: add_taps(k, layer.columns, totals, read, weight), zeros)
        self._finish(position, row, column, channel, sums)

    def _multiply(self, position: int, row: Dim, column: Dim, rows: tuple[Value, Value], panel: Dim) -> None:
        k, layer, lines, tap_row = self.k, self.layers[position], self.lines[position], self.k.symbol()
        tile, slide, packed = layer.tile, layer.columns, self.operands[position][0]
        weights = k.buffer(k.expressions.element(packed, (0,) * packed.rank).payload, F32)
        channels = SummedAxis(layer.channels // tile.depth, lines.pixels if lines.is_planar else tile.depth)
        axes = [SummedAxis(slide.taps, slide.dilation * lines.distance), channels]
        if slide.taps == 1 or axes[0].stride == channels.length * channels.stride:
            axes = [SummedAxis(slide.taps * channels.length, channels.stride)]
        per_row = slide.taps * layer.channels * tile.width(k.lanes)

        def one_row(*totals: Value) -> list[Value]:
            pixels = (
                lines.memory,
                k.size(self._corner(position, row, column, tap_row.dim, 0)),
                slide.step * lines.distance,
            )
            start = k.size((panel * layer.rows.taps + tap_row.dim) * per_row)
            return add_products(k, tile, axes, pixels, (weights, start), totals)

        free_registers(k)
        zeros = [k.code.constant(0, F32, k.lanes)] * (tile.pixels * tile.vectors)
        take = sums_by_filter(k.code, tile, k.loop(tap_row, *rows, one_row, zeros))
        width = min(tile.width(k.lanes), dims.static(layer.shape[-1]))
        first = dims.minimum(panel * width, layer.shape[-1] - width)
        with narrowed(k, width):
            for start in overlapping_starts(width, k.lanes):
                sums = [take(pixel, start, k.lanes) for pixel in range(tile.pixels)]
                self._finish(position, row, column, first + start + k.lane.dim, sums)

    def _finish(self, position: int, row: Dim, column: Dim, channel: Dim, sums: Sequence[Value]) -> None:
        """Pixels past the line's end go to its last, which is written after them."""
        k, node, last = self.k, self.node, self._columns(position + 1)[1] - 1
        places = [column, *(dims.minimum(column + pixel, last) for pixel in range(1, len(sums)))][::-1]
        indices = [self._index(row, x, channel) for x in places]
        extras = [[k.expressions.operand(extra, index) for extra in self.operands[position][1:]] for index in indices]
        values = finish_all(k, self.layers[position].epilogue, sums[::-1], extras)
        for x, index, value in zip(places, indices, values, strict=True):
            if position + 1 == len(self.layers):
                k.store(k.buffer(RESULT, node.dtype), ravel(index, node.shape), value)
            else:
                k.store(self.lines[position + 1].memory, self.lines[position + 1].offset(row, x, channel), value)


def chain(k: CpuKernel, node: Tensor) -> None:
    _Chain(k, node).emit()
