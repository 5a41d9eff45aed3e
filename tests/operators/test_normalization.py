import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, assert_same, cpu_session, normal, our_session, parse


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16), ("double", np.float64)])
def test_layer_normalization_gives_statistics_and_broadcasts_its_gain(rng, name, dtype):
    model = parse(
        f"""g ({name}[B, S, 19] x, {name}[B, 1, 19] own)
            => ({name}[] a, float[] mean, float[] inverse, {name}[] b, {name}[] c, {name}[] d, float[] rms) {{
            a, mean, inverse = LayerNormalization(x, gain, bias)
            b = LayerNormalization<axis = 1, epsilon = 0.1>(x, own)
            c = RMSNormalization<axis = -2>(x, gain)
            d, rms = SimplifiedLayerNormalization(x, gain)
        }}""",
        23,
        gain=normal(rng, 19, dtype=dtype),
        bias=normal(rng, 19, dtype=dtype),
    )
    inputs = [normal(rng, 2, 5, 19) + 3, np.zeros((1, 1, 19)), normal(rng, 0, 2, 19), normal(rng, 3, 2, 19)]
    inputs[-1][0, 0, 0], inputs[-1][1, 1, -1] = np.nan, np.inf

    assert_matches_reference(
        model, *({"x": x.astype(dtype), "own": normal(rng, len(x), 1, 19, dtype=dtype)} for x in inputs)
    )


def test_skip_normalization_adds_before_it_normalizes(rng):
    model = parse(
        """g (float[B, S, 8] x, float[B, S, 8] skip, float[S, 8] shared)
            => (float[] a, float[] mean, float[] inverse, float[] sum, float[] b, float[] c, float[] zero, float[] d) {
            a, mean, inverse, sum = com.microsoft.SkipLayerNormalization(x, skip, gain, shift, bias)
            b = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(x, shared, gain)
            c, zero, "", d = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gain, bias)
        }""",
        **{name: normal(rng, 8) for name in ("gain", "shift", "bias")},
    )

    def feed(b, s):
        return {"x": normal(rng, b, s, 8), "skip": normal(rng, b, s, 8), "shared": normal(rng, s, 8)}

    assert_matches_reference(model, feed(2, 3), feed(1, 1))


def test_embed_layer_normalization_sums_embeddings_and_checks_ids(rng):
    model = parse(
        """g (int32[B, S] ids, int32[B, S] flags, int32[1, S] at)
            => (float[] a, int32[] lengths, float[] sum, float[] b, int32[] zeros) {
            [embed] a, lengths, sum = com.microsoft.EmbedLayerNormalization(
                ids, flags, words, places, kinds, w, c, flags)
            [embed2] b, zeros = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", w, c, "", at)
        }""",
        words=normal(rng, 11, 8),
        places=normal(rng, 6, 8),
        kinds=normal(rng, 2, 8),
        w=normal(rng, 8),
        c=normal(rng, 8),
    )
    feed = {
        "ids": rng.integers(0, 11, (3, 5), np.int32),
        "flags": rng.integers(0, 2, (3, 5), np.int32),
        "at": rng.integers(0, 6, (1, 5), np.int32),
    }
    session = our_session(model)

    with pytest.raises(Exception, match=r"embed.*out of range"):
        session.run(None, feed | {"ids": feed["ids"] - 11})
    assert_same(session.run(None, feed), cpu_session(model).run(None, feed))


def channel_parameters(rng, *shape):
    return {name: rng.random(shape, np.float32) + 0.5 for name in ("gain", "bias", "mean", "variance")}


def test_channel_normalizations_match(rng):
    model = parse(
        """g (float[N, 6, H, W] x) => (float[] a, float[] b, float[] c, float[] d, float[] e, float[] f, float[] h) {
            a = BatchNormalization(x, gain, bias, mean, variance)
            b = InstanceNormalization<epsilon = 0.01>(x, gain, bias)
            c = GroupNormalization<num_groups = 2>(x, gain, bias)
            d = LpNormalization<axis = 1>(x)
            e = LpNormalization<p = 1>(x)
            f = MeanVarianceNormalization(x)
            h = MeanVarianceNormalization<axes = [1, -1]>(x)
        }""",
        **channel_parameters(rng, 6),
    )

    ours, reference = our_session(model), cpu_session(model)
    varied, blank = {"x": normal(rng, 2, 6, 5, 7)}, {"x": np.zeros((1, 6, 1, 2), np.float32)}

    assert_same(ours.run(None, varied), reference.run(None, varied))
    # The CPU provider's MeanVarianceNormalization divides 0 by 0, where ONNX defines 0.
    assert_same(ours.run(None, blank), [*reference.run(list("abcde"), blank), blank["x"], blank["x"]])


@pytest.mark.parametrize(
    ("opset", "outputs", "attributes"), [(9, "ymvab", "momentum = 0.8"), (15, "ymv", "training_mode = 1")]
)
def test_batch_normalization_trains(rng, opset, outputs, attributes):
    model = parse(
        f"""g (float[N, 3, W] x, float[3] gain, float[3] bias, float[3] mean, float[3] variance)
            => ({", ".join(f"float[] {name}" for name in outputs)}) {{
            {", ".join(outputs)} = BatchNormalization<{attributes}>(x, gain, bias, mean, variance)
        }}""",
        opset,
    )

    assert_matches_reference(model, x=normal(rng, 4, 3, 5), **channel_parameters(rng, 3))


def test_group_normalization_of_opset_18_has_a_gain_for_each_group(rng):
    model = parse(
        "g (float[N, 6, W] x) => (float[] y) { y = GroupNormalization<num_groups = 2>(x, gain, bias) }",
        18,
        gain=normal(rng, 2),
        bias=normal(rng, 2),
    )

    assert_matches_reference(model, x=normal(rng, 2, 6, 5))


def test_the_attributes_of_opset_7_keep_their_meaning(rng):
    model = parse(
        """g (float[N, 3, 2, 4] x) => (float[] a, float[] b, float[] c, float[] d) {
            a = BatchNormalization<spatial = 0>(x, gain, bias, mean, variance)
            b = MeanVarianceNormalization<across_channels = 1>(x)
            c = MeanVarianceNormalization<normalize_variance = 0>(x)
            d = LayerNormalization<axis = 1>(x, gain, bias)
        }""",
        7,
        **channel_parameters(rng, 3, 2, 4),
    )

    assert_matches_reference(model, x=normal(rng, 2, 3, 2, 4))


@given(st.lists(st.integers(2, 9), min_size=1, max_size=4), st.data())
def test_layer_normalization_matches_from_any_axis(shape, data):
    rng = np.random.default_rng(0)
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    model = parse(
        f"""g (float[{", ".join("?" * len(shape))}] x) => (float[] a, float[] b) {{
            a = LayerNormalization<axis = {axis}, epsilon = 0.01>(x, gain, gain)
            b = RMSNormalization<axis = {axis}>(x, gain)
        }}""",
        23,
        gain=normal(rng, *(size if data.draw(st.booleans()) else 1 for size in shape[axis:])),
    )

    assert_matches_reference(model, x=normal(rng, *shape))
