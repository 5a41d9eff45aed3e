"""Classification losses."""

from __future__ import annotations

from ortkiln.graph import ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import I64, Tensor, require
from ortkiln.operators import common
from ortkiln.operators.rule import Family
from ortkiln.operators.softmax import log_softmax_over

lowers = Family()


@lowers("NegativeLogLikelihoodLoss", versions=(12, 13, 22))
def negative_log_likelihood(
    g: Graph,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    require(x.rank >= 2, f"its input has rank {x.rank}; it needs a batch axis and a class axis")
    require(reduction in ("none", "sum", "mean"), f"reduction {reduction!r} is not supported")
    batch, classes, *rest = x.shape
    target = g.cast(g.with_shape(target, (batch, *rest)), I64)
    ignored = g.constant(False) if ignore_index is None else g.equal(target, ignore_index)
    label = common.checked_index(g, g.where(ignored, 0, target), classes)
    places = [g.iota(size, axis, target.rank) for axis, size in enumerate(target.shape)]
    weights = g.full(target.shape, 1, x.dtype) if weight is None else g.gather(g.with_shape(weight, [classes]), [label])
    losses = g.where(ignored, 0, -g.gather(x, [places[0], label, *places[1:]]) * weights)
    if reduction == "none":
        return losses
    total = g.reduce(ops.ADD, losses, range(target.rank), keepdims=False)
    if reduction == "sum":
        return total
    if weight is None and ignore_index is None:
        return total / g.maximum(g.tensor(target.size, x.dtype), 1)  # the CPU provider's mean of nothing is 0
    return total / g.reduce(ops.ADD, g.where(ignored, 0, weights), range(target.rank), keepdims=False)


@lowers("SoftmaxCrossEntropyLoss", versions=(12, 13))
def softmax_cross_entropy(
    g: Graph,
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Tensor]:
    log_probabilities = log_softmax_over(g, scores, [common.normalize_axis(1, scores.rank)])
    loss = negative_log_likelihood(
        g, log_probabilities, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return [loss, log_probabilities]
