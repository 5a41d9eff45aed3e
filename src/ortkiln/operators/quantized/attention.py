"""Self-attention whose projections are 8-bit products."""

from __future__ import annotations

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common
from ortkiln.operators.attention import core, multi_head
from ortkiln.operators.quantized import products, scaling
from ortkiln.operators.rule import MICROSOFT, Family, Node

lowers = Family()


@lowers("QAttention", versions=(1,), domain=MICROSOFT)
def qattention(
    g: Graph,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    node: Node,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor | None]:
    require(not do_rotary, "do_rotary is not supported")
    require(not past_present_share_buffer, "a past of fixed size is not supported")
    ranks = x.rank, weights.rank
    require(ranks == (3, 2), f"its input and weights have ranks {ranks}; they must have 3 and 2")
    if mask is not None and mask.rank == 1:
        g.verify(g.slice(mask, 0, 0, x.shape[0]) < 0, "a sequence in mask_index has a negative length")
    x_scale = scaling.single(g, x_scale, "a scale")
    projected = products.matmul_integer_to_float(g, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    q, k, v = (
        core.split_heads(g, part, num_heads) for part in core.split(g, projected, 2, [weights.shape[1] // 3] * 3)
    )
    earlier: Dim = 0
    if past is not None:
        require(past.rank == 5, f"its past has rank {past.rank}; it must be 5")
        keys, values = (g.reshape(half, past.shape[1:]) for half in core.split(g, past, 0, [1, 1]))
        k, v, earlier = g.concat([keys, k], core.LENGTH), g.concat([values, v], core.LENGTH), keys.shape[core.LENGTH]
    scores_bias = multi_head.bias_of_scores(g, q, k, mask, None, mask_filter_value, earlier if unidirectional else None)
    y, _ = core.attend(g, q, k, v, scale=scale or None, bias=scores_bias)
    present = g.concat([common.unsqueeze(g, half, 0) for half in (k, v)], 0) if node.wants(1) else None
    return [core.merge_heads(g, y), present]
