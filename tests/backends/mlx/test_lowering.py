"""That MLX's fast operators are used, and that its traps give no wrong answer."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from helpers import assert_matches_reference, cpu_session, declines, normal, our_session, parse


@pytest.mark.parametrize("is_gpu", [False, True])
def test_minilm_runs_whole_at_any_size_on_the_fast_operators(rng, mx, spy, pretend, is_gpu):
    pretend(is_gpu=is_gpu)
    attentions, norms = spy(mx.fast, "scaled_dot_product_attention"), spy(mx.fast, "layer_norm")
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ours, reference = our_session(path, optimize=True), cpu_session(path, optimize=True)

    for lengths in [(16,), (9, 5, 0)]:
        mask = (np.arange(lengths[0]) < np.array(lengths)[:, None]).astype(np.int64)
        feed = {"input_ids": rng.integers(1000, 30000, mask.shape), "attention_mask": mask, "token_type_ids": 0 * mask}
        np.testing.assert_allclose(ours.run(None, feed)[0], reference.run(None, feed)[0], rtol=0, atol=1e-4)

    assert (len(attentions), len(norms)) == (2 * 6, 2 * 13)
    assert all(gain is not None and bias is not None for _, gain, bias, _ in norms)


@pytest.mark.parametrize("group", [1, 2, 8])
@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 2, 1, 0]])
def test_convolutions_store_no_windows(rng, mx, spy, group, pads):
    convolutions = spy(mx, "conv_general")
    model = parse(
        f"""g (float[N, 8, H, W] x) => (float[N, 8, ?, ?] y) {{
            y = Conv<group={group}, pads={pads}, strides=[2, 1]>(x, w)
        }}""",
        w=normal(rng, 8, 8 // group, 3, 3),
    )

    assert_matches_reference(model, {"x": normal(rng, 2, 8, 7, 6)}, {"x": normal(rng, 1, 8, 4, 9)})

    assert len(convolutions) == 2


@pytest.mark.parametrize(("bits", "block"), [(4, 16), (4, 32), (8, 64), (4, 256)])
def test_quantized_weights_stay_packed_in_blocks_of_32_or_more(rng, mx, spy, bits, block):
    products, blocks = spy(mx, "quantized_matmul"), -(-300 // block)
    model = parse(
        f"""g (float[M, 300] x) => (float[M, 7] y) {{
            y = com.microsoft.MatMulNBits<K=300, N=7, bits={bits}, block_size={block}>(x, w, scales, zeros)
        }}""",
        w=rng.integers(0, 256, (7, blocks, block * bits // 8), np.uint8),
        scales=normal(rng, 7, blocks) / 2**bits,
        zeros=rng.integers(0, 256, (7, -(-blocks * bits // 8)), np.uint8),
    )

    assert_matches_reference(model, x=normal(rng, 3, 300), tolerance=(1e-4, 1e-4))

    assert len(products) == (block >= 32)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("gain", [1, 1.2])
def test_a_decoder_uses_rope_only_if_that_gives_its_tables(rng, mx, spy, interleaved, gain):
    rotations, attentions = spy(mx.fast, "rope"), spy(mx.fast, "scaled_dot_product_attention")
    angles = np.arange(4096, dtype=np.float32)[:, None] * (1 / 10_000 ** np.linspace(0, 1, 8, False, dtype=np.float32))
    model = parse(
        f"""g (float[B, L, 128] qkv, float[B, 2, P, 16] k, float[B, 2, P, 16] v, int32[B] last, int32 total)
        => (float[B, L, 64] y, float[B, 2, T, 16] keys, float[B, 2, T, 16] values) {{
            y, keys, values = com.microsoft.GroupQueryAttention<
                num_heads=4, kv_num_heads=2, do_rotary=1, rotary_interleaved={interleaved}
            >(qkv, "", "", k, v, last, total, cos, sin)
        }}""",
        cos=gain * np.cos(angles),
        sin=gain * np.sin(angles),
    )

    def feed(length, past, last):
        caches = {name: normal(rng, 2, 2, past, 16) for name in "kv"}
        total = np.array(past + length, np.int32)
        return {"qkv": normal(rng, 2, length, 128), **caches, "last": np.int32(last), "total": total}

    plan = assert_matches_reference(model, feed(5, 0, [4, 4]), feed(1, 4000, [4000, 4000]))

    assert plan.fusions["Rotary"] * 2 == len(rotations) == (4 if gain == 1 else 0)
    assert [k.shape[1] for _, k, _ in attentions] == [2, 2]


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("f4").min, -5])
@pytest.mark.parametrize("masking", ["Where(visible, scaled, hidden)", "Add(scaled, bias)"])
def test_a_query_that_sees_no_key_gets_what_the_model_computes(rng, hidden, masking):
    model = parse(
        f"""g (float[B, L, 8] q, float[B, 8, K] k, float[B, K, 8] v, bool[L, K] visible) => (float[B, L, 8] y) {{
            bias = Where(visible, zero, hidden)
            scores = MatMul(q, k)
            scaled = Div(scores, root)
            masked = {masking}
            weights = Softmax(masked)
            y = MatMul(weights, v)
        }}""",
        **{name: np.float32(value) for name, value in {"zero": 0, "hidden": hidden, "root": 3}.items()},
    )
    feed = {"q": normal(rng, 2, 3, 8), "k": normal(rng, 2, 8, 4), "v": normal(rng, 2, 4, 8)}

    plan = assert_matches_reference(model, **feed, visible=np.tri(3, 4, -1, bool))

    assert plan.fusions == {"Attention": 1}


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo("f4").min])
@pytest.mark.parametrize("biasing", ["Identity(scores)", "Add(scores, bias)"])
def test_a_hidden_key_may_hold_anything(rng, hidden, biasing):
    model = parse(
        f"""g (float[B, L, 8] q, float[B, 8, 4] k, float[B, 4, 8] v, bool[4] visible) => (float[B, L, 8] y) {{
            scores = MatMul(q, k)  biased = {biasing}  masked = Where(visible, biased, hidden)
            weights = Softmax(masked)  y = MatMul(weights, v)
        }}""",
        hidden=np.float32(hidden),
        bias=normal(rng, 4),
    )
    feed = {"q": normal(rng, 2, 3, 8), "k": normal(rng, 2, 8, 4), "v": normal(rng, 2, 4, 8)}
    feed["k"][:, 0, 2:] = np.nan, np.inf

    assert_matches_reference(model, **feed, visible=np.arange(4) < 2)


def test_one_compiled_formula_serves_every_shape_with_exact_constants(mx, spy, pretend):
    pretend(compiles=True)
    compilations = spy(mx, "compile")
    model = parse(
        """g (float[N] x, int32[N] d) => (int32[N] y) {
            scaled = Mul(x, gain)
            whole = Cast<to=6>(scaled)
            y = Div(whole, d)
        }""",
        gain=np.float32(1 + 2**-23),
    )
    x, d = np.float32([2**30, -(2**29), -7.5, 9]), np.int32([1, -1, 2, -4])

    assert_matches_reference(model, *({"x": x[:size], "d": d[:size]} for size in (4, 3, 0)))

    assert len(compilations) == 1


def test_float64_keeps_its_digits_or_is_declined(rng, pretend):
    model = parse("g (double[N] x) => (double[N] y) { e = Exp(x)  y = Softmax(e) }")

    pretend(is_gpu=False)
    assert_matches_reference(model, x=rng.standard_normal(9))
    pretend(is_gpu=True)
    assert declines(model)["Exp"] == "it needs the type float64, which this device lacks"


def test_a_gpu_scatters_int64_but_not_with_a_reduction(pretend):
    pretend(is_gpu=True)
    text = "g (int64[4] x, int64[3] i, int64[3] u) => (int64[4] y) {{ y = ScatterElements<reduction={}>(x, i, u) }}"

    assert_matches_reference(
        parse(text.format('"none"')), x=np.arange(4), i=np.int64([3, 0, 3]), u=2**40 + np.arange(3)
    )
    assert "at most 32 bits" in declines(parse(text.format('"add"')))["ScatterElements"]


def test_long_sums_and_large_exponents_keep_their_digits():
    model = parse("g (float[N] x, float[K] z) => (float[1] total, float[K] e) { total = ReduceSum(x)  e = Exp(z) }")

    total, e = our_session(model).run(None, {"x": np.full(10**6, 0.1, np.float32), "z": np.float32([88.5])})

    np.testing.assert_allclose([*total, *e], [1e5, np.exp(88.5)], rtol=1e-5)


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("exact", 0, 1e-6), ("fp16", 1e-5, 2e-3), ("bf16", 1e-3, 1e-2)]
)
def test_precision_rounds_products_with_weights(rng, precision, least, most):
    model = parse(
        "g (float[1, 4, 9, 9] x) => (float[1, 6, 7, 5] y) { c = Conv(x, f)  p = MatMul(c, w)  y = Add(p, bias) }",
        f=normal(rng, 6, 4, 3, 3),
        w=normal(rng, 7, 5),
        bias=normal(rng, 5),
    )
    feed = {"x": normal(rng, 1, 4, 9, 9)}

    [actual], [expected] = our_session(model, precision=precision).run(None, feed), cpu_session(model).run(None, feed)

    assert actual.dtype == np.float32
    assert least <= np.linalg.norm(actual - expected) / np.linalg.norm(expected) < most
