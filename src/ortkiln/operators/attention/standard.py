"""ONNX's Attention."""

from __future__ import annotations

import math

import numpy as np

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import BOOL, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.graph.source import ElementType
from ortkiln.operators import common
from ortkiln.operators.attention import core
from ortkiln.operators.attention.core import BATCH, HEADS, KEYS, LENGTH, QUERIES, Stage
from ortkiln.operators.rule import Family, Node

lowers = Family()


@lowers("Attention", versions=(23, 24, 25))
def attention(
    g: Graph,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,  # a least precision: softmax never runs in less than float32
    left_window_size: int = -1,
    right_window_size: int = -1,
    node: Node,
) -> list[Tensor | None]:
    require(q.rank == k.rank == v.rank in (3, 4), f"its inputs have ranks {q.rank}, {k.rank} and {v.rank}, not 3 or 4")
    require(q.dtype == v.dtype, f"its queries are {q.dtype} and its values {v.dtype}; they must be of one type")
    require((past_key is None) == (past_value is None), "it needs past keys and past values, or neither")
    require(past_key is None or key_counts is None, "it has both a past and nonpad_kv_seqlen")
    require(qk_matmul_output_mode in range(len(Stage)), f"qk_matmul_output_mode {qk_matmul_output_mode} is unknown")
    require(scale is None or scale > 0, f"its scale is {scale}; it must be positive")
    require(softcap >= 0, f"its softcap is {softcap}; it must not be negative")
    is_merged = q.rank == 3
    if is_merged:
        q = core.split_heads(g, q, q_num_heads)
        k, v = (core.split_heads(g, x, kv_num_heads) for x in (k, v))
    queries, hidden = q.shape[LENGTH], _hidden_score(node)
    position = g.iota(queries, QUERIES, 4)
    if past_key is not None and past_value is not None:
        k, v = g.concat([past_key, k], LENGTH), g.concat([past_value, v], LENGTH)
        earlier = past_key.shape[LENGTH]
        if math.isfinite(hidden):  # in the kernels, a lone query after a past sees every key
            earlier = dims.select(dims.all_of(dims.equal(queries, 1), dims.less(0, earlier)), k.shape[LENGTH], earlier)
        position = position + earlier
    key, visible = g.iota(k.shape[LENGTH], KEYS, 4), None
    if key_counts is not None:
        counts = common.along(g, g.with_shape(key_counts, q.shape[:1]), BATCH, 4)
        if math.isfinite(hidden):
            g.verify((counts < 0) | (counts > k.shape[LENGTH]), "nonpad_kv_seqlen is out of range")
        position, visible = position + (counts - queries), key < counts

    bias = None
    if mask is not None:
        bias = _mask_bias(g, mask, q, k.shape[LENGTH], hidden, may_be_short=node.version >= 24)
    bounds = [key <= position] if is_causal else []
    if left_window_size >= 0:
        bounds.append(position - key <= left_window_size)
    if right_window_size >= 0:
        bounds.append(key - position <= right_window_size)
    for inside in bounds:
        bias = core.as_bias(g, inside, hidden, q) if bias is None else g.where(inside, bias, hidden)

    show = Stage(qk_matmul_output_mode) if node.wants(3) else None
    y, shown = core.attend(
        g, q, k, v, scale=scale, softcap=softcap, bias=bias, visible=visible, hidden=hidden, show=show
    )
    if mask is not None or visible is not None or left_window_size >= 0:
        # Rows without a visible key are told by the mask and not by their NaN, so that NaN in the inputs shows.
        is_hidden = g.constant(False) if bias is None else bias <= hidden
        is_blind = g.reduce(ops.MIN, is_hidden if visible is None else is_hidden | ~visible, [KEYS])
        y = g.where(is_blind, 0, y)
        if shown is not None and show == Stage.WEIGHTS:
            shown = g.where(is_blind, 0, shown)
    return [core.merge_heads(g, y) if is_merged else y, k, v, shown]


def _hidden_score(node: Node) -> float:
    """The CPU provider's kernels mask with the lowest finite number. Elsewhere it runs ONNX's definition."""
    element = node.input_types[0]
    if node.version < 25 and element in (ElementType.FLOAT, ElementType.FLOAT16):
        return float(np.finfo(element.storage).min)
    return -math.inf


def _mask_bias(g: Graph, mask: Tensor, q: Tensor, keys: Dim, hidden: float, *, may_be_short: bool) -> Tensor:
    require(mask.rank > 0, "its mask is a scalar")
    require(mask.dtype in (BOOL, q.dtype), f"its mask is {mask.dtype}; it must be bool or {q.dtype}")
    bias = core.as_bias(g, mask, hidden, q) if mask.dtype == BOOL else mask
    if may_be_short and (mask.shape[-1] == 1 or not g.assume(dims.equal(mask.shape[-1], keys))):
        zeros = [0] * mask.rank
        bias = g.pad(bias, zeros, replaced(zeros, mask.rank - 1, keys - mask.shape[-1]), hidden)
    return core.as_mask(g, bias, (q.shape[BATCH], q.shape[HEADS], q.shape[LENGTH], keys))
