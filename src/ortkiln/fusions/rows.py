"""Layer normalization, RMS normalization and softmax as exporters spell them out. Each becomes one pass over memory."""

from __future__ import annotations

from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.means import shifted_mean
from ortkiln.graph.op import Op
from ortkiln.graph.rewriting import Uses


def fuse_rows(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    if node.dtype != F32 or node.is_constant or not (quotient := _as_quotient(node)):
        return None
    x, divisor = quotient
    if x.shape != node.shape:
        return None
    if x.op is ops.EXP and _folded(ops.ADD, divisor) is x and (shifted := x.args[0]).op is ops.SUB:
        scores, top = shifted.args
        return fused.softmax(g, scores) if _folded(ops.MAX, top) is scores else None
    if divisor.op is not ops.SQRT or (padded := divisor.args[0]).op is not ops.ADD:
        return None
    for variance, epsilon in (padded.args, padded.args[::-1]):
        squares, number = _averaged(variance), scalar_value(epsilon)
        if squares is not None and squares.op is ops.MUL and squares.args == (x, x) and number is not None:
            center = x.op is ops.SUB and _averaged(x.args[1]) is x.args[0]
            return fused.normalize(g, x.args[0] if center else x, number, center=center)
    return None


def center_exactly(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    """`x - mean(x)` in any other normalization, such as one over channels, is 0 for constant data too."""
    if node.op is not ops.SUB or node.dtype.kind != "f" or node.is_constant:
        return None
    x, mean = node.args
    if uses[mean] != 1 or _averaged_anywhere(mean) is not x:
        return None
    return x - shifted_mean(g, x, mean.args[0].get(ops.ReduceAttrs).axes)


def _as_quotient(node: Tensor) -> tuple[Tensor, ...] | None:
    """`a` and `b` of `a / b` or of `a * (1 / b)`."""
    if node.op is ops.DIV:
        return node.args
    if node.op is ops.MUL:
        for factor, other in (node.args, node.args[::-1]):
            if other.op is ops.DIV and scalar_value(other.args[0]) == 1:
                return factor, other.args[1]
    return None


def _folded(kind: Op, node: Tensor) -> Tensor | None:
    """The tensor whose last axis this reduces."""
    matches = node.op is ops.REDUCE and node.attrs == ops.ReduceAttrs(kind, (node.rank - 1,))
    return node.args[0] if matches else None


def _averaged(node: Tensor) -> Tensor | None:
    """The tensor whose last axis this is the mean of."""
    return _folded(ops.ADD, node.args[0]) if _averaged_anywhere(node) is not None else None


def _averaged_anywhere(node: Tensor) -> Tensor | None:
    """The tensor that this is a mean of, over any axes."""
    if node.op is not ops.DIV:
        return None
    total, count = node.args
    if total.op is not ops.REDUCE or total.get(ops.ReduceAttrs).kind is not ops.ADD or node.shape != total.shape:
        return None
    [x] = total.args
    terms = dims.product(x.shape[axis] for axis in total.get(ops.ReduceAttrs).axes)
    if count.op is ops.CAST and (size := count.args[0]).op is ops.DIMS and size.content is not None:
        return x if list(size.content.flat) in ([terms], [dims.maximum(terms, 1)]) else None
    return x if scalar_value(count) == terms else None
