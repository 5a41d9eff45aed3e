"""Rotary position embeddings."""

from __future__ import annotations

from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common
from ortkiln.operators.attention import core
from ortkiln.operators.attention.core import BATCH, LENGTH
from ortkiln.operators.rule import MICROSOFT, Family

lowers = Family()


def look_up(g: Graph, cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of two `[positions, pairs]` tables."""
    require(cos.rank == 2, f"its cosine cache has rank {cos.rank}; it must be 2")
    g.verify((positions < 0) | (positions >= cos.shape[0]), "a position lies outside the cosine and sine caches")
    return common.take(g, cos, positions, 0), common.take(g, g.with_shape(sin, cos.shape), positions, 0)


def with_short_rows(g: Graph, table: Tensor, width: Dim) -> Tensor:
    """The CPU provider steps through a matrix by the `width` that it needs, even if the rows are longer."""
    rows, own = table.shape
    if own == width:
        return table
    return g.reshape(g.slice(g.reshape(table, [table.size]), 0, 0, rows * width), (rows, width))


def rotate(g: Graph, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    """Turns the first pairs of features in each head of `x`, by angles of shape `[batch or 1, length, pairs]`."""
    *outer, width = x.shape
    pairs = cos.shape[-1]
    # With the two members of a pair on an axis of their own, the partner is a reversed view and nothing is joined.
    members, layout = (4, (pairs, 2)) if interleaved else (3, (2, pairs))
    paired = g.reshape(g.slice(x, 3, 0, 2 * pairs), (*outer, *layout))
    cos, sin = (common.unsqueeze(g, table, 1, members) for table in (cos, sin))
    signs = common.along(g, g.constant([-1, 1], x.dtype), members, 5)
    turned = paired * cos + g.slice(paired, members, 1, 2, -1) * (sin * signs)
    return g.concat([g.reshape(turned, (*outer, 2 * pairs)), g.slice(x, 3, 2 * pairs, width - 2 * pairs)], 3)


def _embed(g: Graph, x: Tensor, cos: Tensor, sin: Tensor, heads: Dim, rotated: int, interleaved: int) -> Tensor:
    split = x if x.rank == 4 else core.split_heads(g, x, heads)
    turning = rotated or split.shape[-1]
    g.check(dims.equal(2 * cos.shape[-1], turning), "{} angles cannot turn {} features", cos.shape[-1], turning)
    y = rotate(g, split, cos, sin, interleaved=bool(interleaved))
    return y if x.rank == 4 else core.merge_heads(g, y)


def _tokens(x: Tensor) -> tuple[Dim, Dim]:
    require(x.rank in (3, 4), f"its input has rank {x.rank}; it must be 3 or 4")
    return x.shape[BATCH], x.shape[LENGTH if x.rank == 4 else 1]


@lowers("RotaryEmbedding", versions=(23,))
def rotary_embedding(
    g: Graph,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if positions is None:
        cos, sin = (g.with_shape(table, _tokens(x) + cos.shape[-1:]) for table in (cos, sin))
    else:
        cos, sin = look_up(g, cos, sin, g.with_shape(positions, _tokens(x)))
    return _embed(g, x, cos, sin, num_heads, rotary_embedding_dim, interleaved)


@lowers("RotaryEmbedding", versions=(1,), domain=MICROSOFT)
def microsoft_rotary_embedding(
    g: Graph,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # the CPU provider ignores it
) -> Tensor:
    require(not is_packed_batching, "packed batching is not supported")
    batch, length = _tokens(x)
    if positions.rank < 2:  # that of the first token
        positions = g.reshape(positions, ()) + g.iota(length, 1, 2)
    else:
        positions = g.with_shape(positions, (batch, length))
    if rotary_embedding_dim and cos.rank == 2:  # The tables may be as wide as for a whole head.
        pairs, width = rotary_embedding_dim // 2, cos.shape[1]
        head = x.shape[-1] if x.rank == 4 else core.divided(g, x.shape[-1], num_heads, "features")
        fits = dims.any_of(dims.equal(width, pairs), dims.equal(width, head // 2))
        g.check(fits, "{} angles cannot turn {} features of {}", width, rotary_embedding_dim, head)
        cos, sin = (with_short_rows(g, table, pairs) for table in (cos, g.with_shape(sin, cos.shape)))
    cos, sin = look_up(g, cos, sin, positions)
    heads = num_heads if rotary_embedding_dim else x.shape[-1] // (2 * cos.shape[-1])
    return _embed(g, x, cos, sin, heads, rotary_embedding_dim, interleaved)
