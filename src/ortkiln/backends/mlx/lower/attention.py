"""`attention` as MLX's own, which takes a scale and a mask where ours takes any epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ortkiln.backends.mlx.lower import mlx_ops
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import BOOL, F32, DType, Tensor
from ortkiln.graph.op import Op

_ABSORBING = -1e30  # adding a score to a number this low changes nothing


class _Scores(NamedTuple):
    """`q @ k^T * scale + bias` where `visible`, and minus infinity elsewhere."""

    scale: float = 1.0
    bias: Tensor | None = None
    visible: Tensor | None = None


def lower_attention(g: Graph, node: Tensor) -> Tensor | None:
    def step(op: Op, dtype: DType, args: Sequence[_Scores | Tensor | None]) -> _Scores | Tensor | None:
        return _follow(op, args)

    start: _Scores | Tensor | None = _Scores()
    scores = node.epilogue.run(start, node.extras, step)
    # A mask that is added does not hide a score that is NaN or infinite, and MLX takes only one mask.
    if not isinstance(scores, _Scores) or (scores.bias is not None and scores.visible is not None):
        return None
    q, k, v = node.args[:3]
    mask = _mask(g, scores)
    y = _attend(g, q, k, v, mask, scores.scale)
    # MLX's kernels differ in what they give a query that sees no key.
    valid = g.constant(True) if mask is None else _sees_a_key(g, mask)
    if node.get(fused.AttentionAttrs).zero_nan:  # Weights of zero still pass on a NaN in the values.
        y = g.where(valid & g.equal(y, y), y, g.reduce(ops.ADD, v * 0, [v.rank - 2]))
    elif mask is not None:
        y = g.where(valid | (g.tensor(k.shape[-2], F32) <= 0), y, math.nan)
    return g.transpose(y, node.get(fused.AttentionAttrs).order)


def _follow(op: Op, args: Sequence[_Scores | Tensor | None]) -> _Scores | None:
    """The scores after one step of the epilogue, if they keep their form."""
    match op, *args:
        case (ops.MUL, _Scores() as scores, Tensor() as other) | (ops.MUL, Tensor() as other, _Scores() as scores):
            return _scaled(scores, scalar_value(other))
        case ops.DIV, _Scores() as scores, Tensor() as other:
            return _scaled(scores, 1 / divisor if (divisor := scalar_value(other)) else None)
        case (ops.ADD, _Scores() as scores, Tensor() as other) | (ops.ADD, Tensor() as other, _Scores() as scores):
            return scores._replace(bias=other if scores.bias is None else scores.bias + other)
        case ops.SELECT, Tensor() as visible, _Scores() as scores, Tensor() as other:
            return _hidden(scores, visible, scalar_value(other))
        case ops.SELECT, Tensor() as masked, Tensor() as other, _Scores() as scores:
            return _hidden(scores, ~masked, scalar_value(other))
    return None


def _scaled(scores: _Scores, factor: float | None) -> _Scores | None:
    if factor is None or not 0 < factor < math.inf:
        return None
    return scores._replace(scale=scores.scale * factor, bias=None if scores.bias is None else scores.bias * factor)


def _hidden(scores: _Scores, visible: Tensor, value: float | None) -> _Scores | None:
    if value != -math.inf:
        return None
    return scores._replace(visible=visible if scores.visible is None else scores.visible & visible)


def _mask(g: Graph, scores: _Scores) -> Tensor | None:
    if scores.bias is None:
        return scores.visible
    # A Metal kernel multiplies the mask by log2(e), which would turn the lowest float into minus infinity.
    return g.where(scores.bias <= _ABSORBING, scores.bias * 0.5, scores.bias)


def _sees_a_key(g: Graph, mask: Tensor) -> Tensor:
    return g.reduce(ops.MAX, mask if mask.dtype == BOOL else mask > -math.inf, range(mask.rank)[-1:])


def _attend(g: Graph, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """MLX wants two leading axes, the batch and the heads, and lets neighbouring heads share keys and values."""
    first_head = 1 if q.rank > 3 else 0

    def two_leading(x: Tensor) -> Tensor:
        return g.reshape(x, (dims.product(x.shape[:first_head]), dims.product(x.shape[first_head:-2]), *x.shape[-2:]))

    if q.rank > 3 and all(x.op is ops.BROADCAST and x.args[0].shape[-3] == 1 for x in (k, v)):
        k, v = (g.broadcast(x.args[0], (*x.shape[:-3], 1, *x.shape[-2:])) for x in (k, v))
    operands = [q, k, v]
    if mask is not None:
        mask = g.reshape(mask, (1,) * (q.rank - mask.rank) + mask.shape)
        if dims.product(mask.shape[first_head:-2]) != 1:
            mask = g.broadcast(mask, (*mask.shape[:first_head], *q.shape[first_head:-2], *mask.shape[-2:]))
        operands.append(mask)
    operands = [two_leading(x) for x in operands]
    y = g.node(mlx_ops.ATTEND, operands, (*operands[0].shape[:-1], v.shape[-1]), F32, mlx_ops.AttendAttrs(scale))
    return g.reshape(y, (*q.shape[:-1], v.shape[-1]))
