"""Softmax and LogSoftmax."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.operators import common
from ortkiln.operators.rule import Family, Node

lowers = Family()

_FIRST_WITH_ONE_AXIS = 13  # earlier versions treat all axes from `axis` on as one


@lowers("Softmax", versions=(1, 11, 13))
def softmax(g: Graph, x: Tensor, *, axis: int, node: Node) -> Tensor:
    axis = common.normalize_axis(axis, x.rank)
    if node.version < _FIRST_WITH_ONE_AXIS or axis == x.rank - 1:
        return g.reshape(fused.softmax(g, g.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))), x.shape)
    return fused.softmax_along(g, x, axis)


@lowers("LogSoftmax", versions=(1, 11, 13))
def log_softmax(g: Graph, x: Tensor, *, axis: int, node: Node) -> Tensor:
    axis = common.normalize_axis(axis, x.rank)
    return log_softmax_over(g, x, range(axis, x.rank) if node.version < _FIRST_WITH_ONE_AXIS else [axis])


def log_softmax_over(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = x - g.reduce(ops.MAX, x, axes)
    return shifted - g.apply(ops.LOG, g.reduce(ops.ADD, g.apply(ops.EXP, shifted), axes))
