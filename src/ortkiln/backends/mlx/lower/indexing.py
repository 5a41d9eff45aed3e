"""Gathers and scatters. MLX checks no index, so none that reaches it may be out of range."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.backends.mlx.lower import mlx_ops
from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph, repeats_statically
from ortkiln.graph.core import I32, I64, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.indexing import underlying
from ortkiln.graph.op import Op


def lower_gather(g: Graph, node: Tensor) -> Tensor:
    x, *given = node.args
    indices = [
        index if _counts(index, size) else g.maximum(g.minimum(index, size - 1), 0)
        for index, size in zip(_row_indices(g, x, given, node.shape), x.shape, strict=False)
    ]
    return g.node(mlx_ops.TAKE, [x, *indices], node.shape, node.dtype)


def lower_scatter(g: Graph, node: Tensor) -> Tensor:
    """Updates that are out of range go to a spare row."""
    x, updates, *given = node.args
    indices = _row_indices(g, x, [i.args[0] if repeats_statically(i) else i for i in given], updates.shape)
    outer, row = x.shape[: len(indices)], x.shape[len(indices) :]
    places = updates.shape[: updates.rank - len(row)]
    count, turns = dims.product(outer), dims.product(places)
    flat, inside = g.constant(0, I64), g.constant(True)
    for index, size in zip(indices, outer, strict=True):
        flat = flat * size + index
        inside = inside if _counts(index, size) else inside & (index >= 0) & (index < size)
    slots = g.reshape(g.broadcast(g.where(inside, flat, count), places), [turns])
    rows, updates = g.reshape(x, (count, *row)), g.reshape(updates, (turns, *row))

    def put(spared: Tensor, values: Tensor, kind: Op) -> Tensor:
        whole = g.node(mlx_ops.PUT, [spared, slots, values], spared.shape, spared.dtype, mlx_ops.PutAttrs(kind))
        return g.slice(whole, 0, 0, count)

    if kind := node.get(ops.ScatterAttrs).kind:
        return g.reshape(put(g.pad(rows, [0] * rows.rank, [1] + [0] * len(row)), updates, kind), node.shape)
    # A GPU scatters in any order, and no 64-bit values. So find the last update of each row, and gather that.
    last = put(g.full([count + 1], -1, I32), g.cast(g.iota(turns), I32), ops.MAX)
    taken = g.node(mlx_ops.TAKE, [updates, g.maximum(last, 0)], rows.shape, node.dtype)
    return g.where(g.reshape(last >= 0, outer + (1,) * len(row)), g.reshape(taken, node.shape), x)


def _row_indices(g: Graph, x: Tensor, indices: Sequence[Tensor], shape: Shape) -> list[Tensor]:
    """The indices without those of the last axes that are taken whole. `shape` is what they broadcast to."""
    indices = [g.reshape(index, (1,) * (len(shape) - index.rank) + index.shape) for index in indices]
    while len(indices) > 1 and indices[-1].rank > 0:
        *others, last = indices
        size = x.shape[len(others)]
        is_whole = _counts(last, size) and last.shape[-1] == size == shape[last.rank - 1]
        if not is_whole or any(index.shape[-1] != 1 for index in others):
            break
        indices = [g.reshape(index, index.shape[:-1]) for index in others]
    return indices


def _counts(index: Tensor, size: Dim) -> bool:
    """Whether this is 0, 1, 2... through an axis of that size."""
    return underlying(index).op is ops.IOTA and index.size == size
