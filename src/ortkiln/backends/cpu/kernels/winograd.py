"""3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

One kernel transforms 6x6 patches of the image, `dense` multiplies each of the 36 components by its transformed
filters, and a last kernel turns the products into 4x4 results. The interpolation points 0, 1, -1, 1/2, -2 and infinity
give about half the rounding error of the usual 0, 1, -1, 2, -2. The components are over twice the size of the image,
so for a large one a single kernel takes a few tiles at a time through all three stages, in scratch memory.

A result's error follows all of its patch, where a direct sum's follows only its own window. So a 37th component goes
through the same product: the patch's energy in each channel, times each filter's share of weight in that channel. Its
root is the scale of that filter's error. The last kernel computes a tile again, directly, unless its results stand
well above that scale. This catches outliers, empty windows, offsets that cancel, infinities and NaN alike.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from ortkiln.backends.codegen.expressions import CHOICE, LITERAL, LOAD, Expression
from ortkiln.backends.codegen.memory import Memref
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.cpu.kernels.filters import SummedAxis, Tile, add_products
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.microkernel import free_registers
from ortkiln.backends.cpu.kernels.pieces import each_piece
from ortkiln.backends.cpu.kernels.tiles import LINE
from ortkiln.graph import dims, ops
from ortkiln.graph.convolution import Slide
from ortkiln.graph.core import BOOL, F32, I32, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.indexing import beneath_views, ravel, unravel
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT

TILE, _PATCH = 4, 6
ENERGY = _PATCH**2  # the component after the transform's own
_INPUT = (
    (1, -1.5, -2, 1.5, 1, 0),
    (0, -1, 0.5, 2.5, 1, 0),
    (0, 1, -2.5, 0.5, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 0.5, -1, -0.5, 1, 0),
    (0, 1, -1.5, -2, 1.5, 1),
)
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 0.5, -2, 0), (0, 1, 1, 0.25, 4, 0), (0, 1, -1, 0.125, -8, 1))

# Some filter of a vector must pass this at each pixel. Among fewer lanes, all are more often small by chance.
_SIGNAL = {4: 1 / 64, 8: 1 / 32, 16: 1 / 20}
# What is not zero counts as at least this much, so that nothing underflows and tiny values are summed directly.
_LEAST_ENERGY, _LEAST_SIGNAL = 2.0**-80, 2.0**-110
_BLOCK = 12  # tiles that one kernel takes through all stages
_DIRECT_ROWS = 2  # of a tile, whose sums fit any processor's registers


class WinogradAttrs(NamedTuple):
    rows: Slide
    columns: Slide
    tile: Tile | None = None  # of the products, whose pixels are tiles of the image


def _products(node: Tensor) -> tuple[Dim, Dim]:
    channels, tiles = node.args[1].shape[-1], dims.product(tile_grid(node.shape, node.get(WinogradAttrs)))
    return channels, 2 * (ENERGY + 1) * tiles * channels * node.shape[-1]


TO_WINOGRAD = Op("to_winograd", OpKind.KERNEL, WinogradAttrs)
# Of the products, the image, and the filters' panels and levels.
FROM_WINOGRAD = Op("from_winograd", OpKind.KERNEL, WinogradAttrs, main_operands=4)
# The same, with the transformed filters in place of the products.
WINOGRAD = Op("winograd", OpKind.KERNEL, WinogradAttrs, main_operands=4, products=_products)


def tile_grid(shape: Shape, attrs: WinogradAttrs) -> Shape:
    """The tiles of a result. A dilated convolution's interleave, as their pixels are as far apart as its taps."""
    sides = zip(shape[1:3], (attrs.rows.dilation, attrs.columns.dilation), strict=True)
    return (shape[0], *(dims.ceil_div(size, TILE * dilation) * dilation for size, dilation in sides))


