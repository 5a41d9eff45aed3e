import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import assert_matches_reference, normal, our_session
from spatial_models import call, side_by_side

PADDINGS = ["zeros", "border", "reflection"]


def test_grid_sample_pads_far_and_non_finite_positions(rng):
    variants = [(mode, padding) for mode in ("nearest", "linear", "cubic") for padding in PADDINGS]
    calls = [
        call("GridSample", "x, grid", mode=m, padding_mode=p, align_corners=i % 2) for i, (m, p) in enumerate(variants)
    ]
    model = side_by_side("float[N, C, H, W] x, float[N, A, B, 2] grid", calls)
    grid = np.round(normal(rng, 2, 5, 6, 2) * 16) / 8
    grid[0, 0, :4, 0] = np.nan, np.inf, -np.inf, 1e30

    assert_matches_reference(model, *({"x": normal(rng, 2, 3, *size), "grid": grid} for size in [(4, 5), (1, 2)]))


def test_affine_grid_spans_images_and_volumes(rng):
    calls = [call("AffineGrid", inputs, align_corners=a) for inputs in ("flat, image", "deep, volume") for a in (0, 1)]
    model = side_by_side(
        "float[2, 2, 3] flat, float[2, 3, 4] deep, int64[4] image", calls, volume=np.array([2, 1, 3, 1, 4])
    )

    assert_matches_reference(model, flat=normal(rng, 2, 2, 3), deep=normal(rng, 2, 3, 4), image=np.array([2, 3, 5, 2]))


def test_roi_align_adapts_its_samples_to_each_region(rng):
    calls = [
        call("RoiAlign", "x, rois, batch", output_height=2, output_width=3, spatial_scale=0.5, **attributes)
        for attributes in (
            {},
            {"sampling_ratio": 2, "coordinate_transformation_mode": "output_half_pixel"},
            {"mode": "max"},
        )
    ]
    model = side_by_side("float[2, 3, H, W] x, float[R, 4] rois, int64[R] batch", calls)
    rois = np.array([[0, 0, 17, 13], [3, 2, 3, 2], [-9, -5, 30, 25], [4.5, 1.2, 6, 9]], np.float32)
    feed = {"x": normal(rng, 2, 3, 7, 9), "rois": rois, "batch": np.array([0, 1, 1, 0])}

    assert_matches_reference(model, feed, feed | {"rois": rois[:0], "batch": feed["batch"][:0]})


def test_roi_align_names_the_node_with_a_bad_batch_index(rng):
    model = side_by_side("float[1, 1, 4, 4] x, float[1, 4] rois, int64[1] batch", ["RoiAlign(x, rois, batch)"])
    session, feed = our_session(model), {"x": normal(rng, 1, 1, 4, 4), "rois": np.array([[0, 0, 2, 2]], np.float32)}

    with pytest.raises(Exception, match=r"RoiAlign node .* batch index"):
        session.run(None, feed | {"batch": np.array([1])})
    session.run(None, feed | {"batch": np.array([0])})


def test_deform_conv_shifts_and_masks_each_group(rng):
    geometry = {"offset_group": 2, "pads": [1, 0, 0, 1], "strides": [2, 1]}
    calls = [
        call("DeformConv", "x, w, offset, b, mask", group=2, **geometry),
        call("DeformConv", "x, whole, offset", **geometry),
    ]
    inputs = "float[N, 4, H, W] x, float[N, 16, A, B] offset, float[N, 8, A, B] mask"
    model = side_by_side(inputs, calls, 22, w=normal(rng, 6, 2, 2, 2), whole=normal(rng, 3, 4, 2, 2), b=normal(rng, 6))
    offset = normal(rng, 2, 16, 3, 4) * 2
    offset[0, 0, 0, :2] = np.nan, np.inf

    assert_matches_reference(model, x=normal(rng, 2, 4, 5, 4), offset=offset, mask=normal(rng, 2, 8, 3, 4))


@settings(max_examples=settings.default.max_examples // 2)
@given(st.sampled_from(PADDINGS), st.integers(0, 1), st.lists(st.integers(1, 5), min_size=3, max_size=3))
def test_grid_sample_matches_for_any_volume(padding, align_corners, sizes):
    rng = np.random.default_rng(0)
    calls = [
        call("GridSample", "x, grid", mode=m, padding_mode=padding, align_corners=align_corners)
        for m in ("nearest", "linear")
    ]
    model = side_by_side("float[1, 2, D, H, W] x, float[1, 3, 4, 5, 3] grid", calls)

    assert_matches_reference(model, x=normal(rng, 1, 2, *sizes), grid=normal(rng, 1, 3, 4, 5, 3))
