"""Softmax and its relatives."""

from __future__ import annotations

from ortkiln.graph import dims, fused
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.operators import common
from ortkiln.operators.rule import Family, Node

lowers = Family()


@lowers("Softmax", versions=(1, 11, 13))
def softmax(g: Graph, x: Tensor, *, axis: int, node: Node) -> Tensor:
    axis = common.normalize_axis(axis, x.rank)
    if node.version < 13 or axis == x.rank - 1:
        return g.reshape(fused.softmax(g, g.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))), x.shape)
    return fused.softmax_along(g, x, axis)
