import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, assert_same, cpu_session, declines, normal, our_session, parse

pytestmark = pytest.mark.usefixtures("each_backend")

# A hidden key has 10000 taken off its score, which leaves three decimals where a row has no other keys.
COARSE = (1e-2, 1e-2)


def normals(rng, **shapes):
    return {name: normal(rng, *shape) for name, shape in shapes.items()}


def flags(rng, *shape):
    """A mask whose first key is visible."""
    return np.int32((rng.random(shape) < 0.6) | (np.arange(shape[-1]) == 0))


def test_attention_reads_every_kind_of_mask(rng):
    model = parse(
        """g (float[B, S, 6] x, int32[B] ends, int32[C] spans, int32[B, S] keys, int32[B, S, S] pairs,
              float[1, 2, S, S] add) => (float[] a, float[] b, float[] c, float[] d, float[] e) {
            a = com.microsoft.Attention<num_heads = 2>(x, w, bias, ends)
            b = com.microsoft.Attention<num_heads = 2, scale = 0.2>(x, w, bias, spans)
            c = com.microsoft.Attention<num_heads = 2, unidirectional = 1, mask_filter_value = -2.0>(x, w, bias, keys)
            d = com.microsoft.Attention<num_heads = 2, unidirectional = 1, mask_filter_value = -2.0>(x, w, bias, pairs)
            e = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [10, 10, 4]>(x, w, bias, keys, "", add)
        }""",
        **normals(rng, w=(6, 24), bias=(24,)),
    )

    def feed(s, ends, starts):
        b = len(ends)
        masks = {"ends": np.int32(ends), "spans": np.int32(ends + starts), "keys": flags(rng, b, s)}
        return normals(rng, x=(b, s, 6), add=(1, 2, s, s)) | masks | {"pairs": flags(rng, b, s, s)}

    column = feed(3, [3, 2], [0, 0]) | {"keys": np.int32([[0], [1]])}
    offsets = feed(3, [3, 2], [0, 3, 6, 0, 3, 6])

    assert_matches_reference(model, feed(5, [5, 3, 2], [1, 0, 1]), feed(1, [1], [0]), column, offsets)


def test_attention_extends_its_past_and_treats_padding_rows_like_the_cpu(rng):
    model = parse(
        """g (float[B, S, 8] x, int32[B, T] keys, float[2, B, 2, P, 4] past) => (float[] y, float[] present) {
            y, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, bias, keys, past)
        }""",
        **normals(rng, w=(8, 24), bias=(24,)),
    )

    def feed(s, p):
        return normals(rng, x=(2, s, 8), past=(2, 2, 2, p, 4)) | {"keys": np.int32(np.arange(s + p) >= [[0], [2]])}

    assert_matches_reference(model, feed(4, 0), feed(1, 4), feed(3, 2), tolerance=COARSE)


def test_multi_head_attention_covers_cross_attention_and_caches(rng):
    model = parse(
        """g (float[B, S, 8] q, float[B, L, 8] k, float[B, L, 6] v, float[B, 2, P, 4] past, int32[B] ends,
              int32[B, T] keys, int32[B, S, L] pairs, float[B, 1, S, T] add)
            => (float[] a, float[] b, float[] c, float[] pk, float[] pv, float[] scores, float[] d, float[] e) {
            a = com.microsoft.MultiHeadAttention<num_heads = 2, scale = 0.3>(q, k, v, narrow, ends)
            b = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v)
            c, pk, pv, scores = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(
                q, k, k, bias, keys, add, past, past)
            d = com.microsoft.MultiHeadAttention<num_heads = 2>(q, past, past, bias)
            e = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v, "", pairs)
        }""",
        **normals(rng, bias=(24,), narrow=(22,)),
    )

    def feed(b, s, n, p):
        masks = {
            "ends": rng.integers(1, n + 1, b, np.int32),
            "keys": flags(rng, b, p + n),
            "pairs": flags(rng, b, s, n),
        }
        return normals(rng, q=(b, s, 8), k=(b, n, 8), v=(b, n, 6), past=(b, 2, p, 4), add=(b, 1, s, p + n)) | masks

    assert_matches_reference(model, feed(2, 3, 3, 2), feed(1, 1, 1, 5), feed(2, 1, 4, 1), feed(2, 3, 5, 1))


def decoder(rng, attributes="", extra_inputs="", extra_operands=""):
    return parse(
        f"""g (float[B, S, 128] qkv, float[B, 2, P, 16] pk, float[B, 2, P, 16] pv, int32[B] last, int32 total
               {extra_inputs}) => (float[] y, float[] keys, float[] values) {{
            [layer] y, keys, values = com.microsoft.GroupQueryAttention<
                num_heads = 4, kv_num_heads = 2, do_rotary = 1 {attributes}
            >(qkv, "", "", pk, pv, last, total, cos, sin {extra_operands})
        }}""",
        **normals(rng, cos=(40, 8), sin=(40, 8)),
    )


def step(rng, new, held, lengths):
    """`new` tokens and a past of size `held`, which bring the sequences to these lengths."""
    b = len(lengths)
    sizes = {"last": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}
    return normals(rng, qkv=(b, new, 128), pk=(b, 2, held, 16), pv=(b, 2, held, 16)) | sizes


def generation(rng):
    """A padded prompt, a token and a further prompt: with a cache that grows, and then with one of fixed size."""
    growing = [step(rng, 6, 0, [6, 2]), step(rng, 1, 6, [7, 3]), step(rng, 3, 7, [10])]
    return [*growing, step(rng, 6, 12, [6, 2]), step(rng, 1, 12, [7, 3]), step(rng, 3, 12, [10])]


