"""Slice, Split and the operators that pad."""

import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from helpers import assert_matches_reference, assert_same, cpu_session, normal, our_session, parse

LAST, FIRST = 2**63 - 1, -(2**63)
MODES = ["constant", "edge", "reflect", "wrap"]


def test_constant_slices_clamp_to_a_dynamic_axis(rng):
    cases = [(1, LAST, 1), (-1, FIRST, -1), (0, -1, 2), (-6, 10**9, 1), (2, 7, 3), (3, LAST, -2), (0, 2, LAST)]
    nodes = "\n".join(f"y{at} = Slice(x, start{at}, end{at}, axes, step{at})" for at in range(len(cases)))
    weights = {
        f"{name}{at}": [value]
        for at, case in enumerate(cases)
        for name, value in zip(["start", "end", "step"], case, strict=True)
    }
    outputs = ", ".join(f"float[] y{at}" for at in range(len(cases)))
    model = parse(f"g (float[2, N] x) => ({outputs}) {{ {nodes} }}", axes=[-1], **weights)

    assert_matches_reference(model, *({"x": normal(rng, 2, size)} for size in [9, 5, 1, 0]))


def test_a_slice_ends_at_another_size_even_beyond_the_axis(rng):
    model = parse(
        """g (float[N] x) => (float[] head, float[] tail) {
            n = Shape(x)  head = Slice(table, zero, n)  minus = Neg(n)  tail = Slice(table, minus, last)
        }""",
        table=normal(rng, 5, 2),
        zero=[0],
        last=[LAST],
    )

    assert_matches_reference(model, *({"x": normal(rng, size)} for size in [3, 5, 8, 0]))


def test_slice_takes_any_bounds_from_data(rng):
    model = parse("g (float[N] x, int64[1] a, int64[1] b, int64[1] c) => (float[] y) { y = Slice(x, a, b, , c) }")
    ours, reference = our_session(model), cpu_session(model)
    positions = [FIRST, -9, -2, 0, 3, 9, 2**31 - 1, LAST]

    def feed(size, *bounds):
        return {"x": normal(rng, size)} | {name: np.array([value]) for name, value in zip("abc", bounds, strict=True)}

    with pytest.raises(Exception, match=r"Slice node .*a step is 0"):
        ours.run(None, feed(5, 0, 1, 0))
    for case in itertools.product([0, 5], positions, positions, [FIRST, -2, -1, 1, 3, LAST]):
        inputs = feed(*case)
        assert_same(ours.run(None, inputs), reference.run(None, inputs))


def test_split_gives_the_remainder_to_the_last_part(rng):
    model = parse(
        """g (float[N, 5] x, int64[2] lengths) => (float[] a, float[] b, float[] c, float[] d, float[] e) {
            a, b, c = Split <num_outputs = 3> (x)  d, e = Split <axis = -1> (x, lengths)
        }"""
    )
    cases = [(7, [2, 3]), (4, [0, 5]), (0, [4, 1])]

    assert_matches_reference(model, *({"x": normal(rng, n, 5), "lengths": np.array(s)} for n, s in cases))


def test_old_opsets_give_positions_as_attributes(rng):
    model = parse(
        """g (float[N, 4] x) => (float[] a, float[] b, float[] c, float[] d) {
            a = Slice <starts = [1], ends = [100]> (x)
            b, c = Split <axis = 1, split = [1, 3]> (x)
            d = Pad <pads = [1, -1, 0, 2], value = 1.5> (x)
        }""",
        opset=9,
    )

    assert_matches_reference(model, x=normal(rng, 3, 4))


def padded_in_every_mode(inputs, **weights):
    nodes = "\n".join(f'{mode} = Pad <mode = "{mode}"> (x, pads, fill)' for mode in MODES)
    outputs = ", ".join(f"float[] {mode}" for mode in MODES)
    return parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", fill=np.float32(9), **weights)


@hypothesis.settings(max_examples=max(hypothesis.settings().max_examples // 2, 2))
@hypothesis.given(st.lists(st.integers(-1, 3), min_size=4, max_size=4))
@hypothesis.example([2, -1, 1, 3])
def test_pad_crops_before_it_extends(pads):
    rng = np.random.default_rng(0)
    model = padded_in_every_mode("float[N, M] x", pads=pads)

    assert_matches_reference(model, {"x": normal(rng, 5, 6)}, {"x": normal(rng, 7, 19)})


def test_pad_takes_amounts_from_data(rng):
    model = padded_in_every_mode("float[N, M] x, int64[4] pads")
    ours, reference, x = our_session(model), cpu_session(model), normal(rng, 3, 4)

    for pads in [(0, 4, 0, 0), (-2, 0, -2, 0), (LAST, 0, LAST, 0)]:
        with pytest.raises(Exception, match="Pad node"):
            ours.run(None, {"x": x, "pads": np.array(pads)})
    for pads in [(0, 0, 0, 0), (2, 3, 1, 2), (-1, 1, 1, -2)]:
        inputs = {"x": x, "pads": np.array(pads)}
        assert_same(ours.run(None, inputs), reference.run(None, inputs))


def test_borders_and_triangles(rng):
    model = parse(
        """g (float[N, M] x, int64 k) => (float[] a, float[] b, float[] c, float[] d, float[] e) {
            a = Pad <mode = "wrap"> (x, wide, , last)
            b = Pad(x, beyond, , last)
            c = CenterCropPad(x, shape)
            d = Trilu(x, k)
            e = Trilu <upper = 0> (x)
        }""",
        wide=[9, 7],
        beyond=[-5, 3],
        last=[-1],
        shape=[2, 7],
    )

    assert_matches_reference(model, *({"x": normal(rng, n, 4), "k": np.array(k)} for n, k in [(5, -1), (1, LAST)]))
