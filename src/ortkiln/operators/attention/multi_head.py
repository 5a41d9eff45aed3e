"""Attention and MultiHeadAttention of `com.microsoft`, which ONNX Runtime's transformer optimizer emits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import I64, Declined, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common
from ortkiln.operators.attention import core
from ortkiln.operators.attention.core import BATCH, KEYS, LENGTH, QUERIES, Stage
from ortkiln.operators.rule import MICROSOFT, Family, Node

lowers = Family()


@lowers("Attention", versions=(1,), domain=MICROSOFT)
def attention(
    g: Graph,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    node: Node,
) -> list[Tensor | None]:
    require(not do_rotary, "do_rotary is not supported")
    require(not past_present_share_buffer and past_length is None, "a past of fixed size is not supported")
    require(
        (x.rank, weights.rank) == (3, 2), f"its input and weights have ranks {x.rank} and {weights.rank}, not 3 and 2"
    )
    require(len(qkv_hidden_sizes) in (0, 3), f"qkv_hidden_sizes has {len(qkv_hidden_sizes)} elements, not 3")
    if mask is not None and mask.rank == 1:
        g.verify(g.slice(mask, 0, 0, x.shape[0]) < 0, "a sequence in mask_index has a negative length")
    projected = _biased(g, g.contract(x, weights), bias)
    parts = core.split(g, projected, 2, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    q, k, v = (core.split_heads(g, part, num_heads) for part in parts)
    earlier: Dim = 0
    if past is not None:
        require(past.rank == 5, f"its past has rank {past.rank}; it must be 5")
        past_key, past_value = (g.reshape(half, past.shape[1:]) for half in core.split(g, past, 0, [1, 1]))
        k, v, earlier = g.concat([past_key, k], LENGTH), g.concat([past_value, v], LENGTH), past_key.shape[LENGTH]
    scores_bias = bias_of_scores(g, q, k, mask, attention_bias, mask_filter_value, earlier if unidirectional else None)
    y, _ = core.attend(g, q, k, v, scale=scale or None, bias=scores_bias)
    present = g.concat([common.unsqueeze(g, half, 0) for half in (k, v)], 0) if node.wants(1) else None
    return [core.merge_heads(g, y), present]


@lowers("MultiHeadAttention", versions=(1,), domain=MICROSOFT)
def multi_head_attention(
    g: Graph,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    node: Node,
) -> list[Tensor | None]:
    if k is None or v is None:
        raise Declined("its queries, keys and values are packed; they must be separate inputs")
    require(past_length is None and cache_indirection is None, "a past of fixed size is not supported")
    require(q.rank == 3 and k.rank == v.rank in (3, 4), f"its inputs have ranks {q.rank}, {k.rank} and {v.rank}")
    require((past_key is None) == (past_value is None), "it needs past keys and past values, or neither")
    has_present = node.wants(1) and node.wants(2)
    require(has_present or not (node.wants(1) or node.wants(2)), "it has only one of its two present outputs")
    require(has_present or past_key is None, "it has a past but no present outputs")
    is_split = k.rank == 4
    require(not (is_split and has_present), "it has present outputs, but its keys are already split into heads")
    widths = [q.shape[2], q.shape[2], num_heads * v.shape[3] if is_split else v.shape[2]]
    biases = [None] * 3 if bias is None else core.split(g, g.with_shape(bias, [dims.total(widths)]), 0, widths)
    q = core.split_heads(g, _biased(g, q, biases[0]), num_heads)
    if is_split:  # they come from a cache, which holds them with their bias
        k = g.with_shape(k, q.shape[:2] + k.shape[2:])
    else:
        k, v = (core.split_heads(g, _biased(g, x, own), num_heads) for x, own in zip((k, v), biases[1:], strict=True))
    earlier: Dim = 0
    if past_key is not None and past_value is not None:
        k, v, earlier = g.concat([past_key, k], LENGTH), g.concat([past_value, v], LENGTH), past_key.shape[LENGTH]
    scores_bias = bias_of_scores(g, q, k, mask, attention_bias, mask_filter_value, earlier if unidirectional else None)
    show = Stage.MASKED if node.wants(3) else None
    y, scores = core.attend(g, q, k, v, scale=scale or None, bias=scores_bias, show=show)
    return [core.merge_heads(g, y), k, v, scores]


def _biased(g: Graph, x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + g.with_shape(bias, x.shape[-1:])


def bias_of_scores(
    g: Graph, q: Tensor, k: Tensor, mask: Tensor | None, extra: Tensor | None, penalty: float, causal_from: Dim | None
) -> Tensor | None:
    """Everything that is added to the scores. `causal_from` is the position of the first query."""
    batch, heads, queries, _ = q.shape
    keys = k.shape[LENGTH]
    bias = None if mask is None else core.as_bias(g, _visible(g, mask, batch, queries, keys), penalty, q)
    if causal_from is not None:
        query = g.iota(queries, QUERIES, 4)
        inside = g.iota(keys, KEYS, 4) <= query + causal_from
        if keys != queries + causal_from:  # the last query sees every key, even in cross attention
            inside = inside | g.equal(query, queries - 1)
        lowest = float(np.finfo(q.dtype).min)
        bias = core.as_bias(g, inside, lowest, q) if bias is None else g.where(inside, bias, lowest)
    if extra is None:
        return bias
    extra = core.as_mask(g, g.with_shape(extra, (*extra.shape[:2], queries, keys)), (batch, heads, queries, keys))
    return extra if bias is None else extra + bias


def _visible(g: Graph, mask: Tensor, batch: Dim, queries: Dim, keys: Dim) -> Tensor:
    require(mask.rank in (1, 2, 3), f"its mask has rank {mask.rank}; it must be 1, 2 or 3")
    if mask.rank == 3:
        return common.unsqueeze(g, g.with_shape(mask, (batch, queries, keys)) > 0, 1)
    if mask.rank == 2:
        if mask.shape[1] != 1 and g.assume(dims.all_of(*map(dims.equal, mask.shape, (batch, keys)))):
            return common.unsqueeze(g, g.with_shape(mask, (batch, keys)) > 0, 1, 2)
        is_column = g.equal(g.tensor(mask.shape[1], I64), 1)  # such a mask is ignored
        return common.unsqueeze(g, (g.broadcast(mask, (batch, keys)) > 0) | is_column, 1, 2)
    # Where each sequence ends. Next come either their starts, or offsets that only GPU kernels read.
    size = mask.shape[0]
    fits = dims.any_of(*(dims.equal(size, known) for known in (batch, 2 * batch, 3 * batch + 2)))
    g.check(fits, "a mask of size {} does not fit {} sequences", size, batch)
    ends, starts = (common.along(g, g.cast(g.slice(mask, 0, at, batch), I64), BATCH, 4) for at in (0, size - batch))
    key = g.iota(keys, KEYS, 4)
    return key < ends if size == batch else (key < ends) & (key >= starts * dims.equal(size, 2 * batch))
