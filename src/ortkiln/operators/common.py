"""Helpers that rules of several families share."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import I64, Declined, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.source import Array


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def constant_of(x: Tensor, what: str) -> Array:
    require(x.is_constant, f"{what} is computed at run time; it must be constant")
    return constant_value(x)


def constant_ints(x: Tensor, what: str) -> list[int]:
    return [int(item) for item in constant_of(x, what).flat]


def static(size: Dim, what: str) -> int:
    if not isinstance(size, int):
        raise Declined(f"{what} is known only at run time; it must be static")
    return size


def unsqueeze(g: Graph, x: Tensor, *axes: int) -> Tensor:
    """Inserts axes of size 1, at positions in the result."""
    rank = x.rank + len(axes)
    new = {normalize_axis(axis, rank) for axis in axes}
    require(len(new) == len(axes), f"axes {list(axes)} repeat")
    sizes = iter(x.shape)
    return g.reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def along(g: Graph, vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, or a single value, shaped to broadcast along one axis."""
    return g.reshape(vector, [vector.size if other == axis else 1 for other in range(rank)])


def mean(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The axes stay, with size 1."""
    count: Dim = 1
    for axis in set(axes):
        count = count * x.shape[axis]
    return g.reduce(ops.ADD, x, axes) / count


def sigmoid(g: Graph, x: Tensor) -> Tensor:
    return g.apply(ops.SIGMOID, x)


def checked_index(g: Graph, index: Tensor, size: Dim) -> Tensor:
    """Indices as int64, with negative ones counted from the end. One out of range fails the run."""
    index = g.cast(index, I64)
    g.verify((index < -size) | (index >= size), "an index is out of range")
    return g.where(index < 0, index + size, index)


def take(g: Graph, x: Tensor, index: Tensor, axis: int) -> Tensor:
    """`numpy.take`, with int64 indices that are clamped."""
    rank, after = x.rank - 1 + index.rank, x.rank - 1 - axis
    indices = [g.iota(size, other, rank) for other, size in enumerate(x.shape[:axis])]
    indices.append(g.reshape(index, index.shape + (1,) * after))
    indices += [g.iota(size, rank - after + other, rank) for other, size in enumerate(x.shape[axis + 1 :])]
    return g.gather(x, indices)


def matmul(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    """`numpy.matmul`."""
    require(a.rank > 0 and b.rank > 0, "it multiplies a scalar")
    if b.rank == 1:
        return g.reshape(product := matmul(g, a, unsqueeze(g, b, 1)), product.shape[:-1])
    if b.rank == 2:
        return g.contract(a, b)
    if a.rank == 1:
        product = matmul(g, unsqueeze(g, a, 0), b)
        return g.reshape(product, product.shape[:-2] + product.shape[-1:])
    batch = g.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = g.broadcast(a, batch + a.shape[-2:])
    if b.is_constant and all(size == 1 for size in b.shape[:-2]):
        return g.contract(a, g.reshape(b, b.shape[-2:]))
    return g.contract(a, g.broadcast(b, batch + b.shape[-2:]), batch=len(batch))
