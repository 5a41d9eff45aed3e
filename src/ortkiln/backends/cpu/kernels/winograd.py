"""3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

One kernel transforms 6x6 patches of the image, `dense` multiplies each of the 36 components by its transformed
filters, and a last kernel turns the products into 4x4 results. The interpolation points 0, 1, -1, 1/2, -2 and infinity
give about half the rounding error of the usual 0, 1, -1, 2, -2.

A result's error follows all of its patch, where a direct sum's follows only its own window. So a 37th component goes
through the same product: the patch's energy in each channel, times each filter's share of weight in that channel. Its
root is the scale of that filter's error. The last kernel computes a tile again, directly, unless its results stand
well above that scale. This catches outliers, empty windows, offsets that cancel, infinities and NaN alike.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import product

import numpy as np

from ortkiln.backends.codegen.expressions import CHOICE, LITERAL
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.cpu.kernels.exactness import needs_direct_sums
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.convolution import as_convolution
from ortkiln.graph.core import BOOL, F32, F64, I32, Tensor
from ortkiln.graph.dims import Shape
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT

_TILE, _PATCH = 4, 6
_ENERGY = _PATCH**2  # the component after the transform's own
_INPUT = (
    (1, -1.5, -2, 1.5, 1, 0),
    (0, -1, 0.5, 2.5, 1, 0),
    (0, 1, -2.5, 0.5, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 0.5, -1, -0.5, 1, 0),
    (0, 1, -1.5, -2, 1.5, 1),
)
_FILTER = (
    (1, 0, 0),
    (1 / 3, 1 / 3, 1 / 3),
    (-1 / 3, 1 / 3, -1 / 3),
    (-16 / 15, -8 / 15, -4 / 15),
    (1 / 15, -2 / 15, 4 / 15),
    (0, 0, 1),
)
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 0.5, -2, 0), (0, 1, 1, 0.25, 4, 0), (0, 1, -1, 0.125, -8, 1))

# With fewer channels the transforms cost more than they save. With fewer tiles, reading 4 times the weights does.
_LEAST_CHANNELS, _LEAST_TILES = 32, 16

# As fractions of the error's scale, which is six times a typical result. Nearly all errors are under _NOISE. Zero
# weights make true zeros among other results, so their filters get three times the largest error seen at one.
_NOISE, _NOISE_AT_ZEROS = 2.0**-20, 2.0**-18
# Some filter of a vector must pass this at each pixel. Among fewer lanes, all are more often small by chance.
_SIGNAL = {4: 1 / 64, 8: 1 / 32, 16: 1 / 20}
# What is not zero counts as at least this much, so that nothing underflows and tiny values are summed directly.
_LEAST_ENERGY, _LEAST_SHARE, _LEAST_SIGNAL = 2.0**-80, 2.0**-40, 2.0**-110
_DIRECT_ROWS = 2  # of a tile, whose sums fit any processor's registers

TO_WINOGRAD = Op("to_winograd", OpKind.KERNEL)
# Of the products, the image, and the filters' panels and levels.
FROM_WINOGRAD = Op("from_winograd", OpKind.KERNEL, main_operands=4)


def suits(node: Tensor) -> bool:
    """Whether a `dense` node is such a convolution, and suits the method."""
    taps, filters = node.args[:2]
    if not filters.is_constant or taps.dtype != F32 or filters.shape[:-2] != (3, 3):
        return False
    convolution = as_convolution(taps)
    if not convolution or not convolution.is_standard(grouped=False) or node.get(ops.ContractAttrs).batch:
        return False
    if convolution.attrs != ops.WindowAttrs((1, 2), steps=(1, 1), dilations=(1, 1)):
        return False
    if (
        convolution.windows.shape != convolution.used.shape
        or min(map(dims.estimate, filters.shape[2:])) < _LEAST_CHANNELS
    ):
        return False
    return dims.estimate(dims.product(_grid(node))) >= _LEAST_TILES and not needs_direct_sums(constant_value(filters))


def _grid(node: Tensor) -> Shape:
    return tuple(dims.ceil_div(size, _TILE) for size in node.shape[1:3])


def rewrite_convolution(g: Graph, node: Tensor, lanes: int, pack: Callable[[Tensor], Tensor]) -> Tensor:
    """Replaces a `dense` node that suits the method. `pack` prepares the new products."""
    taps, filters, *extras = node.args
    batch, grid, channels, convolution = node.shape[0], _grid(node), filters.shape[2:], as_convolution(taps)
    assert convolution
    image = convolution.image
    patches = g.node(TO_WINOGRAD, [image], (batch, *grid, _ENERGY + 1, channels[0]), F32)
    transform = np.zeros((_ENERGY + 1, 10))
    transform[:-1, :-1], transform[-1, -1] = np.kron(_FILTER, _FILTER), 1
    rows = g.concat([g.reshape(filters, (9, dims.product(channels))), _shares(g, filters)], 0)
    weights = g.reshape(g.contract(g.constant(transform, F32), rows), (_ENERGY + 1, *channels))
    products = g.leaf(fused.DENSE, (_ENERGY + 1, batch, *grid, channels[1]), F32)
    products.args = g.transpose(patches, (3, 0, 1, 2, 4)), weights
    products.attrs = ops.ContractAttrs(batch=1, depth=1)
    operands = [pack(products), image, _in_panels(g, filters, lanes), _levels(g, filters), *extras]
    return g.node(FROM_WINOGRAD, operands, node.shape, node.dtype, epilogue=node.epilogue)


def _shares(g: Graph, filters: Tensor) -> Tensor:
    """Each channel's share of each filter's sum of squares, in one row."""
    wide = g.cast(g.reshape(filters, (9, dims.product(filters.shape[2:]))), F64)
    squares = g.reshape(g.reduce(ops.ADD, wide * wide, [0]), filters.shape[2:])
    shares = g.where(squares > 0, g.maximum(squares / g.reduce(ops.ADD, squares, [0]), _LEAST_SHARE), 0)
    return g.reshape(g.cast(shares, F32), (1, shares.size))


def _levels(g: Graph, filters: Tensor) -> Tensor:
    """A row of the filters' norms, and one of their noise where the error's scale is 1."""
    wide, row = g.cast(filters, F64), (1, filters.shape[-1])
    norms = g.reshape(g.cast(g.apply(ops.SQRT, g.reduce(ops.ADD, wide * wide, range(3))), F32), row)
    has_zeros = g.reshape(g.reduce(ops.MAX, g.equal(filters, 0), range(3)), row)
    return g.concat([norms, g.where(has_zeros, norms * _NOISE_AT_ZEROS, norms * _NOISE)], 0)


def _in_panels(g: Graph, filters: Tensor, lanes: int) -> Tensor:
    """`[panel, channel, row, column, lane]`. The last panel overlaps the one before, so that it is full."""
    count = filters.shape[-1]
    if count % lanes != 0:
        parts = [g.slice(filters, 3, 0, count // lanes * lanes), g.slice(filters, 3, count - lanes, lanes)]
        filters = g.concat(parts, 3)
    return g.transpose(g.reshape(filters, (*filters.shape[:3], filters.shape[3] // lanes, lanes)), (3, 2, 0, 1, 4))


def _transform(
    code: Code, matrix: Sequence[Sequence[float]], rows: Iterable[Sequence[Value]]
) -> Iterator[tuple[int, Value]]:
    """The elements of `matrix @ rows @ matrix^T` with their positions, made one by one to spare registers."""

    def combine(weights: Sequence[float], values: Sequence[Value]) -> Value:
        terms = [(weight, value) for weight, value in zip(weights, values, strict=True) if weight]
        (_, total), *rest = sorted(terms, key=lambda term: term[0] != 1)  # every row has a 1
        for weight, value in rest:
            total = code.multiply_add(value, weight, total)
        return total

    halfway = [[combine(weights, row) for weights in matrix] for row in rows]
    for column, values in enumerate(zip(*halfway, strict=True)):
        for row, weights in enumerate(matrix):
            yield row * len(matrix) + column, combine(weights, values)


def _for_each_tile(k: CpuKernel, tiles: Shape, channels: dims.Dim, body: Callable[[Shape], object]) -> None:
    tile = k.symbol()

    def one_tile() -> None:
        for coordinate in (place := unravel(tile.dim, tiles)):
            k.size(coordinate)  # once, outside the loop over channels
        body(place)

    k.loop(tile, *k.share(dims.product(tiles), dims.ceil_div(channels, k.lanes) * 300), one_tile)


def _read_patch(k: CpuKernel, image: Tensor, tile: Shape, row: dims.Dim, column: dims.Dim, channel: dims.Dim) -> Value:
    """A vector of channels from `channel` on. A patch has zeros where it juts out of the image."""
    place = tile[1] * _TILE + row, tile[2] * _TILE + column
    inside = dims.all_of(*map(dims.less, place, image.shape[1:3]))
    element = k.expressions.element(image, (tile[0], *place, channel + k.lane.dim))
    zero = k.expressions.make(LITERAL, F32, payload=0)
    return k.vector(k.expressions.make(CHOICE, F32, [element, zero], inside))


def to_winograd(k: CpuKernel, node: Tensor) -> None:
    [image], code, channel = node.args, k.code, k.symbol()
    channels = node.shape[-1]

    def one_vector(tile: Shape) -> None:
        def write(component: int, value: Value) -> None:
            k.store(k.buffer(RESULT, F32), ravel((*tile, component, channel.dim + k.lane.dim), node.shape), value)

        def read_rows() -> Iterator[list[Value]]:
            """Also writes their energy, which is 0 only for zeros, and overflows long before a transform could."""
            squares, bits = code.constant(_LEAST_ENERGY, F32, k.lanes), code.constant(0, I32, k.lanes)
            for row in range(_PATCH):
                values = [_read_patch(k, image, tile, row, column, channel.dim) for column in range(_PATCH)]
                squares += reduce(lambda total, x: code.multiply_add(x, x, total), values[1:], values[0] * values[0])
                bits = reduce(operator.or_, (code.bitcast(x, I32) for x in values), bits)
                yield values
            write(_ENERGY, code.where(code.equal(bits << 1, 0), 0.0, squares))

        for component, value in _transform(code, _INPUT, read_rows()):
            write(component, value)

    _for_each_tile(k, node.shape[:3], channels, lambda tile: k.vector_loop(channel, channels, lambda: one_vector(tile)))


class _FromWinograd:
    """Works on one tile and one panel of filters at a time, whose 16 vectors of sums wait in scratch memory."""

    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        self.k, self.node = k, node
        self.products, self.image, self.filters, self.levels, *self.extras = node.args
        self.sums = k.scratch(F32, _TILE**2 * k.lanes)
        self.patch = k.scratch(F32, _PATCH**2 * k.lanes)
        self.panel, self.first_filter, self.row, self.column = (k.symbol() for _ in range(4))
        self.filter = self.first_filter.dim + k.lane.dim

    def emit(self) -> None:
        k, count = self.k, self.node.shape[-1]

        def one_panel(tile: Shape) -> None:
            first = k.code.apply(ops.MIN, k.size(self.panel.dim * k.lanes), k.size(count - k.lanes))
            with k.bound({self.first_filter: first}):
                self._one_vector(tile)

        def one_tile(tile: Shape) -> None:
            k.loop(self.panel, 0, k.size(self.filters.shape[0]), lambda: one_panel(tile))

        _for_each_tile(k, self.products.shape[1:4], count, one_tile)

    def _one_vector(self, tile: Shape) -> None:
        k, code, node = self.k, self.k.code, self.node

        def read(component: int) -> Value:
            return k.vector(k.expressions.element(self.products, (component, *tile, self.filter)))

        scale = code.apply(ops.SQRT, read(_ENERGY))
        rows = ([read(row * _PATCH + column) for column in range(_PATCH)] for row in range(_PATCH))
        for position, value in _transform(code, _OUTPUT, rows):
            self.sums.store(value, position * k.lanes)
        code.branch(self._is_doubtful(tile, scale), lambda: self._sum_directly(tile))

        index = (tile[0], tile[1] * _TILE + self.row.dim, tile[2] * _TILE + self.column.dim, self.filter)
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
        height, width = (k.size(dims.minimum(self.node.shape[axis] - tile[axis] * _TILE, _TILE)) for axis in (1, 2))

        def one_pixel(*values: Value) -> Sequence[Value] | None:
            return body(self.sums.load(k.size((self.row.dim * _TILE + self.column.dim) * k.lanes), k.lanes), *values)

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
        channels, pixels = self.image.shape[-1], list(product(range(_DIRECT_ROWS), range(_TILE)))

        def copy() -> None:
            value = _read_patch(k, self.image, tile, self.row.dim, self.column.dim, first_channel.dim)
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
            places = [k.size(((top.dim + row) * _TILE + column) * lanes) for row, column in pixels]
            count = k.size(dims.minimum(channels - first_channel.dim, lanes))
            totals = [self.sums.load(at, lanes) for at in places]
            totals = k.loop(channel, 0, count, lambda *inner: k.loop(tap_row, 0, 3, add_taps, inner), totals)
            for at, total in zip(places, totals, strict=True):
                self.sums.store(total, at)

        def add_channels() -> None:
            k.loop(self.row, 0, _PATCH, lambda: k.loop(self.column, 0, _PATCH, copy))
            k.loop(top, 0, _TILE, add_to_rows, step=_DIRECT_ROWS)

        for position in range(_TILE**2):
            self.sums.store(code.constant(0, F32, lanes), position * lanes)
        k.vector_loop(first_channel, channels, add_channels)


def from_winograd(k: CpuKernel, node: Tensor) -> None:
    _FromWinograd(k, node).emit()
