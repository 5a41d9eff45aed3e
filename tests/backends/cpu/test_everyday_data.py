"""Each tuned kernel on each kind of everyday data, alone and with comparisons and casts after it."""

import numpy as np
import pytest

from everyday_data import feeds_of_each_kind
from helpers import normal, parse
from judgement import assert_right

DECISIONS = {"positive": "bool", "whole": "int32", "nonzero": "bool", "signs": "float", "is_one": "bool"}


def decided(inputs, body, **weights):
    """`body` makes `y#`. It is there three times, with a number for each `#`.

    The first result is an output, the second has one decision, which may fuse with it, and the third has several.
    """
    text = f"""g ({", ".join(inputs.replace("#", n) for n in "123")})
        => (float[] y1, {", ".join(f"{kind}[] {name}" for name, kind in DECISIONS.items())}) {{
        {" ".join(body.replace("#", n) for n in "123")}
        positive = Greater(y2, nought)
        whole = Cast<to=6>(y3)  nonzero = Cast<to=9>(y3)  signs = Sign(y3)  is_one = Equal(y3, one)
    }}"""
    return parse(text, nought=np.float32(0), one=np.float32(1), **weights)


def thrice(rng, *shapes):
    """For `decided`, the feeds of each kind in each of these sets of shapes."""
    return {
        f"{kind} in {each}": {name + n: x for name, x in feed.items() for n in "123"}
        for each in shapes
        for kind, feed in feeds_of_each_kind(rng, **each).items()
    }


def kernels_of(plan):
    return {name.split("+")[0] for name in plan.fusions}


@pytest.fixture(params=["real", "whole"])
def weights(request, rng):
    return lambda *shape: normal(rng, *shape) / 8 if request.param == "real" else np.float32(rng.integers(-1, 3, shape))


def test_dense(rng, weights):
    model = decided("float[M, 70] x#", "p# = MatMul(x#, w)  y# = Add(p#, b)", w=weights(70, 53), b=0 * weights(53))

    assert kernels_of(assert_right(model, thrice(rng, {"x": (1, 70)}, {"x": (37, 70)}))) == {"Dense"}


def test_convolution_of_winograd_size(rng, weights):
    model = decided("float[1, 32, 18, 19] x#", "y# = Conv<pads=[1, 1, 1, 1]>(x#, w)", w=weights(35, 32, 3, 3))

    assert kernels_of(assert_right(model, thrice(rng, {"x": (1, 32, 18, 19)}))) == {"Conv"}


def test_depthwise_convolution_and_pooling(rng, weights):
    body = "c# = Conv<group=19, pads=[1, 1, 1, 1]>(x#, w)  y# = AveragePool<kernel_shape=[2, 3]>(c#)"
    model = decided("float[1, 19, H, W] x#", body, w=weights(19, 1, 3, 3))

    assert_right(model, thrice(rng, {"x": (1, 19, 9, 14)}))


def test_products_of_bytes(rng):
    # Weights of 7 bits, since without VNNI the CPU provider's own sums can saturate.
    model = decided(
        "float[M, 70] x#",
        """q#, scale#, zero# = DynamicQuantizeLinear(x#)  sums# = MatMulInteger(q#, w, zero#)
        real# = Cast<to=1>(sums#)  y# = Mul(real#, scale#)""",
        w=rng.integers(-64, 64, (70, 53), np.int8),
    )

    assert kernels_of(assert_right(model, thrice(rng, {"x": (1, 70)}, {"x": (37, 70)}))) == {"Int8Dense"}


@pytest.mark.parametrize("level", [0, 4])
def test_products_with_4_bit_weights(rng, level):
    model = decided(
        "float[M, 96] x#",
        f"y# = com.microsoft.MatMulNBits<K=96, N=37, bits=4, block_size=32, accuracy_level={level}>(x#, w, scales)",
        w=rng.integers(0, 256, (37, 3, 16), np.uint8),
        scales=normal(rng, 37, 3) / 16,
    )

    assert kernels_of(assert_right(model, thrice(rng, {"x": (1, 96)}, {"x": (21, 96)}))) == {"Int4Dense"}


def test_attention(rng):
    model = decided(
        "float[2, S, 20] q#, float[2, T, 20] k#, float[2, T, 13] v#, float[2, 1, T] bias#",
        """t# = Transpose<perm=[0, 2, 1]>(k#)  p# = MatMul(q#, t#)  scaled# = Mul(p#, scale)  s# = Add(scaled#, bias#)
        weights# = Softmax(s#)  y# = MatMul(weights#, v#)""",
        scale=np.float32(20**-0.5),
    )
    shapes = [{"q": (2, s, 20), "k": (2, t, 20), "v": (2, t, 13), "bias": (2, 1, t)} for s, t in [(1, 70), (37, 131)]]

    assert kernels_of(assert_right(model, thrice(rng, *shapes))) == {"Attention"}


def test_softmax(rng):
    model = decided("float[M, N] x#", "y# = Softmax(x#)")

    assert kernels_of(assert_right(model, thrice(rng, {"x": (9, 1)}, {"x": (9, 16)}, {"x": (9, 131)}))) == {"Softmax"}


@pytest.mark.parametrize(
    ("body", "kernel"),
    [
        ("y# = LayerNormalization(x#, gain)", "LayerNorm"),
        ("y# = InstanceNormalization(x#, gains, shifts)", "LayerNorm"),
        (
            """s# = Mul(x#, x#)  m# = ReduceMean(s#, last)  p# = Add(m#, epsilon)  r# = Sqrt(p#)  y# = Div(x#, r#)""",
            "RmsNorm",
        ),
    ],
    ids=["layer", "instance", "root mean square"],
)
def test_normalization(rng, body, kernel):
    constants = {"gain": normal(rng, 131), "gains": normal(rng, 3), "shifts": np.zeros(3, np.float32)}
    model = decided("float[B, 3, 131] x#", body, last=[-1], epsilon=np.float32(1e-6), **constants)

    assert kernels_of(assert_right(model, thrice(rng, {"x": (5, 3, 131)}))) == {kernel}