def _pixel(node: Tensor, tile: Shape, row: Dim, column: Dim) -> Shape:
    """Where a tile's pixel lies in the result."""
    sides = zip(tile[1:], (row, column), node.get(WinogradAttrs)[:2], strict=True)
    return (tile[0], *(at + (at // s.dilation * (TILE - 1) + within) * s.dilation for at, within, s in sides))


def _patch_pixel(node: Tensor, tile: Shape, row: Dim, column: Dim) -> Shape:
    """Where a patch's pixel lies in the image, or outside it."""
    (batch, y, x), attrs = _pixel(node, tile, row, column), node.get(WinogradAttrs)
    return batch, y - attrs.rows.low, x - attrs.columns.low


def rereads(node: Tensor, position: int) -> bool:
    """Patches overlap, but the stored parts of a concatenation of channels are as quick to read as a copy."""
    operand = node.args[position]
    if position != 1 or operand.op is not ops.CONCAT or operand.get(ops.ConcatAttrs).axis != 3:
        return True
    return any(beneath_views(part).op.is_fusible for part in operand.args)


def _times(code: Code, matrix: Sequence[Sequence[float]], values: Sequence[Value]) -> list[Value]:
    def combine(weights: Sequence[float]) -> Value:
        terms = [(weight, value) for weight, value in zip(weights, values, strict=True) if weight]
        (_, total), *rest = sorted(terms, key=lambda term: term[0] != 1)  # every row has a 1
        for weight, value in rest:
            total = total + value if weight == 1 else code.multiply_add(value, weight, total)
        return total

    return [combine(weights) for weights in matrix]


def _transform(
    k: CpuKernel,
    matrix: Sequence[Sequence[float]],
    halfway: Memref,
    read: Callable[[Dim], Sequence[Value]],
    write: Callable[[Dim, Value], None],
    observe: Callable[..., Sequence[Value]] = lambda values: (),
    carried: Sequence[Value] = (),
) -> list[Value]:
    """Writes `matrix @ patch @ matrix^T` by position. For each row that is read, `carried = observe(row, *carried)`.

    The patch would not fit the registers, so loops cost nothing, and they keep the code short.
    """
    row, column, size = k.symbol(_PATCH - 1), k.symbol(), len(matrix)

    def one_row(*earlier: Value) -> Sequence[Value]:
        values, start = read(row.dim), k.size(row.dim * size * k.lanes)
        for at, value in enumerate(_times(k.code, matrix, values)):
            halfway.store(value, start + at * k.lanes)
        return observe(values, *earlier)

    def one_column() -> None:
        values = [halfway.load(k.size(column.dim * k.lanes) + at * size * k.lanes, k.lanes) for at in range(_PATCH)]
        for at, value in enumerate(_times(k.code, matrix, values)):
            write(at * size + column.dim, value)

    results = k.loop(row, 0, _PATCH, one_row, carried)
    k.loop(column, 0, size, one_column)
    return results


def _at_tile(k: CpuKernel, number: Dim, tiles: Shape, body: Callable[[Shape], object]) -> None:
    place = [k.symbol() for _ in tiles]
    with k.bound(dict(zip(place, map(k.size, unravel(number, tiles)), strict=True))):
        body(tuple(0 if size == 1 else at.dim for at, size in zip(place, tiles, strict=True)))


def _for_each_tile(k: CpuKernel, tiles: Shape, channels: Dim, body: Callable[[Shape], object]) -> None:
    tile, cost = k.symbol(), dims.ceil_div(channels, k.lanes) * 300
    k.loop(tile, *k.share(dims.product(tiles), cost), lambda: _at_tile(k, tile.dim, tiles, body))


def _or_zero(k: CpuKernel, element: Expression, *places: tuple[Dim, Dim]) -> Value:
    """The element if each place lies within its size. A patch has zeros where it juts out of the image."""
    zero = k.expressions.make(LITERAL, F32, payload=0)
    inside = dims.all_of(*(_is_within(*place) for place in places))
    return k.vector(k.expressions.make(CHOICE, F32, [element, zero], inside))


def _is_within(at: Dim, size: Dim) -> Dim:
    return dims.all_of(dims.at_most(0, at), dims.less(at, size))


def _transform_patch(
    k: CpuKernel,
    image: Tensor,
    place: Callable[[Dim, Dim], Shape],
    halfway: Memref,
    write: Callable[[Dim, Dim, Value], None],
) -> None:
    """Writes by component and channels. The energy is 0 only for zeros, and overflows long before a transform could."""
    code, (_, height, width, channels) = k.code, image.shape

    def observe(values: Sequence[Value], squares: Value, bits: Value) -> list[Value]:
        squares += reduce(lambda total, x: code.multiply_add(x, x, total), values[1:], values[0] * values[0])
        return [squares, reduce(operator.or_, (code.bitcast(x, I32) for x in values), bits)]

    def one_vector(channel: Dim, _: Expression) -> None:
        def read(row: Dim) -> list[Value]:
            def pixel(index: Shape) -> Value:
                return _or_zero(k, k.expressions.element(image, (*index, channel)), (index[2], width))

            return code.branch(
                k.size.holds(_is_within(place(row, 0)[1], height)),
                lambda: [pixel(place(row, column)) for column in range(_PATCH)],
                lambda: [code.constant(0, F32, k.lanes)] * _PATCH,
            )

        start = [code.constant(_LEAST_ENERGY, F32, k.lanes), code.constant(0, I32, k.lanes)]
        squares, bits = _transform(k, _INPUT, halfway, read, lambda at, x: write(at, channel, x), observe, start)
        write(ENERGY, channel, code.where(code.equal(bits << 1, 0), 0.0, squares))

    anywhere = k.symbol().dim
    each_piece(k, dims.static(channels), lambda at: k.expressions.element(image, (*[anywhere] * 3, at)), one_vector)


def to_winograd(k: CpuKernel, node: Tensor) -> None:
    halfway = k.scratch(F32, _PATCH**2 * k.lanes)

    def one_tile(tile: Shape) -> None:
        def write(component: Dim, channel: Dim, value: Value) -> None:
            k.store(k.buffer(RESULT, F32), ravel((*tile, component, channel), node.shape), value)

        _transform_patch(k, node.args[0], partial(_patch_pixel, node, tile), halfway, write)

    _for_each_tile(k, node.shape[:3], node.shape[-1], one_tile)


class _FromWinograd:
    """Works on one tile and one panel of filters at a time, whose 16 vectors of sums wait in scratch memory."""

    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        self.k, self.node = k, node
        _, self.image, self.filters, self.levels, *self.extras = node.args
        self.sums = k.scratch(F32, TILE**2 * k.lanes)
        self.patch = k.scratch(F32, _PATCH**2 * k.lanes)
        self.panel, self.first_filter, self.row, self.column = (k.symbol() for _ in range(4))
        self.filter = self.first_filter.dim + k.lane.dim

    def emit(self, tile: Shape, panel: Value, read: Callable[[Dim], Value]) -> None:
        """`read` gives a component of the products."""
        k = self.k
        first = k.code.apply(ops.MIN, panel * k.lanes, k.size(self.node.shape[-1] - k.lanes))
        with k.bound({self.panel: panel, self.first_filter: first}):
            self._one_vector(tile, read)

    def _one_vector(self, tile: Shape, read: Callable[[Dim], Value]) -> None:
        k, code, node = self.k, self.k.code, self.node
        scale = code.apply(ops.SQRT, read(ENERGY))
        _transform(
            k,
            _OUTPUT,
            self.patch,
            lambda row: [read(row * _PATCH + column) for column in range(_PATCH)],
            lambda position, value: self.sums.store(value, k.size(position * k.lanes)),
        )
        code.branch(self._is_doubtful(tile, scale), lambda: self._sum_directly(tile))

        index = (*_pixel(node, tile, self.row.dim, self.column.dim), self.filter)
        operands = [k.expressions.operand(extra, index) for extra in self.extras]

        def write(total: Value) -> None:
            value = k.finish(node.epilogue, total, operands)
            k.store(k.buffer(RESULT, node.dtype), ravel(index, node.shape), value)

        self._each_sum(tile, write)

    def _each_sum(
        self, tile: Shape, body: Callable[..., Sequence[Value] | None], carried: Sequence[Value] = ()
    ) -> list[Value]:
        """`carried = body(sums, *carried)` at each of the tile's pixels that the result has."""
        k = self.k
        sides = zip(
            self.node.shape[1:3], _pixel(self.node, tile, 0, 0)[1:], self.node.get(WinogradAttrs)[:2], strict=True
        )
        height, width = (k.size(dims.minimum(dims.ceil_div(size - at, s.dilation), TILE)) for size, at, s in sides)

        def one_pixel(*values: Value) -> Sequence[Value] | None:
            return body(self.sums.load(k.size((self.row.dim * TILE + self.column.dim) * k.lanes), k.lanes), *values)

        return k.loop(self.row, 0, height, lambda *values: k.loop(self.column, 0, width, one_pixel, values), carried)

    def _is_doubtful(self, tile: Shape, scale: Value) -> Value:
        """Whether any sum is lost in its own noise, or all of a pixel's are faint beside the noisiest filter's.

        A scale that is not finite fails these tests. Where it is 0, the sums are exact zeros.
        """
        k, code = self.k, self.k.code
        norm, noise = (k.vector(k.expressions.element(self.levels, (row, self.filter))) for row in range(2))
        largest = code.bitcast(k.fold_lanes(ops.MAX, code.bitcast(scale, I32)), F32)  # as integers, which is quicker
        signal = code.multiply_add(norm, largest * _SIGNAL[k.lanes], _LEAST_SIGNAL)

        def test(total: Value, least: Value, strong: Value) -> list[Value]:
            size = abs(total)
            return [code.where(least < size, least, size), strong & code.any(size > signal)]

        least, strong = self._each_sum(tile, test, [code.constant(np.inf, F32, k.lanes), code.constant(True, BOOL)])
        return code.any(~(least >= scale * noise)) | ~(strong | code.equal(largest, 0.0))

    def _sum_directly(self, tile: Shape) -> None:
        """The patch is copied a vector of channels at a time, so that the inner loops do not test for padding."""
        k, code, lanes = self.k, self.k.code, self.k.lanes
        first_channel, channel, top, tap_row = (k.symbol() for _ in range(4))
        channels, pixels = self.image.shape[-1], list(product(range(_DIRECT_ROWS), range(TILE)))

        def copy() -> None:
            batch, y, x = _patch_pixel(self.node, tile, self.row.dim, self.column.dim)
            element = k.expressions.element(self.image, (batch, y, x, first_channel.dim + k.lane.dim))
            value = _or_zero(k, element, (y, self.image.shape[1]), (x, self.image.shape[2]))
            self.patch.store(value, k.size((self.row.dim * _PATCH + self.column.dim) * lanes))

        def add_taps(*totals: Value) -> Sequence[Value]:
            corner = k.size((top.dim + tap_row.dim) * _PATCH * lanes + channel.dim)
            for tap in range(3):
                index = self.panel.dim, first_channel.dim + channel.dim, tap_row.dim, tap, k.lane.dim
                with k.bound({}, code.constant(True, BOOL, lanes)):  # the lanes hold filters here, not channels
                    weights = k.vector(k.expressions.element(self.filters, index))
                inputs = (self.patch.load(corner + (row * _PATCH + column + tap) * lanes) for row, column in pixels)
                totals = tuple(code.multiply_add(x, weights, total) for x, total in zip(inputs, totals, strict=True))
            return totals

        def add_to_rows() -> None:
            places = [k.size(((top.dim + row) * TILE + column) * lanes) for row, column in pixels]
            count = k.size(dims.minimum(channels - first_channel.dim, lanes))
            totals = [self.sums.load(at, lanes) for at in places]
            totals = k.loop(channel, 0, count, lambda *inner: k.loop(tap_row, 0, 3, add_taps, inner), totals)
            for at, total in zip(places, totals, strict=True):
                self.sums.store(total, at)

        def add_channels() -> None:
            k.loop(self.row, 0, _PATCH, lambda: k.loop(self.column, 0, _PATCH, copy))
            k.loop(top, 0, TILE, add_to_rows, step=_DIRECT_ROWS)

        with k.shareable():
            for position in range(TILE**2):
                self.sums.store(code.constant(0, F32, lanes), position * lanes)
            k.vector_loop(first_channel, channels, add_channels)


def from_winograd(k: CpuKernel, node: Tensor) -> None:
    results, products = _FromWinograd(k, node), node.args[0]

    def one_tile(tile: Shape) -> None:
        def read(component: Dim) -> Value:
            return k.vector(k.expressions.element(products, (component, *tile, results.filter)))

        k.code.loop(0, k.size(results.filters.shape[0]), 1, lambda panel: results.emit(tile, panel, read))

    _for_each_tile(k, products.shape[1:4], node.shape[-1], one_tile)


def _prefetch(k: CpuKernel, rows: int, channels: int, element: Callable[[Dim, Dim, Dim], Expression]) -> None:
    """Some rows as wide as a tile, where they lie in memory."""
    row, column = k.symbol(), k.symbol()

    def one_pixel() -> None:
        for load in (element(row.dim, column.dim, channel) for channel in range(0, channels, LINE)):
            if load.kind is LOAD and load.symbols.isdisjoint(k.expressions.indirect):
                k.buffer(load.payload, load.dtype).prefetch(k.size(load.dim), locality=2)

    k.loop(row, 0, rows, lambda: k.loop(column, 0, TILE, one_pixel))


def winograd(k: CpuKernel, node: Tensor) -> None:
    """All three stages. A block's components are `[component, tile, channel]`, and so are a panel's products."""
    code, results, (packed, image), tile = k.code, _FromWinograd(k, node), node.args[:2], node.get(WinogradAttrs).tile
    assert tile
    tiles, channels, width = (
        tile_grid(node.shape, node.get(WinogradAttrs)),
        dims.static(image.shape[-1]),
        tile.width(k.lanes),
    )
    count, vectors = dims.product(tiles), dims.static(results.filters.shape[0])
    # The extra line keeps the components out of each other's sets in the cache.
    strides = [_BLOCK * length + LINE for length in (channels, width)]
    components, products = (k.scratch(F32, (ENERGY + 1) * stride) for stride in strides)
    block, slot, panel, component, row = (k.symbol() for _ in range(5))
    number = block.dim * _BLOCK + slot.dim

    def write(at: Dim, channel: Dim, value: Value) -> None:
        k.store(components, at * strides[0] + slot.dim * channels + channel, value)

    def transform(place: Shape) -> None:
        _transform_patch(k, image, partial(_patch_pixel, node, place), results.patch, write)

    def multiply() -> None:
        pixels = components, k.size(component.dim * strides[0] + row.dim * channels), channels
        weights = k.buffer(packed, F32), k.size((panel.dim * (ENERGY + 1) + component.dim) * channels * width)
        free_registers(k)
        zeros = [code.constant(0, F32, k.lanes)] * (tile.pixels * tile.vectors)
        start = k.size(component.dim * strides[1] + row.dim * width)
        for at, total in enumerate(add_products(k, tile, [SummedAxis(channels, 1)], pixels, weights, zeros)):
            products.store(total, start + at * k.lanes)

    def finish(place: Shape) -> None:
        def one_vector(vector: Value) -> None:
            def read(at: Dim) -> Value:
                return products.load(k.size(at * strides[1] + slot.dim * width) + vector * k.lanes, k.lanes)

            results.emit(place, first + vector, read)

        first = k.size(dims.minimum(panel.dim * tile.vectors, max(vectors - tile.vectors, 0)))
        code.loop(0, min(tile.vectors, vectors), 1, one_vector)

    def one_component() -> None:
        """The products wait for no memory, so meanwhile their results' and the next block's patches are fetched."""
        own, third = block.dim * _BLOCK + component.dim // 3, component.dim % 3

        def patch(place: Shape, y: Dim, x: Dim, channel: Dim) -> Expression:
            return k.expressions.element(image, (*_patch_pixel(node, place, 2 * third + y, _PATCH - TILE + x), channel))

        def result(place: Shape, y: Dim, x: Dim, channel: Dim) -> Expression:
            offset = ravel((*_pixel(node, place, y, x), panel.dim * width + channel), node.shape)
            return k.expressions.make(LOAD, node.dtype, dim=offset, payload=RESULT)

        def fetch_patch() -> None:
            _at_tile(k, own + _BLOCK, tiles, lambda place: _prefetch(k, 2, channels, partial(patch, place)))

        def fetch_result() -> None:
            _at_tile(k, own, tiles, lambda place: _prefetch(k, TILE, width, partial(result, place)))

        code.branch(k.size(panel.dim) < 1, fetch_patch)
        code.branch(k.size(third) < 1, fetch_result)
        k.loop(row, 0, _BLOCK, multiply, step=tile.pixels)

    def one_panel() -> None:
        k.loop(component, 0, ENERGY + 1, one_component)
        present = k.size(dims.minimum(count - block.dim * _BLOCK, _BLOCK))
        k.loop(slot, 0, present, lambda: _at_tile(k, number, tiles, finish))

    def one_block() -> None:
        k.loop(slot, 0, _BLOCK, lambda: _at_tile(k, dims.minimum(number, count - 1), tiles, transform))
        k.loop(panel, 0, -(-vectors // tile.vectors), one_panel)

    k.loop(block, *k.share(dims.ceil_div(count, _BLOCK), _BLOCK * ENERGY * channels * vectors // 4), one_block)
