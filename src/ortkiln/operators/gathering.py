"""Operators that read elements at given indices."""

from __future__ import annotations

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor, require
from ortkiln.graph.dims import Shape
from ortkiln.graph.folding import known_sizes
from ortkiln.operators import common
from ortkiln.operators.arguments import spanning_indices
from ortkiln.operators.rule import MICROSOFT, Family
from ortkiln.operators.slicing import from_start

lowers = Family()


@lowers("Gather", versions=(1, 11, 13))
def gather(g: Graph, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = common.normalize_axis(axis, x.rank)
    size = x.shape[axis]
    if indices.size == 1 and (known := known_sizes(indices)) is not None:
        index = known.item()
        inside = dims.all_of(dims.at_most(-size, index), dims.less(index, size))
        g.check(inside, "index {} is out of range for size {}", index, size)
        part = g.slice(x, axis, from_start(g, index, size), 1)
    elif (indices.args[0] if indices.op is ops.RESHAPE else indices).op is ops.IOTA:
        g.check(dims.at_most(indices.size, size), "index {} is out of range for size {}", indices.size - 1, size)
        part = g.slice(x, axis, 0, indices.size)
    else:
        return common.take(g, x, common.checked_index(g, indices, size), axis)
    return g.reshape(part, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@lowers("GatherElements", versions=(11, 13))
def gather_elements(g: Graph, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return g.gather(x, element_places(g, x, indices, axis))


def element_places(g: Graph, x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    """An index tensor per axis of `x`: `indices` on one, and each index's own position on the others."""
    axis = common.normalize_axis(axis, x.rank)
    require(indices.rank == x.rank, f"its indices have rank {indices.rank}; it must be the data's, {x.rank}")
    fits = dims.all_of(
        *(dims.at_most(indices.shape[other], x.shape[other]) for other in range(x.rank) if other != axis)
    )
    g.check(fits, "indices of shape {} reach beyond data of shape {}", indices.shape, x.shape)
    places = spanning_indices(g, indices.shape)
    places[axis] = common.checked_index(g, indices, x.shape[axis])
    return places


@lowers("GatherND", versions=(1,), domain=MICROSOFT)
@lowers("GatherND", versions=(11, 12, 13))
def gather_nd(g: Graph, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    places, shape = tuple_places(g, x, indices, batch_dims)
    return g.broadcast(g.gather(x, places), shape)


def tuple_places(g: Graph, x: Tensor, indices: Tensor, batch: int = 0) -> tuple[list[Tensor], Shape]:
    """An index tensor per axis of `x`, from the tuples in the last axis of `indices`, and the shape that they pick."""
    require(0 <= batch < min(x.rank, indices.rank), f"{batch} batch axes leave none of its data or of its indices")
    length = common.static(indices.shape[-1], "the length of an index tuple")
    require(batch + length <= x.rank, f"it indexes {batch + length} axes of data of rank {x.rank}")
    indices = g.with_shape(indices, x.shape[:batch] + indices.shape[batch:])
    outer, inner = indices.shape[:-1], x.shape[batch + length :]
    given = []
    for position, size in enumerate(x.shape[batch : batch + length]):
        index = g.reshape(g.slice(indices, len(outer), position, 1), outer + (1,) * len(inner))
        given.append(common.checked_index(g, index, size))
    own = spanning_indices(g, outer + inner)
    return [*own[:batch], *given, *own[len(outer) :]], outer + inner


@lowers("ReverseSequence", versions=(10, 28))
def reverse_sequence(g: Graph, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require(x.rank >= 2, f"its input has rank {x.rank}; it must be at least 2")
    require({batch_axis, time_axis} == {0, 1}, f"its axes are {batch_axis} and {time_axis}; they must be 0 and 1")
    lengths = common.along(g, g.with_shape(lengths, [x.shape[batch_axis]]), batch_axis, x.rank)
    g.verify((lengths < 0) | (lengths > x.shape[time_axis]), "a sequence length is out of range")
    places = spanning_indices(g, x.shape)
    time = places[time_axis]
    places[time_axis] = g.where(time < lengths, lengths - 1 - time, time)
    return g.gather(x, places)
