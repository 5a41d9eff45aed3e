"""LinearAttention, whose memory of earlier tokens is one matrix for each head."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import dims, flow, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common
from ortkiln.operators.arguments import expect
from ortkiln.operators.attention import core
from ortkiln.operators.attention.core import HEADS, LENGTH
from ortkiln.operators.rule import MICROSOFT, Family, Node

lowers = Family()

# Whether each takes a decay, and whether it takes a rate.
_UPDATE_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


@lowers("LinearAttention", versions=(27,))
@lowers("LinearAttention", versions=(1,), domain=MICROSOFT)
def linear_attention(
    g: Graph,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,  # a hint that does not change the result
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
    node: Node,
) -> list[Tensor]:
    require(not state_window, "state_window is not supported")
    given = (decay is not None, rate is not None)
    require(_UPDATE_RULES.get(update_rule) == given, f"its inputs are not those of update rule {update_rule!r}")
    q, v = core.split_heads(g, q, q_num_heads), core.split_heads(g, v, kv_num_heads)
    batch, _, length, width = q.shape
    shape = (batch, kv_num_heads, length, width)
    key_heads: Dim = kv_num_heads
    if node.source.domain == MICROSOFT:  # There, adjacent heads of values may share their keys, and their queries.
        if q_num_heads < kv_num_heads:
            q = _repeat_heads(g, q, kv_num_heads)
        if k.rank == 3 and not expect(g, dims.equal(k.shape[2], kv_num_heads * width)):
            key_heads = k.shape[2] // dims.maximum(width, 1)
    group = core.divided(g, q.shape[HEADS], kv_num_heads, "query heads")
    k = g.with_shape(_repeat_heads(g, core.split_heads(g, k, key_heads), kv_num_heads), shape)
    v = g.with_shape(v, (*shape[:3], v.shape[3]))
    state_shape = (batch, kv_num_heads, width, v.shape[3])
    kept = None if decay is None else g.apply(ops.EXP, g.broadcast(core.split_heads(g, decay, kv_num_heads), shape))
    if rate is not None:
        require(rate.rank == 3, f"its beta has rank {rate.rank}; it must be 3")
        rate = g.broadcast(core.split_heads(g, rate, rate.shape[2]), (*shape[:3], 1))

    def step(index: Dim, carried: Sequence[Tensor]) -> flow.Iteration:
        def row(x: Tensor) -> Tensor:
            return g.slice(x, LENGTH, index, 1)

        def column(x: Tensor) -> Tensor:
            return g.move_axis(row(x), -1, -2)

        state = carried[0] if kept is None else carried[0] * column(kept)
        update = row(v) if rate is None else (row(v) - g.contract(row(k), state, batch=2)) * row(rate)
        state = state + column(k) * update
        queries = g.reshape(row(q), (batch, kv_num_heads, group, width))
        return flow.Iteration([state], [g.contract(queries, state, batch=2)])

    initial = g.full(state_shape, 0, q.dtype) if past is None else g.with_shape(past, state_shape)
    [present], [steps] = flow.loop(g, length, [initial], step)
    y = g.reshape(g.move_axis(steps, 0, 1), (batch, length, q.shape[HEADS] * v.shape[3]))
    return [y * (scale or core.inverse_root(g, q)), present]


def _repeat_heads(g: Graph, x: Tensor, heads: int) -> Tensor:
    batch, own, length, width = x.shape
    if own == heads:
        return x
    shape = (batch, own, core.divided(g, heads, own, "value heads"), length, width)
    return g.reshape(g.broadcast(common.unsqueeze(g, x, 2), shape), (batch, heads, length, width))
