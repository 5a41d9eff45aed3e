"""GroupQueryAttention of `com.microsoft`, which ONNX Runtime GenAI's model builder emits."""

from __future__ import annotations

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import I32, I64, Declined, Tensor, require
from ortkiln.graph.dims import Dim, Poly
from ortkiln.graph.source import ElementType
from ortkiln.operators import common
from ortkiln.operators.arguments import expect
from ortkiln.operators.attention import core, rotary
from ortkiln.operators.attention.core import BATCH, HEADS, KEYS, LENGTH, QUERIES
from ortkiln.operators.rule import MICROSOFT, Family, Node

lowers = Family()


@lowers("GroupQueryAttention", versions=(1,), domain=MICROSOFT)
def group_query_attention(
    g: Graph,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *further: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    node: Node,
) -> list[Tensor]:
    """A float32 cache bound to both past and present is updated in place, if the total length follows from shapes.

    Keys and values of length 0 borrow the past, which then holds the new tokens too.
    """
    require(k_quant_type == v_quant_type == "NONE" and not kv_cache_bit_width, "a quantized cache is not supported")
    require(not further, "cache scales, weights that normalize queries and keys, and query_seqlens are not supported")
    require(not sliding_window_cache, "sliding_window_cache is not supported")
    require(not qk_output, "qk_output is not supported")
    require(causal or local_window_size < 0, "it has a local window but is not causal")
    require((past_key is None) == (past_value is None), "it needs past keys and past values, or neither")
    require(total_length.size == 1, "total_sequence_length must be one number")
    q, k, v = _heads(g, q, k, v, num_heads, kv_num_heads)
    batch, _, length, _ = q.shape
    [total], added = g.sizes(total_length), k.shape[LENGTH]
    capacity = _capacity(g, past_key, length, added, total)

    # A prompt starts at 0 and may be padded on the right. Otherwise the new tokens end each sequence.
    is_prompt = dims.equal(total, length)
    counts = g.cast(g.reshape(last_positions, (batch, 1, 1, 1)), I64) + 1
    starts = (counts - length) * (1 - is_prompt)
    is_wrong = (counts < 1) | (counts > capacity) | (starts < 0)
    g.verify(is_wrong, "seqlens_k is out of range")
    positions = starts + g.iota(length, QUERIES, 4)

    if do_rotary:
        if cos is None or sin is None:
            raise Declined("it has do_rotary but no cosine and sine caches")
        angles = rotary.look_up(g, cos, sin, _rotary_positions(g, positions, position_ids, is_prompt))
        q = rotary.rotate(g, q, *angles, interleaved=bool(rotary_interleaved))
        if added != 0:
            k = rotary.rotate(g, k, *(g.slice(x, 1, 0, added) for x in angles), interleaved=bool(rotary_interleaved))

    if added == 0 and past_key is not None and past_value is not None:
        keys, slack = _extents(g, counts, starts, length, capacity)
        pasts = [_fitted(g, past, k) for past in (past_key, past_value)]
        present = [g.where(g.iota(past.shape[LENGTH], LENGTH, 4) < counts, past, 0) for past in pasts]
        # Hidden keys do no harm, but hidden values must be cleared, unless the layer that lends them has done so.
        is_cleared = past_value.op is ops.SCATTER and past_value.args[1].shape[LENGTH] == length + slack
        caches = pasts if batch == 1 or (is_cleared and isinstance(slack, Poly)) else [pasts[0], present[1]]
    else:
        held = starts if added == length else g.where(g.equal(g.tensor(added, I64), 0), counts, starts)
        keys, slack = _extents(g, counts, held, added, capacity)
        # The run goes on after a wrong length, and must not overwrite that sequence's past.
        held = g.where(is_wrong, g.tensor(capacity, I64), held)
        pairs = ((past_key, k), (past_value, v))
        caches = present = [_updated(g, past, new, held, capacity, slack) for past, new in pairs]
    if bias is not None:
        require(bias.rank == 4, f"its attention bias has rank {bias.rank}; it must be 4")
        bias = g.slice(g.with_shape(bias, (*bias.shape[:2], length, total)), KEYS, 0, keys)
    sink = g.constant(0, q.dtype) if smooth_softmax == 1 else None
    if head_sink is not None:
        sink = common.along(g, g.with_shape(head_sink, [num_heads]), HEADS, 4)
    ends = g.minimum(positions + 1, counts) if causal else counts
    # Over padding, the window slides on in the CPU provider's flash kernel. Its other kernel stops the window.
    is_flash = node.input_types[0] == ElementType.FLOAT and softcap == 0 and sink is None
    window_starts = (positions + 1 if is_flash else ends) - local_window_size
    # Positions are int32 in `seqlens_k`, and a vector holds twice as many of those.
    key = g.cast(g.iota(keys, KEYS, 4), I32)
    visible = key <= g.cast(ends - 1, I32)
    if local_window_size >= 0:
        visible &= key >= g.cast(g.maximum(window_starts, 0), I32)
    k, v = (g.slice(cache, LENGTH, 0, keys) for cache in caches)
    y, _ = core.attend(g, q, k, v, scale=scale or None, softcap=softcap, bias=bias, visible=visible, sink=sink)
    if local_window_size >= 0:
        y = g.where(window_starts < ends, y, 0)
    return [core.merge_heads(g, y), *present]


