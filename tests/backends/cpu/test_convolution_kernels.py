import numpy as np
import pytest

from helpers import assert_matches_reference, kernels_of, normal, parse
from ortkiln.targets import TARGETS

TUNED = [target.name for target in TARGETS if target.runs_here and target.name in ("x86-64-v4", "x86-64-v3", "aarch64")]


def test_large_depthwise_windows_match_on_images_smaller_than_themselves(rng):
    model = parse(
        """g (float[N, 19, H, W] x) => (float[N, 19, H, W] y) {
            a = Conv<group=19, pads=[3, 3, 3, 3]>(x, seven)  y = Conv<group=19, pads=[4, 1, 0, 3]>(a, five)
        }""",
        seven=normal(rng, 19, 1, 7, 7) / 7,
        five=normal(rng, 19, 1, 5, 5) / 5,
    )

    assert_matches_reference(
        model, *({"x": normal(rng, n, 19, h, w)} for n, h, w in [(1, 1, 1), (2, 9, 14), (0, 3, 3)])
    )


@pytest.mark.parametrize("target", TUNED)
def test_depthwise_convolution_and_pooling_read_their_padding_in_place(target, rng):
    model = parse(
        """g (float[N, 4, H, W] x) => (float[N, 21, P, Q] y) {
            a = Conv(x, widen)  b = Conv<group=21, pads=[2, 1, 0, 1], strides=[2, 1]>(a, w, bias)
            c = Clip(b, low, high)  y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(c)
        }""",
        widen=normal(rng, 21, 4, 1, 1),
        w=normal(rng, 21, 1, 3, 3),
        bias=normal(rng, 21),
        low=np.float32(-2),
        high=np.float32(6),
    )
    feeds = [{"x": normal(rng, n, 4, h, w)} for n, h, w in [(1, 1, 1), (2, 9, 14)]]

    assert_matches_reference(model, *feeds, options={"target_cpu": target})


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_features_are_padded_with_their_own_pixels(mode, rng):
    model = parse(
        f"""g (float[N, 3, H, W] x) => (float[N, 9, P, Q] y) {{
            a = Conv(x, widen)  b = Pad<mode="{mode}">(a, pads)  y = Conv(b, w)
        }}""",
        widen=normal(rng, 9, 3, 1, 1),
        w=normal(rng, 9, 9, 2, 3) / 8,
        pads=np.array([0, 0, 2, 0, 0, 0, 1, 3]),
    )

    assert_matches_reference(model, *({"x": normal(rng, n, 3, h, w)} for n, h, w in [(1, 3, 4), (2, 9, 14)]))


def test_a_segmentation_head_joins_pools_and_classifies_pixels(rng):
    model = parse(
        """g (float[N, 3, H, W] x) => (float[N, 2, P, Q] y, float[N, 37, 1, 1] pooled) {
            a = Conv(x, narrow)  b = Conv(x, wide)  c = Concat<axis=1>(a, b, a)  d = Resize(c, "", scales)
            pooled = GlobalAveragePool(c)  e = Conv(d, classes)  y = Softmax<axis=1>(e)
        }""",
        narrow=normal(rng, 9, 3, 1, 1),
        wide=normal(rng, 19, 3, 1, 1),
        classes=normal(rng, 2, 37, 1, 1) / 6,
        scales=np.float32([1, 1, 2, 1.5]),
    )

    assert_matches_reference(model, *({"x": normal(rng, n, 3, h, w)} for n, h, w in [(1, 1, 2), (2, 9, 14)]))


@pytest.mark.parametrize("target", TUNED)
@pytest.mark.parametrize(("channels", "group"), [(20, 4), (56, 8), (64, 32)])
def test_small_groups_need_no_copies(target, channels, group, rng):
    model = parse(
        f"""g (float[N, 2, H, W] x) => (float[N, {channels}, P, Q] y) {{
            a = Conv(x, widen)  b = Conv<group={channels // group}, pads=[1, 2, 1, 0], strides=[1, 2]>(a, w, bias)
            y = Relu(b)
        }}""",
        widen=normal(rng, channels, 2, 1, 1),
        w=normal(rng, channels, group, 3, 3) / group,
        bias=normal(rng, channels),
    )
    feeds = [{"x": normal(rng, n, 2, h, w)} for n, h, w in [(1, 1, 1), (2, 9, 21)]]

    assert kernels_of(model, *feeds, target_cpu=target)[1:] == ["GroupedConv", "Transpose"]


@pytest.mark.parametrize("size", ["11, 14", "H, W"])
def test_widely_dilated_taps_are_multiplied_only_where_they_reach_the_image(size, rng):
    model = parse(
        f"""g (float[2, 2, {size}] x) => (float[2, 5, P, Q] y) {{
            wide = Conv(x, widen)  a = Conv<dilations=[60, 6], pads=[60, 7, 61, 3]>(wide, w, bias)  y = Relu(a)
        }}""",
        widen=normal(rng, 128, 2, 1, 1),
        w=normal(rng, 5, 128, 3, 3) / 30,
        bias=normal(rng, 5),
    )
    sizes = [(11, 14)] if size[0] == "1" else [(1, 3), (70, 9)]

    kinds = kernels_of(model, *({"x": normal(rng, 2, 2, *each)} for each in sizes))

    assert len(kinds) >= 5
    assert "Pad" not in kinds


@pytest.mark.parametrize("target", TUNED)
@pytest.mark.parametrize("element", ["float", "float16"])
def test_results_are_transposed_in_squares(target, element, rng):
    model = parse(
        f"""g (float[N, C, H, W] x) => ({element}[N, H, W, C] y) {{
            a = Transpose<perm=[0, 2, 3, 1]>(x)  b = Neg(a)  y = Cast<to={1 if element == "float" else 10}>(b)
        }}"""
    )
    shapes = [(1, 1, 1, 1), (2, 37, 5, 19), (1, 16, 4, 8), (1, 70, 1, 3), (2, 0, 3, 3), (1, 3, 0, 3)]

    assert_matches_reference(model, *({"x": normal(rng, *s)} for s in shapes), options={"target_cpu": target})


def test_shuffled_pixels_stay_channels_last(rng):
    model = parse(
        """g (float[N, 2, H, W] x) => (float[N, 1, P, Q] y) {
            a = Conv(x, widen)  b = DepthToSpace<blocksize=3, mode="CRD">(a)  y = Conv<pads=[1, 1, 1, 1]>(b, w)
        }""",
        widen=normal(rng, 90, 2, 1, 1),
        w=normal(rng, 1, 10, 3, 3) / 9,
    )

    assert "Transpose" not in kernels_of(model, {"x": normal(rng, 2, 2, 3, 11)})
