import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, declines, normal, our_session, parse
from spatial_models import call, side_by_side
from typed_models import many_outputs

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def floats(*values):
    return np.array(values, np.float32)


def test_nearest_picks_the_same_elements_near_ties():
    calls = [
        call("Resize", "x, , , sizes", coordinate_transformation_mode=mode, nearest_mode=rounding)
        for mode in COORDINATES
        for rounding in ROUNDINGS
    ]
    model = side_by_side("int32[L] x, int64[1] sizes", calls)

    pairs = [(294, 21), (20, 6), (33, 79), (7, 1), (5, 5), (0, 0)]
    assert_matches_reference(model, *({"x": np.arange(a, dtype=np.int32), "sizes": np.array([b])} for a, b in pairs))


def test_constant_scales_serve_every_input_size(rng):
    calls = [
        call("Resize", "x, , double", coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
        call("Resize", "x, , double", mode="linear"),
        call("Resize", "x, , odd", mode="linear", coordinate_transformation_mode="align_corners"),
        call("Resize", "x, , odd", mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
        call("Resize", "x, , odd", mode="linear", antialias=1),
    ]
    model = side_by_side("float[N, 9, H, W] x", calls, double=floats(1, 1, 2, 2), odd=floats(1, 1, 0.7, 1.1))

    sizes = [(2, 9, 10, 11), (1, 9, 3, 2), (1, 9, 1, 1), (0, 9, 4, 4)]
    assert_matches_reference(model, *({"x": normal(rng, *size)} for size in sizes))


def test_scales_and_regions_may_come_from_data(rng):
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    calls = [call("Resize", "x, roi, scales", mode=mode, axes=[3, 2], **crop) for mode in ("nearest", "linear")]
    calls.append(call("Resize", "x, , scales", mode="cubic", axes=[3, 2], antialias=1, exclude_outside=1))
    model = side_by_side("float[1, 2, H, W] x, float[4] roi, float[2] scales", calls)

    shared = {"x": normal(rng, 1, 2, 6, 7), "roi": floats(-0.2, 0.3, 0.8, 1.2)}
    assert_matches_reference(model, *(shared | {"scales": floats(*s)} for s in [(0.4, 1.7), (1, 0.6), (1.1, 1.1)]))


def test_sizes_keep_the_aspect_ratio(rng):
    policies = ["stretch", "not_larger", "not_smaller"]
    calls = [call("Resize", "x, , , sizes", mode="linear", axes=[2, 3], keep_aspect_ratio_policy=p) for p in policies]
    model = side_by_side("float[1, 2, H, W] x", calls, sizes=np.array([7, 5]))

    assert_matches_reference(model, {"x": normal(rng, 1, 2, 4, 6)}, {"x": normal(rng, 1, 2, 21, 2)})


def test_integer_images_are_truncated_alike_in_both_layouts(rng):
    calls = [call("Resize", f"x, , {scales}", mode="linear") for scales in ("first", "last", "wide")]
    scales = {"first": floats(1, 1, 1.5, 3), "last": floats(1, 3, 0.75, 1), "wide": floats(1, 1, 1, 3)}
    model = side_by_side("uint8[1, ?, ?, ?] x", calls, **scales)

    assert_matches_reference(model, x=rng.integers(0, 256, (1, 7, 9, 6), np.uint8))


def test_upsample_interpolates_volumes(rng):
    calls = [call("Upsample", "x", mode=mode, scales=[1.0, 1.0, 2.0, 1.5, 3.0]) for mode in ("nearest", "linear")]

    assert_matches_reference(side_by_side("float[1, 2, D, H, W] x", calls, 7), x=normal(rng, 1, 2, 2, 3, 4))


def test_a_bad_scale_names_the_node(rng):
    session = our_session(side_by_side("float[L] x, float[1] scales", ["Resize(x, scales)"], 10))

    for scale in (0, -1, np.nan):
        with pytest.raises(Exception, match=r"Resize node .* scales must be"):
            session.run(None, {"x": normal(rng, 3), "scales": floats(scale)})
    assert session.run(None, {"x": normal(rng, 3), "scales": floats(2)})[0].shape == (6,)


def test_resize_declines_antialiasing_of_integers():
    node = call("Resize", "x, , scales", mode="linear", antialias=1)

    assert "without antialias" in declines(side_by_side("uint8[4, 4] x", [node], scales=floats(0.5, 0.5)))["Resize"]


@given(st.sampled_from(COORDINATES), st.integers(0, 1), st.lists(st.integers(1, 20), min_size=4, max_size=4))
def test_interpolation_matches_for_any_sizes(coordinates, antialias, sizes):
    attributes = {"coordinate_transformation_mode": coordinates, "antialias": antialias}
    calls = [call("Resize", "x, , , sizes", mode=mode, **attributes) for mode in ("linear", "cubic")]
    model = side_by_side("float[H, W] x", calls, sizes=np.array(sizes[2:]))

    assert_matches_reference(model, x=normal(np.random.default_rng(0), *sizes[:2]))


def test_infinities_and_nan_reach_the_same_results_as_in_the_cpu_provider(rng):
    variants = [
        ('mode="linear"', "up"),
        ('mode="cubic", coordinate_transformation_mode="asymmetric"', "up"),
        ('mode="cubic"', "channels_last"),
        ('mode="linear", antialias=1, coordinate_transformation_mode="align_corners"', "up"),
        ('mode="cubic", antialias=1', "down"),
    ]
    model = many_outputs(
        "float[2, 5, H, W] x",
        [("float", f'Resize<{attributes}>(x, "", {scales})') for attributes, scales in variants],
        opset=21,
        up=np.float32([1, 1, 2, 2]),
        down=np.float32([1, 1, 0.5, 0.6]),
        channels_last=np.float32([1, 2, 2, 1]),
    )
    images = [normal(rng, 2, 5, 6, 7) for _ in range(5)]
    for x in images:
        x.flat[rng.integers(x.size, size=6)] = [np.inf, -np.inf, np.nan] * 2

    assert_matches_reference(model, *({"x": x} for x in images))


def test_an_infinity_does_not_cross_an_axis_that_stays():
    """The CPU provider gives the row before it NaN, as it weighs the infinity by 0."""
    model = parse('g (float[2, 2] x) => (float[2, 4] y) { y = Resize<mode="linear">(x, "", s) }', s=np.float32([1, 2]))

    [y] = our_session(model).run(None, {"x": np.float32([[0, 4], [np.inf, np.inf]])})

    assert y[0].tolist() == [0, 1, 3, 4]
