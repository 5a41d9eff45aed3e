"""Normalization layers."""

from __future__ import annotations

from ortkiln.graph import dims, fused
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.operators import common
from ortkiln.operators.rule import Family

lowers = Family()


@lowers("LayerNormalization", versions=(1, 17))
def layer_normalization(
    g: Graph,
    x: Tensor,
    gain: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    axis = common.normalize_axis(axis, x.rank)
    rows = g.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    y = g.reshape(fused.normalize(g, rows, epsilon, center=True), x.shape) * g.broadcast(gain, x.shape)
    return y if bias is None else y + g.broadcast(bias, x.shape)
