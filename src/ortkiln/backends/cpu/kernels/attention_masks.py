"""Brings the masks of `attention`, which are the extras of its epilogue, into the form that its kernels read."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ortkiln.backends.cpu.kernels.attention_query import with_segments
from ortkiln.graph import ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import Tensor
from ortkiln.graph.masks import is_matrix, with_masks_inlined
from ortkiln.steps.kernels import read_with_strides


def pack(g: Graph, node: Tensor, lanes: int) -> Tensor:
    """The same node, with the extras' last two axes swapped, so that they too are contiguous along the queries."""
    node = with_masks_inlined(g, node, _only_compares)
    extras = [g.reshape(extra, (1,) * (2 - extra.rank) + extra.shape) for extra in node.extras]
    extras = [g.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) for x in extras]
    return with_segments(g, g.like(node, [*node.args[:3], *extras]), lanes)


def _only_compares(x: Tensor, depth: int = 2) -> bool:
    is_test = x.op.is_comparison or x.op is ops.AND
    return not is_matrix(x) or (is_test and depth > 0 and all(_only_compares(arg, depth - 1) for arg in x.args))


def stores(node: Tensor) -> Iterator[Tensor]:
    yield from read_with_strides(*node.args[1:3])
    yield from (extra for extra in node.extras if is_matrix(extra) and _reads_matrix(extra))


def _reads_matrix(tensor: Tensor, budget: int = 8) -> bool:
    """Whether a mask is more than a few operations on rows and columns, as a causal mask is."""
    if not is_matrix(tensor):
        return False
    if not (tensor.op.is_elementwise or tensor.op in (ops.BROADCAST, ops.TRANSPOSE)) or not budget:
        return True
    return any(_reads_matrix(arg, budget - 1) for arg in tensor.args)


def replaces_scores(node: Tensor) -> bool:
    """Whether the epilogue puts minus infinity in the place of some scores, without looking at them.

    A score of NaN then stays NaN wherever the real score would count.
    """
    hidden = {at for at, extra in enumerate(node.extras, 1) if scalar_value(extra) == -np.inf}
    scores, replaces = {0}, False
    for at, (op, dtype, operands) in enumerate(node.epilogue.steps, 1 + len(node.extras)):
        if not scores.isdisjoint(operands):
            if dtype.kind != "f":
                return False
            scores.add(at)
            replaces |= op is ops.SELECT and not hidden.isdisjoint(operands)
    return replaces