def _heads(g: Graph, q: Tensor, k: Tensor | None, v: Tensor | None, heads: int, kv_heads: int) -> list[Tensor]:
    if k is None or v is None:
        require(k is v, "it needs keys and values, or neither")
        return core.split(g, core.split_heads(g, q, heads + 2 * kv_heads), HEADS, [heads, kv_heads, kv_heads])
    q = core.split_heads(g, q, heads)
    k, v = (core.split_heads(g, x, kv_heads) for x in (k, v))
    batch, _, length, width = q.shape
    added = k.shape[LENGTH]
    if added != 0 and expect(g, dims.equal(added, length)):
        added = length
    fits = dims.any_of(dims.equal(added, length), dims.equal(added, 0))
    g.check(fits, "it has {} new keys for {} queries; it needs as many, or none", added, length)
    return [q, *(g.with_shape(x, (batch, kv_heads, added, width)) for x in (k, v))]


def _capacity(g: Graph, past: Tensor | None, length: Dim, added: Dim, total: Dim) -> Dim:
    """The length of the present cache, which either grows by the new tokens or is a buffer of fixed size."""
    require(past is None or past.rank == 4, "its past must have rank 4")
    held = 0 if past is None else past.shape[LENGTH]
    fits = dims.any_of(dims.equal(total, held + added), dims.at_most(total, held))
    valid = dims.all_of(fits, dims.less(0, length), dims.at_most(length, total))
    g.check(valid, "total_sequence_length {} does not fit {} new tokens and a past of {}", total, added, held)
    return held if added == 0 else dims.maximum(held, total)


def _extents(g: Graph, counts: Tensor, starts: Tensor, added: Dim, capacity: Dim) -> list[Dim]:
    """The length of the longest sequence, and by how much the shortest ends before it. All layers share this one wait.

    A buffer of fixed size may be far longer than the sequences in it. What it holds after a shorter sequence gets no
    weight, but it must be cleared, as it may be NaN.
    """
    longest = g.reduce(ops.MAX, counts, [BATCH])
    lengths = g.concat([longest, longest - added - g.reduce(ops.MIN, starts, [BATCH])], BATCH)
    return [dims.minimum(size, capacity) for size in g.sizes(g.maximum(lengths, 0), low=0, high=2**33)]


def _rotary_positions(g: Graph, positions: Tensor, given: Tensor | None, is_prompt: Dim) -> Tensor:
    batch, _, length, _ = positions.shape
    if given is None:
        return g.reshape(positions, (batch, length))
    require(given.rank == 2, f"its position ids have rank {given.rank}; it must be 2")
    given = g.with_shape(given, (batch, given.shape[1]))
    g.check(dims.at_most(length, given.shape[1]), "it has {} position ids for {} tokens", given.shape[1], length)
    given = rotary.with_short_rows(g, given, length)
    # In a prompt, the CPU provider counts on from the very first id.
    counted = g.slice(g.slice(given, 0, 0, 1), 1, 0, 1) + g.iota(length, 1, 2)
    return g.where(g.equal(g.tensor(is_prompt, I64), 1), counted, given)


def _updated(g: Graph, past: Tensor | None, new: Tensor, starts: Tensor, capacity: Dim, slack: Dim) -> Tensor:
    """Each sequence's past up to its start, then the new tokens, then zeros. In place, only `slack` zeros follow."""
    shape = replaced(new.shape, LENGTH, capacity)
    new = g.pad(new, [0] * 4, replaced([0] * 4, LENGTH, slack))
    indices = [g.iota(size, axis, 4) for axis, size in enumerate(new.shape)]
    indices[LENGTH] += starts
    if past is None:
        return g.scatter(g.full(shape, 0, new.dtype), indices, new)
    return g.update(_fitted(g, past, new), g.iota(capacity, LENGTH, 4) < starts, shape, indices, new)


def _fitted(g: Graph, past: Tensor, new: Tensor) -> Tensor:
    require(past.rank == 4 and past.dtype == new.dtype, "its past must have the rank and the type of its keys")
    return g.with_shape(past, replaced(new.shape, LENGTH, past.shape[LENGTH]))
