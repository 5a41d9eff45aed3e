"""Reductions, running totals, and the operators that choose elements by value."""

import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from helpers import assert_matches_reference, declines, normal, our_session, parse

FOLDS = ["Sum", "Prod", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp", "Max", "Min"]
NAN, INF = np.nan, np.inf
AWKWARD = np.float32(
    [[NAN, 1, 2], [1, NAN, 2], [2, 2, NAN], [NAN, NAN, NAN], [-INF, -INF, -INF], [INF, 1, INF], [1000, 1000, -INF]]
)


def every_fold(element, sizes, axes, attributes="keepdims = 1"):
    nodes = "\n".join(f"{fold} = Reduce{fold} <{attributes}> (x, axes)" for fold in FOLDS)
    outputs = ", ".join(f"{element}[] {fold}" for fold in FOLDS)
    return parse(f"g ({element}[{sizes}] x) => ({outputs}) {{ {nodes} }}", axes=np.array(axes, np.int64))


@hypothesis.settings(max_examples=max(hypothesis.settings().max_examples // 2, 2))
@hypothesis.given(st.lists(st.integers(-3, 2), max_size=3), st.integers(0, 1), st.integers(0, 1))
@hypothesis.example([], 0, 1)
def test_reductions_fold_any_axes(axes, keepdims, noop):
    rng = np.random.default_rng(0)
    model = every_fold("float", "A, B, C", axes, f"keepdims = {keepdims}, noop_with_empty_axes = {noop}")

    assert_matches_reference(model, *({"x": 1 + normal(rng, *shape) / 8} for shape in [(2, 3, 19), (1, 1, 1)]))


def test_reductions_of_nan_infinities_and_nothing(rng):
    model = every_fold("float", "N, M", [1])

    assert_matches_reference(model, {"x": AWKWARD}, {"x": normal(rng, 0, 3)}, {"x": normal(rng, 2, 0)})


@pytest.mark.parametrize("element", ["int32", "int64"])
def test_integer_reductions_truncate_and_saturate(element):
    limits = np.iinfo(element)
    x = np.array([[-7, 2, 1], [3, 4, 4], [-3, -3, -3], [limits.max] * 3, [limits.min, limits.min, -1]], element)

    assert_matches_reference(every_fold(element, "N, M", [1]), x=x)


def test_bools_reduce_to_any_and_all(rng):
    model = parse(
        "g (bool[N, M] x) => (bool[] a, bool[] b) { a = ReduceMax(x, axes)  b = ReduceMin(x, axes) }", axes=[1]
    )

    assert_matches_reference(model, x=rng.random((20, 2)) < 0.5)


def test_running_totals_in_every_direction(rng):
    cases = list(itertools.product(["CumSum", "CumProd"], [0, 1], [0, 1]))
    nodes = "\n".join(f"{op}{e}{r} = {op} <exclusive = {e}, reverse = {r}> (x, last)" for op, e, r in cases)
    outputs = ", ".join(f"float[] {op}{e}{r}" for op, e, r in cases)
    model = parse(
        f"g (float[N, M] x, int32 axis) => ({outputs}, float[] y) {{ {nodes}  y = CumSum(x, axis) }}", opset=26, last=-1
    )
    cases = [((3, 9), 0), ((2, 4), -1), ((2, 0), 1)]

    assert_matches_reference(model, *({"x": normal(rng, *s), "axis": np.array(a, np.int32)} for s, a in cases))


def test_searches_settle_ties_and_nan_as_the_cpu_provider_does(rng):
    model = parse(
        """g (float[N, M] x, int64[1] k) => (int64[] a, int64[] b, int64[] c, int64[] d, float[] e,
                                             float[] top, int64[] top_at, float[] low, int64[] low_at) {
            a = ArgMax <axis = 1> (x)
            b = ArgMax <axis = 1, select_last_index = 1> (x)
            c = ArgMin <keepdims = 0> (x)
            d = ArgMin <axis = -1, select_last_index = 1> (x)
            e = Hardmax(x)
            top, top_at = TopK(x, k)
            low, low_at = TopK <axis = 0, largest = 0> (x, k)
        }"""
    )
    ties = rng.integers(0, 4, (9, 37)).astype(np.float32)

    assert_matches_reference(model, *({"x": x, "k": np.array([k])} for x, k in [(AWKWARD, 2), (ties, 7), (ties, 0)]))
    with pytest.raises(Exception, match="TopK node"):
        our_session(model).run(None, {"x": AWKWARD, "k": np.array([4])})


def test_sizes_follow_the_data(rng):
    model = parse(
        """g (float[N, M] x, bool[K] keep) => (int64[] at, float[] flat, float[] columns) {
            at = NonZero(x)  flat = Compress(x, keep)  columns = Compress <axis = -1> (x, keep)
        }"""
    )
    inputs = [AWKWARD, np.float32([[0, -0.0], [0, 3]]), np.zeros((2, 9), np.float32), normal(rng, 0, 2)]

    assert_matches_reference(model, *({"x": x, "keep": rng.random(5) < 0.6} for x in inputs))


@pytest.mark.parametrize("attributes", ["sorted = 1", "sorted = 0", "axis = 0"])
def test_unique_finds_first_occurrences(rng, attributes):
    model = parse(
        f"""g (float[N, 3] x) => (float[] y, int64[] first, int64[] inverse, int64[] counts) {{
            y, first, inverse, counts = Unique <{attributes}> (x)
        }}"""
    )
    inputs = [rng.integers(0, 2, (12, 3)).astype(np.float32), np.float32([[0, -0.0, -1]]), normal(rng, 0, 3)]
    if "axis" not in attributes:
        inputs += [AWKWARD, AWKWARD[1:]]

    assert_matches_reference(model, *({"x": x} for x in inputs))


def test_what_cannot_be_matched_is_declined():
    reasons = declines(
        parse(
            """g (float[N, 20] x, int64[1] axes) => (float[] a, float[] b, int64[] at, float[] c) {
                a = ReduceSum(x, axes)  b, at = TopK <sorted = 0> (x, k)  c = Unique <axis = 0> (x)
            }""",
            k=[3],
        )
    )

    assert "axes is computed at run time" in reasons["ReduceSum"]
    assert "sorted is 0" in reasons["TopK"]
    assert "slices of 20 elements" in reasons["Unique"]