@pytest.mark.parametrize(
    "attributes",
    ["", ", local_window_size = 3, softcap = 2.0, rotary_interleaved = 1", ", causal = 0, smooth_softmax = 1"],
)
def test_group_query_attention_generates(rng, attributes):
    assert_matches_reference(decoder(rng, attributes), *generation(rng))


def test_group_query_attention_takes_positions_a_bias_and_sinks(rng):
    model = decoder(rng, "", ", int64[B, N] at, float[B, 1, S, T] add, float[4] sink", ", at, add, sink")

    def extended(feed, spare):
        b, s, _ = feed["qkv"].shape
        at = rng.integers(0, 20, (b, s + spare))
        return feed | normals(rng, add=(b, 1, s, int(feed["total"])), sink=(4,)) | {"at": at}

    assert_matches_reference(model, *(extended(feed, spare) for feed in generation(rng) for spare in (0, 3)))


def test_a_layer_without_keys_borrows_a_cache_in_the_first_program(rng, monkeypatch):
    """One borrows from an earlier layer, and one from an input, which may hold anything after each sequence."""
    attention = "com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1"
    model = parse(
        f"""g (float[B, S, 128] qkv, float[B, 2, P, 16] pk, float[B, 2, P, 16] pv, int32[B] last, int32 total,
               float[B, 0, 32] none, float[B, 2, L, 16] lent) => (float[] y, float[] z, float[] kept) {{
            x, keys, values = {attention}>(qkv, "", "", pk, pv, last, total, cos, sin)
            y = {attention}, local_window_size = 3>(x, none, none, keys, values, last, total, cos, sin)
            z, kept, unused = {attention}>(x, none, none, lent, lent, last, total, cos, sin)
        }}""",
        **normals(rng, cos=(40, 8), sin=(40, 8)),
    )
    monkeypatch.delattr("ortkiln.runtime.general.build_variant")

    def extended(feed):
        lent = normal(rng, len(feed["last"]), 2, 11, 16)
        for row, last in zip(lent, feed["last"], strict=True):
            row[:, last + 1 :] = np.nan
        return feed | {"none": normal(rng, len(lent), 0, 32), "lent": lent}

    assert_matches_reference(model, *map(extended, generation(rng)), tolerance=(1e-4, 1e-4))


def test_a_layer_may_have_keys_in_one_run_and_borrow_in_the_next(rng):
    model = parse(
        """g (float[B, S, 32] q, float[B, K, 16] k, float[B, 1, P, 16] past, int32[B] last, int32 total)
            => (float[] y, float[] keys, float[] values) {
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1, do_rotary = 1>(
                q, k, k, past, past, last, total, cos, sin)
        }""",
        **normals(rng, cos=(9, 8), sin=(9, 8)),
    )

    def feed(queries, keys, lengths):
        b, sizes = len(lengths), {"last": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}
        return normals(rng, q=(b, queries, 32), k=(b, keys, 16), past=(b, 1, 6, 16)) | sizes

    feeds = feed(1, 1, [7, 3]), feed(1, 0, [6, 3]), feed(4, 0, [4, 2]), feed(2, 0, [5])
    assert_matches_reference(model, *feeds)
    with pytest.raises(Exception, match="2 new keys for 3 queries"):
        our_session(model).run(None, feed(3, 2, [5]))


def test_unused_cache_entries_do_not_matter_and_bad_lengths_fail(rng):
    model = decoder(rng)
    session, feed = our_session(model), step(rng, 1, 9, [5, 2])
    feed["pk"][:, :, 4:] = feed["pv"][:, :, 4:] = feed["pv"][1, :, 1:] = np.nan

    for wrong in ({"last": np.int32([9, 1])}, {"last": np.int32([-1, 1])}, {"total": np.array(11, np.int32)}):
        with pytest.raises(Exception, match="layer"):
            session.run(None, feed | wrong)
    assert_same(session.run(None, feed), cpu_session(model).run(None, feed))


def test_group_query_attention_declines_to_give_its_scores():
    model = parse("""g (float[1, S, 24] qkv, int32[1] last, int32 total) => (float[] y, float[] scores) {
        y, k, v, scores = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1, qk_output = 1>(
            qkv, "", "", "", "", last, total)
    }""")

    assert "qk_output" in declines(model)["GroupQueryAttention"]


@given(st.data())
def test_any_prompt_matches(data):
    rng = np.random.default_rng(0)
    kv_heads, group, length = (data.draw(st.integers(1, most)) for most in (3, 3, 20))
    width, window = data.draw(st.sampled_from([16, 32])), data.draw(st.sampled_from([-1, 1, 4]))
    last = np.int32(data.draw(st.lists(st.integers(0, length - 1), min_size=1, max_size=3)))
    hidden, kv_hidden = kv_heads * group * width, kv_heads * width
    model = parse(
        f"""g (float[B, S, {hidden}] q, float[B, S, {kv_hidden}] k, float[B, S, {kv_hidden}] v, int32[B] last,
               int32[1] total) => (float[] y, float[] keys, float[] values) {{
            y, keys, values = com.microsoft.GroupQueryAttention<
                num_heads = {kv_heads * group}, kv_num_heads = {kv_heads},
                local_window_size = {window}, do_rotary = {data.draw(st.integers(0, 1))}, scale = 0.1
            >(q, k, v, "", "", last, total, cos, sin)
        }}""",
        **normals(rng, cos=(20, 8), sin=(20, 8)),
    )
    tokens = len(last), length
    feed = normals(rng, q=(*tokens, hidden), k=(*tokens, kv_hidden), v=(*tokens, kv_hidden))

    assert_matches_reference(model, **feed, last=last, total=np.int32([length]))
