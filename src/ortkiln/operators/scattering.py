"""Operators that write elements at given indices."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import BOOL, I64, Tensor, require
from ortkiln.graph.meanings import identity_of
from ortkiln.graph.op import Op
from ortkiln.operators import common
from ortkiln.operators.arguments import spanning_indices
from ortkiln.operators.gathering import element_places, tuple_places
from ortkiln.operators.rule import Family

lowers = Family()


@lowers("Scatter", versions=(9, 11))
@lowers("ScatterElements", versions=(11, 13, 16, 18))
def scatter_elements(
    g: Graph, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter(g, x, element_places(g, x, indices, axis), g.with_shape(updates, indices.shape), reduction)


@lowers("ScatterND", versions=(11, 13, 16, 18))
def scatter_nd(g: Graph, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    places, shape = tuple_places(g, x, indices)
    return _scatter(g, x, places, g.with_shape(updates, shape), reduction)


def _scatter(g: Graph, x: Tensor, places: Sequence[Tensor], updates: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return g.scatter(x, places, updates)
    if x.dtype == BOOL:
        require(reduction in ("add", "mul"), f"the reduction is {reduction!r}; for bool it must be add or mul")
        return g.scatter(x, places, updates, ops.MAX if reduction == "add" else ops.MIN)
    require(reduction in ("add", "mul", "min", "max"), f"the reduction {reduction!r} is unknown")
    if x.dtype.kind == "f" and reduction in ("min", "max"):
        return _scatter_extreme(g, x, places, updates, ops.BY_NAME[reduction])
    return g.scatter(x, places, updates, ops.BY_NAME[reduction])


def _scatter_extreme(g: Graph, x: Tensor, places: Sequence[Tensor], updates: Tensor, kind: Op) -> Tensor:
    """On the CPU provider a NaN displaces what came before it, and the next update displaces the NaN."""
    neutral = g.constant(identity_of(kind, x.dtype))
    turn = g.reshape(g.iota(updates.size), updates.shape)
    last_nan = g.scatter(g.full(x.shape, -1, I64), places, g.where(g.equal(updates, updates), -1, turn), ops.MAX)
    start = g.where(g.equal(x, x) & (last_nan < 0), x, neutral)
    extreme = g.scatter(start, places, g.where(turn > g.gather(last_nan, places), updates, neutral), kind)
    last = g.scatter(x, places, updates)
    return g.where(g.equal(last, last), extreme, last)


@lowers("TensorScatter", versions=(24,))
def tensor_scatter(
    g: Graph, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = common.normalize_axis(axis, cache.rank)
    require(axis > 0, "it writes along the batch axis")
    require(mode in ("linear", "circular"), f"the mode is {mode!r}; it must be linear or circular")
    require(update.rank == cache.rank, f"the update has rank {update.rank}; it must be the cache's, {cache.rank}")
    capacity, length = cache.shape[axis], update.shape[axis]
    g.check(dims.at_most(length, capacity), "an update of length {} does not fit a cache of {}", length, capacity)
    update = g.with_shape(update, replaced(cache.shape, axis, length))
    places = spanning_indices(g, update.shape)
    if starts is not None:
        starts = common.along(g, g.with_shape(starts, cache.shape[:1]), 0, cache.rank)
        g.verify(starts < 0, "a write index is negative")
        if mode == "linear":
            g.verify(starts > capacity - length, "an update reaches beyond the end of the cache")
            places[axis] = starts + places[axis]
        else:
            places[axis] = g.apply(ops.REM, g.apply(ops.REM, starts, capacity) + places[axis], capacity)
    return g.scatter(cache, places, update)
