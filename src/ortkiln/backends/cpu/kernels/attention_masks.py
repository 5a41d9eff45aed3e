"""Brings the masks of `attention`, which are the extras of its epilogue, into the form that its kernels read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ortkiln.backends.cpu.kernels.attention_query import with_segments
from ortkiln.graph import ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import F32, DType, Tensor
from ortkiln.graph.epilogue import Epilogue
from ortkiln.graph.indexing import underlying
from ortkiln.graph.op import Op
from ortkiln.steps.kernels import read_with_strides


def pack(g: Graph, node: Tensor, lanes: int) -> Tensor:
    """The same node, with the extras' last two axes swapped, so that they too are contiguous along the queries."""
    node = _with_comparisons(g, node)
    extras = [g.reshape(extra, (1,) * (2 - extra.rank) + extra.shape) for extra in node.extras]
    extras = [g.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) for x in extras]
    return with_segments(g, g.like(node, [*node.args[:3], *extras]), lanes)


def _with_comparisons(g: Graph, node: Tensor) -> Tensor:
    """Moves a mask that only compares rows with columns into the epilogue. Stored, it would grow with their product."""
    extras: list[Tensor] = []
    steps: list[Tensor] = []

    def add_step(op: Op, dtype: DType, args: Sequence[Tensor]) -> Tensor:
        steps.append(g.leaf(op, (), dtype))
        steps[-1].args = tuple(args)
        return steps[-1]

    def inline(x: Tensor, mask: Tensor) -> Tensor:
        if _is_matrix(x):
            return add_step(x.op, x.dtype, [inline(arg, mask) for arg in x.args])
        whole = underlying(mask).shape
        sizes = (own for own, size in zip((1,) * (len(whole) - x.rank) + x.shape, whole, strict=True) if size != 1)
        extras.append(g.reshape(x, [1 if size == 1 else next(sizes) for size in mask.shape]))
        return extras[-1]

    def operand(extra: Tensor) -> Tensor:
        source = underlying(extra)
        has_same_axes = [size for size in source.shape if size != 1] == [size for size in extra.shape if size != 1]
        if has_same_axes and _is_matrix(source) and _only_compares(source):
            return inline(source, extra)
        extras.append(extra)
        return extra

    scores = g.leaf(ops.INPUT, (), F32)
    node.epilogue.run(scores, list(map(operand, node.extras)), add_step)
    return g.node(
        node.op, [*node.args[:3], *extras], node.shape, F32, node.attrs, Epilogue.of([scores, *extras], steps)
    )


def _is_matrix(x: Tensor) -> bool:
    return x.rank > 1 and 1 not in x.shape[-2:]


def _only_compares(x: Tensor, depth: int = 2) -> bool:
    is_test = x.op.is_comparison or x.op is ops.AND
    return not _is_matrix(x) or (is_test and depth > 0 and all(_only_compares(arg, depth - 1) for arg in x.args))


def stores(node: Tensor) -> Iterator[Tensor]:
    yield from read_with_strides(*node.args[1:3])
    yield from (extra for extra in node.extras if _is_matrix(extra) and _reads_matrix(extra))


def _reads_matrix(tensor: Tensor, budget: int = 8) -> bool:
    """Whether a mask is more than a few operations on rows and columns, as a causal mask is."""
    if not _is_matrix(tensor):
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
