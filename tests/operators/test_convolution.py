import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, declines, normal, our_session
from spatial_models import call, side_by_side

pytestmark = pytest.mark.usefixtures("each_backend")


def test_conv_follows_its_attributes_at_any_size(rng):
    calls = [
        call("Conv", "x, w, b", pads=[1, 0, 2, 1]),
        call("Conv", "x, w", strides=[2, 3], dilations=[2, 1], pads=[2, 1, 2, 1]),
        call("Conv", "x, w", auto_pad="SAME_UPPER", strides=[2, 6]),
        call("Conv", "x, w", auto_pad="SAME_LOWER", strides=[7, 1]),
        call("Conv", "x, point, b", strides=[2, 2]),
        call("Conv", "x, grouped, b", group=2, auto_pad="VALID"),
        call("Conv", "x, depthwise", group=4, pads=[1, 1, 1, 1]),
        call("Conv", "x, doubling", group=4, strides=[2, 1]),
    ]
    shapes = {"w": (6, 4, 3, 2), "b": (6,), "point": (6, 4, 1, 1), "grouped": (6, 2, 2, 2)}
    shapes |= {"depthwise": (4, 1, 3, 3), "doubling": (8, 1, 2, 1)}
    model = side_by_side("float[N, 4, H, W] x", calls, **{name: normal(rng, *shape) for name, shape in shapes.items()})

    sizes = [(2, 4, 7, 12), (1, 4, 14, 5), (1, 4, 2, 2), (0, 4, 3, 3)]
    assert_matches_reference(model, *({"x": normal(rng, *size)} for size in sizes))


def test_conv_takes_weights_of_a_size_known_only_at_run_time(rng):
    model = side_by_side("float[N, C, L] x, float[M, C, K] w, float[M] b", [call("Conv", "x, w, b", pads=[1, 1])])

    feeds = [
        {"x": normal(rng, 2, c, 9), "w": normal(rng, m, c, k), "b": normal(rng, m)}
        for m, c, k in [(3, 2, 4), (17, 5, 1)]
    ]
    assert_matches_reference(model, *feeds)


def test_conv_transpose_follows_its_attributes_and_keeps_nan_local(rng):
    calls = [
        call("ConvTranspose", "x, w, b", strides=[4], pads=[2, 2]),
        call("ConvTranspose", "x, w, b", strides=[3], pads=[4, 1], output_padding=[2]),
        call("ConvTranspose", "x, w, b", strides=[11]),
        call("ConvTranspose", "x, w", strides=[2], auto_pad="SAME_UPPER", output_padding=[1]),
        call("ConvTranspose", "x, w", strides=[3], auto_pad="SAME_LOWER", group=2),
        call("ConvTranspose", "x, w", strides=[2], dilations=[3], group=4),
        call("ConvTranspose", "x, w", strides=[2], output_shape=[5]),
    ]
    model = side_by_side("float[N, 4, L] x", calls, w=normal(rng, 4, 3, 8), b=normal(rng, 3))
    spoiled = normal(rng, 1, 4, 19)
    spoiled[0, 1, 9] = np.nan

    assert_matches_reference(model, {"x": normal(rng, 2, 4, 5)}, {"x": normal(rng, 1, 4, 1)}, {"x": spoiled})


def test_fused_conv_adds_before_its_activation(rng):
    activations = {
        "Relu": [],
        "Tanh": [],
        "Sigmoid": [],
        "LeakyRelu": [0.1],
        "Clip": [0.0, 1.5],
        "HardSigmoid": [0.2, 0.5],
    }
    calls = [
        call(
            "com.microsoft.FusedConv", "x, w, b, x", activation=name, **({"activation_params": given} if given else {})
        )
        for name, given in activations.items()
    ]
    model = side_by_side("float[1, 3, H, 5] x", calls, w=normal(rng, 3, 3, 1, 1), b=normal(rng, 3))

    assert_matches_reference(model, x=normal(rng, 1, 3, 4, 5))


def test_conv_names_the_node_whose_kernel_does_not_fit(rng):
    session = our_session(side_by_side("float[1, 1, L] x", ["Conv(x, w)"], w=normal(rng, 1, 1, 4)))

    with pytest.raises(Exception, match=r"Conv node .* does not fit"):
        session.run(None, {"x": normal(rng, 1, 1, 3)})
    assert session.run(None, {"x": normal(rng, 1, 1, 4)})[0].shape == (1, 1, 1)


def test_conv_declines_dilation_with_automatic_padding(rng):
    node = call("Conv", "x, w", auto_pad="SAME_UPPER", dilations=[2])

    assert "they must be 1" in declines(side_by_side("float[1, 1, L] x", [node], w=normal(rng, 1, 1, 2)))["Conv"]


@given(st.data(), st.integers(1, 3), st.integers(1, 3), st.integers(1, 2))
def test_convolutions_match_for_any_geometry(data, rank, group, depth):
    def per_axis(low, high, count=rank):
        return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    rng, channels = np.random.default_rng(0), group * depth
    geometry = {"strides": per_axis(1, 3), "dilations": per_axis(1, 2), "pads": per_axis(0, 2, 2 * rank)}
    calls = [call(op, "x, w", group=group, **geometry) for op in ("Conv", "ConvTranspose")]
    weights = normal(rng, channels, depth, *per_axis(1, 3))
    model = side_by_side(f"float[N, {channels}{', ?' * rank}] x", calls, w=weights)

    assert_matches_reference(model, x=normal(rng, 2, channels, *per_axis(5, 8)))
