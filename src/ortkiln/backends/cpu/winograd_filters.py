"""Chooses the convolutions for Winograd's method (`kernels/winograd.py`), and transforms their filters."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ortkiln.backends.cpu.kernels.exactness import needs_direct_sums
from ortkiln.backends.cpu.kernels.filters import choose_tile, pack_filters
from ortkiln.backends.cpu.kernels.winograd import (
    ENERGY,
    FROM_WINOGRAD,
    TILE,
    TO_WINOGRAD,
    WINOGRAD,
    WinogradAttrs,
    tile_grid,
)
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.convolution import typical_side, zero_padded
from ortkiln.graph.core import F32, F64, Tensor
from ortkiln.graph.evaluate import constant_value
from ortkiln.targets import InstructionSet

_FILTER = (
    (1, 0, 0),
    (1 / 3, 1 / 3, 1 / 3),
    (-1 / 3, 1 / 3, -1 / 3),
    (-16 / 15, -8 / 15, -4 / 15),
    (1 / 15, -2 / 15, 4 / 15),
    (0, 0, 1),
)

# With fewer channels the transforms cost more than they save. With fewer tiles, reading 4 times the weights does.
_LEAST_CHANNELS, _LEAST_TILES = 32, 16
_MOST_DILATION = 4
# One kernel for all stages reads all the weights for each block of tiles, and needs enough blocks for many workers.
_LEAST_FUSED_TILES, _FUSED_CHANNELS, _FUSED_FILTERS = 192, range(16, 161), range(16, 257)

# As fractions of the error's scale, which is six times a typical result. Nearly all errors are under _NOISE. Zero
# weights make true zeros among other results, so their filters get three times the largest error seen at one.
_NOISE, _NOISE_AT_ZEROS = 2.0**-20, 2.0**-18
_LEAST_SHARE = 2.0**-40  # What is not zero counts as at least this much, so that nothing underflows.


def suits_winograd(node: Tensor) -> bool:
    """Whether a `dense` node is a 3x3 convolution that gains by the method, and keeps its answer."""
    taps, filters = node.args[:2]
    if not filters.is_constant or taps.dtype != F32 or filters.shape[:-2] != (3, 3) or node.rank != 4:
        return False
    found = None if node.get(ops.ContractAttrs).batch else zero_padded(taps)
    if not found or any(slide.step > 1 or slide.dilation > _MOST_DILATION for slide in found[1:]):
        return False
    pays = min(map(dims.estimate, filters.shape[2:])) >= _LEAST_CHANNELS and _count_tiles(node) >= _LEAST_TILES
    return (pays or _is_fused(node)) and not needs_direct_sums(constant_value(filters))


def _count_tiles(node: Tensor) -> int:
    return math.prod(-(-typical_side(size) // TILE) for size in node.shape[1:3])


def _is_fused(node: Tensor) -> bool:
    channels, count = map(dims.static, node.args[1].shape[2:])
    is_large = _count_tiles(node) >= max(_LEAST_FUSED_TILES, 6 * channels * count // (channels + count))
    return is_large and channels in _FUSED_CHANNELS and count in _FUSED_FILTERS


def by_winograd(g: Graph, node: Tensor, isa: InstructionSet, pack: Callable[[Tensor], Tensor]) -> Tensor:
    """Replaces a `dense` node that suits the method. `pack` prepares the new products."""
    taps, filters, *extras = node.args
    channels, found = filters.shape[2:], zero_padded(taps)
    assert found
    image, attrs = found[0], WinogradAttrs(*found[1:])
    grid = tile_grid(node.shape, attrs)
    transform = np.zeros((ENERGY + 1, 10))
    transform[:-1, :-1], transform[-1, -1] = np.kron(_FILTER, _FILTER), 1
    rows = g.concat([g.reshape(filters, (9, dims.product(channels))), _shares(g, filters)], 0)
    weights = g.reshape(g.contract(g.constant(transform, F32), rows), (ENERGY + 1, *channels))
    operands = [image, _in_panels(g, filters, isa.lanes), _levels(g, filters), *extras]
    if _is_fused(node):
        weights = _in_whole_vectors(g, weights, isa.lanes)
        tile = choose_tile(isa, 1, dims.static(channels[0]), dims.static(weights.shape[-1]), (4, 6, 12), depths=[1])
        operands.insert(0, pack_filters(g, weights, tile, isa.lanes))
        return g.node(WINOGRAD, operands, node.shape, node.dtype, attrs._replace(tile=tile), node.epilogue)
    patches = g.node(TO_WINOGRAD, [image], (*grid, ENERGY + 1, channels[0]), F32, attrs)
    products = g.leaf(fused.DENSE, (ENERGY + 1, *grid, channels[1]), F32)
    products.args = g.transpose(patches, (3, 0, 1, 2, 4)), weights
    products.attrs = ops.ContractAttrs(batch=1, depth=1)
    return g.node(FROM_WINOGRAD, [pack(products), *operands], node.shape, node.dtype, attrs, node.epilogue)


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


def _in_whole_vectors(g: Graph, filters: Tensor, lanes: int) -> Tensor:
    """The last vector of the last axis overlaps the one before, so that it is full."""
    axis, count = filters.rank - 1, filters.shape[-1]
    if count % lanes == 0:
        return filters
    return g.concat(
        [g.slice(filters, axis, 0, count // lanes * lanes), g.slice(filters, axis, count - lanes, lanes)], axis
    )


def _in_panels(g: Graph, filters: Tensor, lanes: int) -> Tensor:
    """`[panel, channel, row, column, lane]`."""
    filters = _in_whole_vectors(g, filters, lanes)
    return g.transpose(g.reshape(filters, (*filters.shape[:3], filters.shape[3] // lanes, lanes)), (3, 2, 0, 1, 4))
