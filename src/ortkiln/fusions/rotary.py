"""A rotation by angles from tables -> `rotary`, which works the angles out and reads each feature once.

The tables must be exactly what that gives: the cosines and sines of float32 products of position and frequency.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from ortkiln.graph import fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I32, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.indexing import underlying
from ortkiln.graph.rewriting import Uses
from ortkiln.graph.source import Array

_TOLERANCE = 1e-6
_NEIGHBOURS = 4  # how many floats away from the estimate a period may be


class RotaryFuser:
    """Finds what `operators.attention.rotary.rotate` builds. It must run before views are moved."""

    def __init__(self) -> None:
        self._find_periods = cache(_find_periods)  # All layers share their tables.

    def __call__(self, g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        if node.rank != 5 or node.dtype != F32 or [x.op for x in (node, *node.args)] != [ops.ADD, ops.MUL, ops.MUL]:
            return None
        (paired, cos), (partners, signed) = (arg.args for arg in node.args)
        if partners.op is not ops.SLICE or partners.args != (paired,) or signed.op is not ops.MUL:
            return None
        interleaved, (sin, signs) = partners.get(ops.SliceAttrs).steps[-1] == -1, signed.args
        batch, heads, length, pairs = (*node.shape[:3], node.shape[4 - interleaved])
        if not _swaps(partners, signs, node, 3 + interleaved) or cos.shape != sin.shape:
            return None
        if cos.shape[1:] != (1, length, *((pairs, 1) if interleaved else (1, pairs))):
            return None
        cos, sin, rows = underlying(cos), underlying(sin), (cos.shape[0], length, pairs)
        if not all(_looks_up(x, rows) for x in (cos, sin)) or cos.args[1:] != sin.args[1:]:
            return None
        starts = _starts(underlying(cos.args[1]), length)
        if starts is None or (periods := self._find_periods(cos.args[0], sin.args[0])) is None:
            return None
        x = g.reshape(paired, (batch, heads, length, 2 * pairs))
        starts = g.broadcast(g.cast(g.reshape(starts, [starts.size]), I32), [batch])
        turned = g.node(fused.ROTARY, [x, starts, g.constant(periods)], x.shape, F32, fused.RotaryAttrs(interleaved))
        return g.reshape(turned, node.shape)


def _swaps(partners: Tensor, signs: Tensor, node: Tensor, axis: int) -> bool:
    """Whether the two members of each pair change places along `axis`, and the first gets a minus."""

    def only_there(value: int, elsewhere: int) -> tuple[int, ...]:
        return tuple(value if other == axis else elsewhere for other in range(node.rank))

    is_reversed = partners.attrs == ops.SliceAttrs(only_there(1, 0), only_there(-1, 1))
    has_signs = signs.is_constant and signs.shape == only_there(2, 1) and list(constant_value(signs).flat) == [-1, 1]
    return is_reversed and has_signs and partners.shape == partners.args[0].shape == node.shape


def _looks_up(x: Tensor, shape: tuple[Dim, Dim, Dim]) -> bool:
    """Whether this is a whole row of a constant table for each token."""
    if x.op is not ops.GATHER or x.shape != shape or len(x.args) != 3:
        return False
    table, rows, columns = x.args
    is_whole = underlying(columns).op is ops.IOTA and columns.shape == (1, 1, table.shape[1])
    return table.is_constant and is_whole and rows.shape == (*shape[:2], 1)


def _starts(positions: Tensor, length: Dim) -> Tensor | None:
    """The first position of each sequence, if the others follow it one by one."""
    if length == 1:
        return positions
    if positions.op is not ops.ADD:
        return None
    starts, counter = positions.args
    if underlying(counter).op is not ops.IOTA or counter.size != length or length not in counter.shape:
        return None
    return starts if set(starts.shape[counter.shape.index(length) - counter.rank :]) <= {1} else None


@np.errstate(all="ignore")
def _find_periods(cos_table: Tensor, sin_table: Tensor) -> Array | None:
    """The positions per radian of each pair, if the tables follow from such."""
    cos, sin = constant_value(cos_table), constant_value(sin_table)
    if len(cos) < 2 or cos.size == 0:
        return None

    def misfit(periods: Array, rows: Array) -> Array:
        angles = rows.astype(F32)[:, None] * (1 / periods)
        return np.asarray(np.maximum(abs(np.cos(angles) - cos[rows]), abs(np.sin(angles) - sin[rows])).max(0))

    # The last rows magnify the error of what the second one suggests, and so tell neighbouring floats apart.
    rows, estimate = np.arange(len(cos)), (1 / np.arctan2(sin[1], cos[1], dtype=np.float64)).astype(F32)
    candidates = (estimate.view(I32) + np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1, dtype=I32)[:, None]).view(F32)
    best = np.argmin([misfit(periods, rows[-64:]) for periods in candidates], axis=0)
    periods = np.take_along_axis(candidates, best[None], 0)[0]
    return periods if (misfit(periods, rows) <= _TOLERANCE).all() else None
