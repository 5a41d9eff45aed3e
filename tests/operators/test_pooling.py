import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, declines, normal, our_session, parse
from spatial_models import call, side_by_side


@pytest.mark.parametrize("opset", [18, 22])
def test_pools_count_overhanging_windows_as_the_cpu_provider_does(rng, opset):
    geometries = [
        {"pads": [1, 1, 1, 0], "ceil_mode": 1},
        {"pads": [0, 1, 2, 1], "ceil_mode": 1},
        {"auto_pad": "SAME_LOWER"},
        {},
    ]
    variants = [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]
    calls = [
        call(op, "x", kernel_shape=[3, 2], strides=[2, 2], **more, **rest)
        for more in geometries
        for op, rest in variants
    ]
    model = side_by_side("float[N, 3, H, W] x", calls, opset)

    sizes = [(2, 3, 6, 5), (1, 3, 7, 8), (0, 3, 4, 4), (1, 3, 2, 1)]
    assert_matches_reference(model, *({"x": normal(rng, *size)} for size in sizes))


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("int8", np.int8)])
def test_max_pool_gives_the_first_index_among_ties_and_nan(rng, name, dtype):
    calls = [
        call("MaxPool", "x", kernel_shape=[2, 3], pads=[1, 1, 0, 2], strides=[1, 2]),
        call("MaxPool", "x", kernel_shape=[2, 2], pads=[1, 1, 1, 1], dilations=[2, 3], storage_order=1),
    ]
    model = side_by_side(f"{name}[N, C, H, W] x", calls, results=2)
    values = np.array([np.nan, -np.inf, 0, 1] if name == "float" else [-128, -128, 0, 127], dtype)

    assert_matches_reference(model, {"x": rng.choice(values, (2, 3, 5, 6))}, {"x": rng.choice(values, (1, 2, 1, 2))})


def test_max_pool_passes_over_nan_in_one_dimension():
    model = side_by_side("float[1, 1, L] x", [call("MaxPool", "x", kernel_shape=[2])])

    assert_matches_reference(model, x=np.array([[[np.nan, 1, np.nan, np.nan, -np.inf, 2]]], np.float32))


def test_global_pools_norms_and_lrn_match(rng):
    calls = ["GlobalMaxPool(x)", "GlobalAveragePool(x)", "GlobalLpPool<p=3>(x)", "LRN<size=3, alpha=0.5>(x)"]
    calls += [call("LpPool", "x", p=p, kernel_shape=[2, 2], pads=[1, 0, 0, 1], dilations=[1, p]) for p in (1, 2, 3)]
    model = side_by_side("float[N, C, H, W] x", calls)

    assert_matches_reference(model, {"x": normal(rng, 2, 19, 3, 5)}, {"x": normal(rng, 1, 1, 1, 3)})


def test_col2im_adds_overlapping_blocks(rng):
    node = call("Col2Im", "x, image, block", strides=[1, 2], dilations=[2, 1], pads=[1, 0, 0, 1])
    model = side_by_side("float[N, C, L] x, int64[2] image", [node], block=np.array([2, 3]))

    first = {"x": normal(rng, 2, 12, 8), "image": np.array([5, 5])}
    assert_matches_reference(model, first, {"x": normal(rng, 1, 6, 3), "image": np.array([4, 2])})


def test_col2im_declines_dilation_outside_two_dimensions():
    node = call("Col2Im", "x, image, block", dilations=[2])
    model = side_by_side("float[1, 2, 3] x", [node], image=np.array([5]), block=np.array([2]))

    assert "only in 2-D" in declines(model)["Col2Im"]


def test_max_unpool_scatters_and_rejects_an_index_out_of_range(rng):
    calls = [call("MaxUnpool", inputs, kernel_shape=[2], strides=[2]) for inputs in ("x, i", "x, i, shape")]
    model = side_by_side("float[1, 2, L] x, int64[1, 2, L] i", calls, shape=np.array([1, 2, 5]))
    feed = {"x": normal(rng, 1, 2, 2), "i": np.array([[[1, 2], [7, 4]]])}
    assert_matches_reference(model, feed)
    session = our_session(model)

    with pytest.raises(Exception, match=r"MaxUnpool node .* out of range"):
        session.run(None, feed | {"i": feed["i"] + 1})
    session.run(None, feed)


@given(st.data(), st.integers(1, 3), st.integers(0, 1), st.integers(0, 1))
def test_pools_match_for_any_geometry(data, rank, ceil_mode, count_include_pad):
    def per_axis(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel = per_axis(1, 3)
    geometry = {"kernel_shape": kernel, "strides": per_axis(1, 3), "dilations": per_axis(1, 2), "ceil_mode": ceil_mode}
    geometry["pads"] = [data.draw(st.integers(0, size - 1)) for size in kernel * 2]
    calls = [
        call("MaxPool", "x", **geometry),
        call("AveragePool", "x", count_include_pad=count_include_pad, **geometry),
    ]
    model = side_by_side(f"float[N, 3{', ?' * rank}] x", calls)

    assert_matches_reference(model, x=normal(np.random.default_rng(0), 2, 3, *per_axis(5, 9)))


def test_an_infinity_in_lrn_stays_within_its_window():
    """The CPU provider keeps a running sum over the channels, which is NaN from there on."""
    model = parse("g (float[1, 7, 1, 1] x) => (float[1, 7, 1, 1] y) { y = LRN<size=3, alpha=1.0, beta=1.0>(x) }")

    [y] = our_session(model).run(None, {"x": np.float32([1, np.inf, 1, 1, 1, 1, 0]).reshape(1, 7, 1, 1)})

    np.testing.assert_allclose(y.ravel(), [0, np.nan, 0, 0.5, 0.5, 0.6, 0], rtol=1e-6)


def test_a_max_pool_keeps_a_nan_wherever_it_lies():
    """The CPU provider keeps it at one place of nine, and at some others loses the greatest number too."""
    model = parse("g (float[9, 1, 3, 3] x) => (float[9, 1, 1, 1] y) { y = MaxPool<kernel_shape=[3, 3]>(x) }")
    x = np.where(np.eye(9), np.nan, np.arange(9)).astype(np.float32).reshape(9, 1, 3, 3)

    assert np.isnan(our_session(model).run(None, {"x": x})[0]).all()


@pytest.mark.parametrize(("kernel", "pads"), [([13, 13], [6, 6, 6, 6]), ([9, 4], [0, 3, 5, 1]), ([3, 4, 3], [1] * 6)])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_a_large_window_is_folded_axis_by_axis(rng, op, kernel, pads):
    sizes = ", ".join("HWD"[: len(kernel)])
    model = parse(
        f"g (float[N, 5, {sizes}] x) => (float[] y) {{ y = {op} <kernel_shape = {kernel}, pads = {pads}> (x) }}"
    )

    assert_matches_reference(model, *({"x": normal(rng, 2, 5, *[side] * len(kernel)) - 3} for side in (4, 15)))


def test_rows_of_padding_leave_minus_infinity_as_it_is():
    model = parse("g (float[1, 2, 4, 4] x) => (float[] y) { y = MaxPool <kernel_shape=[2, 2], pads=[1, 0, 1, 0]> (x) }")

    assert_matches_reference(model, x=np.full((1, 2, 4, 4), -np.inf, np.float32))
