"""Scaled dot-product attention, in the form that is fused into one kernel.

Queries, keys and values are `[batch, heads, length, width]`. Masks broadcast to `[batch, heads, queries, keys]`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum

from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common

BATCH, HEADS, QUERIES, KEYS = range(4)  # the axes of the scores
LENGTH = 2  # the axis of the tokens in queries, keys and values


class Stage(IntEnum):
    """The steps from scores to weights, numbered as by ONNX's `qk_matmul_output_mode`."""

    SCALED = 0
    CAPPED = 1
    MASKED = 2
    WEIGHTS = 3


def divided(g: Graph, size: Dim, parts: Dim, what: str) -> Dim:
    share = size // parts
    exact = dims.all_of(dims.less(0, parts), dims.equal(share * parts, size))
    g.check(exact, f"{{}} {what} do not divide among {{}} heads", size, parts)
    return share


def split_heads(g: Graph, x: Tensor, heads: Dim) -> Tensor:
    """From `[batch, length, heads * width]`."""
    require(x.rank == 3, f"an input has rank {x.rank} where rank 3 is needed")
    batch, length, hidden = x.shape
    return g.transpose(g.reshape(x, (batch, length, heads, divided(g, hidden, heads, "features"))), [0, 2, 1, 3])


def merge_heads(g: Graph, x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return g.reshape(g.transpose(x, [0, 2, 1, 3]), (batch, length, heads * width))


def split(g: Graph, x: Tensor, axis: int, sizes: Sequence[Dim]) -> list[Tensor]:
    x = g.with_shape(x, replaced(x.shape, axis, dims.total(sizes)))
    return [g.slice(x, axis, dims.total(sizes[:part]), size) for part, size in enumerate(sizes)]


def as_mask(g: Graph, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x` with the rank of `shape`, and each size either statically 1 or that of `shape`."""
    require(x.rank <= len(shape), f"a mask has rank {x.rank}; it must be at most {len(shape)}")
    padded = (1,) * (len(shape) - x.rank) + x.shape
    return g.broadcast(x, [1 if own == 1 else size for own, size in zip(padded, shape, strict=True)])


def as_bias(g: Graph, visible: Tensor, hidden: float, like: Tensor) -> Tensor:
    """What to add to the scores for a bool mask."""
    return g.where(visible, g.constant(0, like.dtype), hidden)


def inverse_root(g: Graph, q: Tensor) -> Tensor:
    """The default scale."""
    return 1 / g.apply(ops.SQRT, g.tensor(q.shape[-1], q.dtype))


def attend(
    g: Graph,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    bias: Tensor | None = None,
    visible: Tensor | None = None,
    hidden: float = -math.inf,
    sink: Tensor | None = None,
    show: Stage | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The result, and the scores at stage `show`. Adjacent query heads may share a head of the keys and values.

    Scores are scaled and capped, take in `bias`, and become `hidden` where they are not `visible`.
    `sink` is the score of one more key, whose value is zero.
    """
    batch, heads, queries, width = q.shape
    _, kv_heads, keys, _ = k.shape
    k = g.with_shape(k, (batch, kv_heads, keys, width))
    v = g.with_shape(v, (batch, kv_heads, keys, v.shape[-1]))
    shape = (batch, heads, queries, keys)
    group = 1 if heads == kv_heads else divided(g, heads, kv_heads, "query heads")
    outer = (batch, heads) if group == 1 else (batch, kv_heads, group)

    def extended(x: Tensor, axis: int) -> Tensor:
        return x if sink is None else g.pad(x, [0] * 4, replaced([0] * 4, axis, 1))

    def grouped(x: Tensor) -> Tensor:
        split = (1,) * (len(outer) - 1) if x.shape[HEADS] == 1 else outer[1:]
        return g.reshape(x, (x.shape[BATCH], *split, *x.shape[2:]))

    def shared(x: Tensor) -> Tensor:
        x = extended(x, LENGTH)
        return g.broadcast(x if group == 1 else common.unsqueeze(g, x, 2), outer + x.shape[2:])

    def mask(x: Tensor) -> Tensor:
        x = as_mask(g, x, shape)
        return grouped(x if x.shape[KEYS] == 1 else extended(x, KEYS))

    products = g.contract(grouped(q), g.move_axis(shared(k), -1, -2), batch=len(outer))
    scaled = products * (inverse_root(g, q) if scale is None else scale)
    capped = g.apply(ops.TANH, scaled / softcap) * softcap if softcap > 0 else scaled
    masked = capped if bias is None else capped + mask(bias)
    if visible is not None:
        masked = g.where(mask(visible), masked, hidden)
    if sink is not None:
        masked = g.where(grouped(g.iota(keys + 1, KEYS, 4) < keys), masked, mask(sink))
    weights = fused.softmax(g, masked)
    y = g.reshape(g.contract(weights, shared(v), batch=len(outer)), (batch, heads, queries, v.shape[-1]))
    return y, None if show is None else g.reshape((scaled, capped, masked, weights)[show], shape)
