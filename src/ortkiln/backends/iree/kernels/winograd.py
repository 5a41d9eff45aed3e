"""3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

One kernel transforms 6x6 patches of the image, `dense` multiplies each of the 36 components by its transformed
filters, and a last kernel turns the products into 4x4 results. The interpolation points 0, 1, -1, 1/2, -2 and infinity
give about half the rounding error of the usual 0, 1, -1, 2, -2.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from ortkiln.backends.iree.kernels.kernel import RESULT, Kernel
from ortkiln.backends.iree.kernels.memory import Memory
from ortkiln.backends.iree.mlir import Code, Value
from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.dims import Shape
from ortkiln.graph.fused import Formula
from ortkiln.graph.indexing import ravel, underlying, unravel

_TILE, _PATCH = 4, 6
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


def rewrite_convolution(g: Graph, node: Tensor, pack: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Replaces a `dense` node if it is such a convolution, and large enough. `pack` prepares the new products."""
    taps, filters, *extras = node.args
    if not filters.is_constant or taps.dtype != F32 or filters.shape[:-2] != (3, 3) or node.attrs["batch"]:
        return None
    if taps.op != "transpose" or taps.attrs["perm"] != (0, 1, 2, 4, 5, 3):
        return None
    windows = underlying(taps.args[0])
    if windows.op != "window" or tuple(windows.attrs.values()) != ((1, 2), (1, 1), (1, 1)):
        return None
    batch, height, width, _ = node.shape
    grid = dims.ceil_div(height, _TILE), dims.ceil_div(width, _TILE)
    channels = filters.shape[2:]
    if windows.shape != taps.args[0].shape or min(map(dims.estimate, channels)) < _LEAST_CHANNELS:
        return None
    if dims.estimate(dims.product(grid)) < _LEAST_TILES:
        return None

    [image] = windows.args
    patches = g.node("to_winograd", [image], (batch, *grid, _PATCH**2, channels[0]), F32)
    transform = g.constant(np.kron(_FILTER, _FILTER), F32)
    weights = g.reshape(g.contract(transform, g.reshape(filters, (9, dims.product(channels)))), (_PATCH**2, *channels))
    operands = [g.transpose(patches, (3, 0, 1, 2, 4)), weights]
    products = g.leaf("dense", (_PATCH**2, batch, *grid, channels[1]), F32)
    products.args, products.attrs = tuple(operands), {"batch": 1, "depth": 1, "formula": Formula()}
    return g.node("from_winograd", [pack(products), *extras], node.shape, node.dtype, formula=node.attrs["formula"])


def _transform(code: Code, matrix: Sequence[Sequence[float]], grid: Sequence[Sequence[Value]]) -> list[list[Value]]:
    """`matrix @ grid @ matrix^T`."""

    def combine(weights: Sequence[float], values: Sequence[Value]) -> Value:
        terms = [(weight, value) for weight, value in zip(weights, values, strict=True) if weight]
        (_, total), *rest = sorted(terms, key=lambda term: term[0] != 1)  # every row has a 1
        for weight, value in rest:
            total = code.multiply_add(value, weight, total)
        return total

    for _ in range(2):
        grid = [[combine(weights, row) for row in grid] for weights in matrix]
    return [list(row) for row in grid]


def _for_each_tile(k: Kernel, tiles: Shape, channels: dims.Dim, body: Callable[[Shape, dims.Dim], None]) -> None:
    tile, channel = k.symbol(), k.symbol()

    def one_tile() -> None:
        for coordinate in (place := unravel(tile.dim, tiles)):
            k.size(coordinate)  # once, outside the loop
        k.vector_loop(channel, channels, lambda: body(place, channel.dim + k.lane.dim))

    k.loop(tile, *k.share(dims.product(tiles), dims.ceil_div(channels, k.lanes) * 300), one_tile)


def to_winograd(k: Kernel, node: Tensor) -> None:
    [image], code = node.args, k.code

    def one_vector(tile: Shape, channel: dims.Dim) -> None:
        def read(row: int, column: int) -> Value:
            place = tile[1] * _TILE + row, tile[2] * _TILE + column
            inside = dims.all_of(*map(dims.less, place, image.shape[1:3]))
            element = k.expressions.element(image, (tile[0], *place, channel))
            zero = k.expressions.make("literal", F32, payload=0)
            return k.vector(k.expressions.make("choice", F32, [element, zero], inside))

        patch = _transform(code, _INPUT, [[read(row, column) for column in range(_PATCH)] for row in range(_PATCH)])
        for row, column in product(range(_PATCH), repeat=2):
            offset = ravel((*tile, row * _PATCH + column, channel), node.shape)
            k.store(k.buffer(RESULT, F32), offset, patch[row][column])

    _for_each_tile(k, node.shape[:3], node.shape[-1], one_vector)


def from_winograd(k: Kernel, node: Tensor) -> None:
    code, (products, *extras) = k.code, node.args
    results, row, column = Memory.on_stack(code, F32, _TILE**2 * k.lanes), k.symbol(), k.symbol()

    def one_vector(tile: Shape, channel: dims.Dim) -> None:
        parts = [k.vector(k.expressions.element(products, (part, *tile, channel))) for part in range(_PATCH**2)]
        rows = _transform(code, _OUTPUT, [parts[start : start + _PATCH] for start in range(0, _PATCH**2, _PATCH)])
        for position, value in enumerate(value for values in rows for value in values):
            results.store(value, position * k.lanes)
        index = (tile[0], tile[1] * _TILE + row.dim, tile[2] * _TILE + column.dim, channel)
        operands = [k.expressions.operand(extra, index) for extra in extras]

        def write() -> None:
            value = results.load(k.size((row.dim * _TILE + column.dim) * k.lanes), k.lanes)
            k.store(
                k.buffer(RESULT, node.dtype), ravel(index, node.shape), k.finish(node.attrs["formula"], value, operands)
            )

        height, width = (k.size(dims.minimum(node.shape[axis] - tile[axis] * _TILE, _TILE)) for axis in (1, 2))
        k.loop(row, 0, height, lambda: k.loop(column, 0, width, write))

    _for_each_tile(k, products.shape[1:4], node.shape[-1], one_vector)
