import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, normal, our_session, parse

pytestmark = pytest.mark.usefixtures("each_backend")


def normals(rng, **shapes):
    return {name: normal(rng, *shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("opset", [23, 25])
def test_rows_without_a_visible_key_are_zero_but_nan_inputs_show(rng, opset):
    model = parse(
        """g (float[B, 4, S, 8] q, float[B, 2, T, 8] k, float[B, 2, T, 5] v, bool[B, 1, S, T] keep, float[S, T] add)
            => (float[] a, float[] b, float[] c, float[] weights) {
            a = Attention(q, k, v, keep)
            b = Attention<is_causal = 1, softcap = 2.0>(q, k, v, add)
            c, "", "", weights = Attention<qk_matmul_output_mode = 3>(q, k, v, add)
        }""",
        opset,
    )
    feed = normals(rng, q=(2, 4, 5, 8), k=(2, 2, 7, 8), v=(2, 2, 7, 5), add=(5, 7))
    feed["keep"] = rng.random((2, 1, 5, 7)) < 0.7
    feed["keep"][0, 0, 1] = False
    feed["add"][0, 0] = feed["add"][1] = -np.inf
    feed["add"][2] = np.finfo(np.float32).min
    poisoned = feed | {"q": feed["q"].copy()}
    poisoned["q"][0, 0, 1::2, 0] = np.nan

    assert_matches_reference(model, feed, poisoned)


def test_attention_joins_its_past_and_shows_each_stage(rng):
    stages = "\n".join(
        f"""y{mode}, k{mode}, v{mode}, s{mode} = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1,
            softcap = 3.0, qk_matmul_output_mode = {mode}>(q, k, v, add, pk, pv)"""
        for mode in range(4)
    )
    model = parse(
        f"""g (float[B, S, 16] q, float[B, L, 8] k, float[B, L, 6] v, float[4, S, T] add, float[B, 2, P, 4] pk,
               float[B, 2, P, 3] pv)
            => (float[] y0, float[] k0, float[] v0, float[] s0, float[] s1, float[] s2, float[] s3) {{ {stages} }}""",
        24,
    )

    def feed(b, s, n, p):
        return normals(rng, q=(b, s, 16), k=(b, n, 8), v=(b, n, 6), add=(4, s, p + n), pk=(b, 2, p, 4), pv=(b, 2, p, 3))

    assert_matches_reference(
        model, feed(2, 3, 3, 0), feed(1, 1, 1, 9), feed(2, 3, 5, 2), feed(1, 1, 3, 0), feed(1, 1, 3, 2)
    )


@pytest.mark.parametrize("opset", [24, 25])
def test_key_counts_hide_padding_and_shift_the_diagonal(rng, opset):
    model = parse(
        """g (float[B, 2, S, 4] q, float[B, 2, T, 4] k, int64[B] n) => (float[] a, float[] b) {
            a = Attention(q, k, k, "", "", "", n)
            b = Attention<is_causal = 1>(q, k, k, "", "", "", n)
        }""",
        opset,
    )
    counts = {"n": np.array([0, 2, 6])}

    assert_matches_reference(model, *(normals(rng, q=(3, 2, s, 4), k=(3, 2, 6, 4)) | counts for s in (1, 4)))


def test_windows_and_short_masks_hide_keys(rng):
    model = parse(
        """g (float[1, 2, S, 4] q, float[1, 1, T, 4] k, float[S, M] add) => (float[] a, float[] b) {
            a = Attention<left_window_size = 1, right_window_size = 2>(q, k, k)
            b = Attention<is_causal = 1, left_window_size = 2>(q, k, k, add)
        }""",
        25,
    )

    assert_matches_reference(model, *(normals(rng, q=(1, 2, 8, 4), k=(1, 1, 5, 4), add=(8, m)) for m in (5, 3, 1)))


@given(st.data())
def test_any_attention_matches(data):
    rng = np.random.default_rng(0)
    batch, kv_heads, group, queries, keys, width = (data.draw(st.integers(1, most)) for most in (2, 2, 3, 19, 35, 9))
    name, dtype = data.draw(st.sampled_from([("float", np.float32), ("float16", np.float16)]))
    outer = [data.draw(st.sampled_from([1, size])) for size in (batch, kv_heads * group)]
    keep = rng.random([*outer[data.draw(st.integers(0, 2)) :], queries, keys]) < 0.6
    model = parse(
        f"""g ({name}[B, H, S, D] q, {name}[B, G, T, D] k, bool[{", ".join("?" * keep.ndim)}] keep) => ({name}[] y) {{
            y = Attention<is_causal = {data.draw(st.integers(0, 1))}>(q, k, k, keep)
        }}""",
        data.draw(st.sampled_from([23, 24])),
    )
    q, k = normal(rng, batch, kv_heads * group, queries, width), normal(rng, batch, kv_heads, keys, width)

    tolerance = (1e-2, 1e-2) if dtype == np.float16 else None  # the CPU provider rounds the scores too
    assert_matches_reference(model, q=q.astype(dtype), k=k.astype(dtype), keep=keep, tolerance=tolerance)


def test_rotary_embeddings_turn_whole_and_partial_heads(rng):
    model = parse(
        """g (float[B, S, 16] x, float[B, 2, S, 8] split, int64[B, S] at, int64[1] first, float[B, S, 4] own)
            => (float[] a, float[] b, float[] c, float[] d, float[] e, float[] f) {
            a = RotaryEmbedding<num_heads = 2>(x, cos, sin, at)
            b = RotaryEmbedding<interleaved = 1>(split, own, own)
            c = RotaryEmbedding<num_heads = 1, rotary_embedding_dim = 8>(x, cos, sin, at)
            d = com.microsoft.RotaryEmbedding<scale = 2.0>(x, first, cos, sin)
            e = com.microsoft.RotaryEmbedding<interleaved = 1>(split, at, cos, sin)
            f = com.microsoft.RotaryEmbedding<interleaved = 1, num_heads = 1, rotary_embedding_dim = 8>(x, at, cos, sin)
        }""",
        23,
        **normals(rng, cos=(9, 4), sin=(9, 4)),
    )

    def feed(b, s):
        positions = {"at": rng.integers(0, 9, (b, s)), "first": np.array([3])}
        return normals(rng, x=(b, s, 16), split=(b, 2, s, 8), own=(b, s, 4)) | positions

    assert_matches_reference(model, feed(2, 5), feed(1, 1))


def test_a_partial_rotation_takes_tables_for_a_whole_head(rng):
    rotary = "com.microsoft.RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 8>"
    model = parse(
        f"""g (float[B, S, 32] x, int64[B, S] at, float[M, W] table) => (float[] a, float[] b) {{
            a = {rotary}(x, at, table, table)
            b = {rotary}(x, at, cos, sin)
        }}""",
        **normals(rng, cos=(9, 8), sin=(9, 8)),
    )
    feeds = [normals(rng, x=(2, 3, 32), table=(9, width)) | {"at": rng.integers(0, 9, (2, 3))} for width in (4, 8)]

    assert_matches_reference(model, *feeds)


def test_a_position_outside_the_rotary_cache_fails(rng):
    session = our_session(
        parse(
            "g (float[1, 1, S, 4] x, int64[1, S] at) => (float[] y) { [turn] y = RotaryEmbedding(x, c, c, at) }",
            23,
            c=normal(rng, 3, 2),
        )
    )

    with pytest.raises(Exception, match=r"turn.*outside"):
        session.run(None, {"x": normal(rng, 1, 1, 2, 4), "at": np.array([[0, 3]])})
    session.run(None, {"x": normal(rng, 1, 1, 2, 4), "at": np.array([[0, 2]])})


@pytest.mark.parametrize("operator", ["LinearAttention", "com.microsoft.LinearAttention"])
def test_linear_attention_follows_each_update_rule(rng, operator):
    heads = "q_num_heads = 4, kv_num_heads = 2"
    model = parse(
        f"""g (float[B, T, 12] q, float[B, T, 6] k, float[B, T, 10] v, float[B, 2, 3, 5] past, float[B, T, 2] each,
               float[B, T, 1] all)
            => (float[] a, float[] sa, float[] b, float[] c, float[] d, float[] sd) {{
            a, sa = {operator}<{heads}, update_rule = "linear", scale = 0.5>(q, k, v)
            b, sb = {operator}<{heads}, update_rule = "gated">(q, k, v, past, k)
            c, sc = {operator}<{heads}, update_rule = "delta">(q, k, v, past, "", all)
            d, sd = {operator}<{heads}>(q, k, v, past, each, each)
        }}""",
        27,
    )

    def feed(b, t):
        return normals(rng, q=(b, t, 12), k=(b, t, 6), v=(b, t, 10), past=(b, 2, 3, 5), each=(b, t, 2), all=(b, t, 1))

    assert_matches_reference(model, feed(2, 3), feed(1, 1), tolerance=(1e-4, 1e-4))


@pytest.mark.parametrize(("declared", "widths"), [("6", [6]), ("W", [12, 6, 3])])
def test_heads_of_linear_attention_share_keys_and_queries(rng, declared, widths):
    model = parse(
        f"""g (float[B, T, 6] q, float[B, T, {declared}] k, float[B, T, 20] v, float[B, T, 4] each)
            => (float[] y, float[] state) {{
            y, state = com.microsoft.LinearAttention<q_num_heads = 2, kv_num_heads = 4>(q, k, v, "", each, each)
        }}"""
    )
    feeds = [normals(rng, q=(2, 3, 6), k=(2, 3, width), v=(2, 3, 20), each=(2, 3, 4)) for width in widths]

    assert_matches_reference(model, *feeds, tolerance=(1e-4, 1e-4))
