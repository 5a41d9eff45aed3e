import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, assert_same, cpu_session, declines, normal, our_session, parse

SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1e30, -1e30, 100, -100, 20, -20, 1e-9, -1e-9, 1, 0.5, -0.5])
SWEEP = np.linspace(-12, 12, 1001, dtype="f4")


def applied(ops, opset, element="float"):
    """A model that applies each operator to `x`."""
    outputs = ", ".join(f"y{i}" for i in range(len(ops)))
    nodes = "\n".join(f"y{i} = {op}(x)" for i, op in enumerate(ops))
    return parse(f"g ({element}[N] x) => ({outputs}) {{ {nodes} }}", opset)


@pytest.mark.parametrize(
    ("opset", "ops"),
    [
        (22, "Relu LeakyRelu ThresholdedRelu Elu Selu Celu Sigmoid HardSigmoid HardSwish Softplus Softsign Shrink"),
        (24, 'Mish Swish Gelu Gelu<approximate="tanh">'),
        (21, "com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu com.microsoft.ScaledSiLU<alpha=0.5>"),
        (7, "Affine<alpha=2.0,beta=3.0> Scale<scale=2.0> ScaledTanh<alpha=2.0,beta=3.0> ThresholdedRelu Relu Elu"),
        (9, "ParametricSoftplus<alpha=2.0,beta=3.0> Softplus HardSigmoid"),
    ],
)
def test_activations_match_over_the_whole_range(opset, ops):
    assert_matches_reference(applied(ops.split(), opset), {"x": SPECIAL}, {"x": SWEEP}, {"x": SWEEP[:0]})


def test_float64_activations_keep_their_precision():
    model = applied(["Relu", "Sigmoid", "Celu<alpha=0.3>", "Shrink<bias=0.1>"], 28, "double")

    assert_matches_reference(model, {"x": SPECIAL.astype("f8")}, {"x": SWEEP.astype("f8") / 3})


def test_integers_are_rectified_and_shrunk():
    model = applied(["Relu", "Shrink<lambd=1.5, bias=2.5>"], 21, "int32")

    assert_matches_reference(model, x=np.int32([-(2**31), -7, -2, -1, 0, 1, 2, 7, 2**24 + 1]))


def test_prelu_broadcasts_its_slope(rng):
    model = parse("g (float[N, C, W] x, float[C, 1] slope) => (y) { y = PRelu(x, slope) }")
    special = {"x": np.tile(SPECIAL, (1, 3, 1)), "slope": np.float32([[-2], [0], [0.1]])}

    assert_matches_reference(model, special, {"x": normal(rng, 2, 5, 19), "slope": normal(rng, 5, 1)})


def test_biased_and_gated_forms_match(rng):
    model = parse(
        """g (float[M, N] x, float[N] bias, float[M, 1] gate, float scale) => (a, b, c, d, e) {
            a = com.microsoft.BiasGelu(x, bias)
            b = com.microsoft.FastGelu(x, bias)
            c = com.microsoft.GatedAdd(x, a, gate)
            d = com.microsoft.ScaledSiLU(x, scale)
            e = SwiGLU<alpha=1.5>(x, b)
        }""",
        opset=28,
    )
    feed = {"x": normal(rng, 3, 37), "bias": normal(rng, 37), "gate": normal(rng, 3, 1), "scale": normal(rng)}
    a, b, c, d, e = our_session(model).run(None, feed)
    model.graph.node.pop()  # the CPU provider cannot run SwiGLU
    model.graph.output.pop()

    assert_same([a, b, c, d], cpu_session(model).run(None, feed))
    assert_same([e], [feed["x"] / (1 + np.exp(-1.5 * feed["x"])) * b])


def test_operators_that_the_cpu_provider_lacks_follow_their_definitions(rng):
    signature = "g (float[B, S, 10] x, float[10] bias) => (added, split, gated)"
    fused = """{
        added = com.microsoft.BiasAdd(x, bias, x)
        split = com.microsoft.BiasSplitGelu(x, bias)
        gated = com.microsoft.SwiGLU<activation_alpha=1.7, activation_beta=1.0, limit=1.0>(x)
    }"""
    spelled_out = """{
        biased = Add(x, bias)
        added = Add(biased, x)
        left, right = Split<axis=2, num_outputs=2>(biased)
        activated = Gelu(right)
        split = Mul(left, activated)
        gate, up = Split<axis=2, num_outputs=2>(x)
        capped = Min(gate, one)
        swished = com.microsoft.QuickGelu<alpha=1.7>(capped)
        minus = Neg(one)
        clipped = Clip(up, minus, one)
        raised = Add(clipped, one)
        gated = Mul(swished, raised)
    }"""
    feed = {"x": normal(rng, 2, 3, 10), "bias": normal(rng, 10)}

    ours = our_session(parse(signature + fused)).run(None, feed)

    assert_same(ours, cpu_session(parse(signature + spelled_out, one=np.float32(1))).run(None, feed))


def test_a_bias_of_the_wrong_length_is_an_error_that_names_the_node(rng):
    session = our_session(
        parse("g (float[M, N] x, float[K] bias) => (y) { [act] y = com.microsoft.BiasGelu(x, bias) }")
    )

    with pytest.raises(Exception, match=r"'act'.*shape"):
        session.run(None, {"x": normal(rng, 2, 3), "bias": normal(rng, 1)})

    assert session.run(None, {"x": normal(rng, 2, 3), "bias": normal(rng, 3)})[0].shape == (2, 3)


def test_celu_that_divides_by_zero_is_declined():
    assert "alpha is 0" in declines(applied(["Celu<alpha=0.0>"], 21))["Celu"]


COEFFICIENTS = st.integers(-30, 30).filter(bool).map(lambda tenths: tenths / 10)


@given(COEFFICIENTS, COEFFICIENTS)
def test_attributes_of_either_sign_match(a, b):
    ops = [f"{op}<alpha={a}>" for op in ("LeakyRelu", "ThresholdedRelu", "Elu", "Celu", "com.microsoft.QuickGelu")]
    ops += [f"Selu<alpha={a}, gamma={b}>", f"HardSigmoid<alpha={a}, beta={b}>", f"Shrink<lambd={a}, bias={b}>"]

    assert_matches_reference(applied(ops, 22), x=SWEEP / 2)
