"""Operators that read elements at given indices."""

from __future__ import annotations

from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.folding import known_sizes
from ortkiln.operators import common
from ortkiln.operators.rule import Family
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
    elif (indices.args[0] if indices.op == "reshape" else indices).op == "iota":
        g.check(dims.at_most(indices.size, size), "index {} is out of range for size {}", indices.size - 1, size)
        part = g.slice(x, axis, 0, indices.size)
    else:
        return common.take(g, x, common.checked_index(g, indices, size), axis)
    return g.reshape(part, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
