import numpy as np

from helpers import assert_matches_reference, normal, parse
from ortkiln.backends.cpu.backend import CpuBackend
from ortkiln.graph import ops
from ortkiln.models.encoder import build_encoder


def test_an_encoder_of_odd_sizes_gets_every_fusion(rng):
    model = build_encoder(layers=2, hidden=70, heads=5, intermediate=110, vocabulary=99, positions=64)
    feeds = [
        {"input_ids": rng.integers(0, 99, size), "attention_mask": rng.integers(0, 2, size)}
        for size in [(1, 1), (3, 21), (1, 64)]
    ]

    plan = assert_matches_reference(model, *feeds, options={"optimize": True})

    assert plan.fusions == {
        "Attention": 2,
        "LayerNorm": 5,
        "Dense+Bias": 6,
        "Dense+Bias+Activation": 2,
        "Dense+Bias+Residual": 4,
    }


def test_attention_fuses_across_merged_heads_and_a_nan_guard(rng):
    model = parse(
        """g (float[6, S, 8] q, float[6, 8, S] k, float[6, S, 8] v, float[2, 1, S, S] mask) => (float[6, S, 8] y) {
            raw = MatMul(q, k)
            sizes = Shape<start=1>(raw)  split = Concat<axis=0>(heads, sizes)  merged = Shape(raw)
            by_head = Reshape(raw, split)  masked = Add(by_head, mask)  scores = Reshape(masked, merged)
            weights = Softmax(scores)  dead = IsNaN(weights)  safe = Where(dead, zero, weights)
            y = MatMul(safe, v)
        }""",
        heads=[2, 3],
        zero=np.float32(0),
    )
    mask = normal(rng, 2, 1, 19, 19)
    mask[1, 0, 4] = -np.inf

    plan = assert_matches_reference(
        model, q=normal(rng, 6, 19, 8), k=normal(rng, 6, 8, 19), v=normal(rng, 6, 19, 8), mask=mask
    )

    assert plan.fusions == {"Attention": 1}


def test_attention_copies_neither_scaled_keys_nor_a_result_that_is_cast_and_transposed(rng):
    model = parse(
        """g (float[3, S, 8] q, float[3, T, 8] k, float[3, T, 8] v) => (float16[S, 3, 8] y) {
            scaled = Mul(k, root)  turned = Transpose<perm=[0, 2, 1]>(scaled)
            raw = MatMul(q, turned)  scores = Div(raw, three)  weights = Softmax(scores)
            mixed = MatMul(weights, v)  half = Cast<to=10>(mixed)  y = Transpose<perm=[1, 0, 2]>(half)
        }""",
        root=np.float32(0.6),
        three=np.float32(3),
    )
    feed, timeline = {"q": normal(rng, 3, 19, 8), "k": normal(rng, 3, 5, 8), "v": normal(rng, 3, 5, 8)}, []

    assert_matches_reference(model, feed, options={"timeline": timeline})

    kernels = [(kernel.kind, kernel.shape) for kernel in timeline[-1].kernels()]
    assert kernels == [("Attention", (19, 3, 8)), ("Elementwise", (19, 3, 8))]


def test_values_that_are_also_outputs_are_not_fused_away(rng):
    model = parse(
        """g (float[S, 8] x) => (float[S, 8] p, float[S, S] weights, float[S, 8] y) {
            p = MatMul(x, w)  q = Relu(p)  k = Transpose(q)
            scores = MatMul(q, k)  weights = Softmax(scores)  y = MatMul(weights, q)
        }""",
        w=normal(rng, 8, 8) / 3,
    )

    plan = assert_matches_reference(model, x=normal(rng, 11, 8))

    assert plan.fusions == {"Dense": 3, "Softmax": 1}


def test_a_gated_layer_multiplies_in_the_later_product(rng):
    model = parse(
        """g (float[M, 8] x) => (float[M, 20] y) {
            gate = MatMul(x, w)  up = MatMul(x, v)  s = Sigmoid(gate)  swish = Mul(gate, s)  y = Mul(swish, up)
        }""",
        w=normal(rng, 8, 20),
        v=normal(rng, 8, 20),
    )

    assert assert_matches_reference(model, x=normal(rng, 5, 8)).fusions == {"Dense+Activation": 2}


def test_convolutions_stay_channels_last_between_layers(rng, monkeypatch):
    transposes, build = [], CpuBackend.build

    def moves_channels(node):
        return not node.is_constant and node.args[0].op is not ops.WINDOW

    def count(backend, program):
        transposes.extend(n for n in program.graph.main.walk() if n.op is ops.TRANSPOSE and moves_channels(n))
        return build(backend, program)

    monkeypatch.setattr(CpuBackend, "build", count)
    model = parse(
        """g (float[N, 3, H, W] x) => (float[N, 6, P, Q] y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, w)  b = Relu(a)  c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
            d = Conv<pads=[1, 1, 1, 1]>(c, v)  y = Add(d, c)
        }""",
        w=normal(rng, 6, 3, 3, 3) / 5,
        v=normal(rng, 6, 6, 3, 3) / 7,
    )

    plan = assert_matches_reference(model, x=normal(rng, 2, 3, 9, 12))

    assert len(transposes) == 2  # of the input and of the output
    assert plan.fusions == {"Conv+Activation": 1, "Conv+Residual": 1}
