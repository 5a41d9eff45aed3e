"""The gather and scatter operators."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from helpers import assert_matches_reference, normal, our_session, parse

pytestmark = pytest.mark.usefixtures("each_backend")

REDUCTIONS = ["none", "add", "mul", "min", "max"]


def test_gathers_count_negative_indices_from_the_end(rng):
    model = parse(
        """g (float[B, N, 3] x, int64[B, K, 1] at, int64[B] lengths)
            => (float[] a, float[] b, float[] c, float[] d, float[] e, float[] f, float[] h, float[] i) {
            a = Gather <axis = 1> (x, at)
            b = Gather <axis = 1> (x, last)
            shape = Shape(x)  n = Gather(shape, one)  before = Sub(n, one)
            c = Gather <axis = 1> (x, before)
            positions = Range(zero, n, one)
            d = Gather(table, positions)
            e = GatherElements <axis = 1> (x, at)
            f = GatherND <batch_dims = 1> (x, at)
            h = GatherND(x, pairs)
            i = ReverseSequence <batch_axis = 0, time_axis = 1> (x, lengths)
        }""",
        last=-1,
        zero=0,
        one=1,
        table=normal(rng, 30, 4),
        pairs=[[0, -1], [-1, 0]],
    )
    feeds = [
        {"x": normal(rng, b, n, 3), "at": rng.integers(-n, n, (b, k, 1)), "lengths": rng.integers(0, n + 1, b)}
        for b, n, k in [(3, 5, 4), (1, 1, 2), (2, 4, 0)]
    ]

    assert_matches_reference(model, *feeds)


@pytest.mark.parametrize(
    "node", ["Gather(x, at)", "GatherND(x, at)", "ScatterElements(x, at, new)", "ScatterND(x, at, new)"]
)
def test_an_index_out_of_range_names_the_node(rng, node):
    session = our_session(parse(f"g (float[N, 1] x, int64[K, 1] at, float[K, 1] new) => (float[] y) {{ y = {node} }}"))
    feed = {"x": normal(rng, 3, 1), "new": normal(rng, 2, 1)}

    for index in [3, -4, 2**62]:
        with pytest.raises(Exception, match=rf"{node.partition('(')[0]} node .*out of range"):
            session.run(None, feed | {"at": np.array([[0], [index]])})
    session.run(None, feed | {"at": np.array([[0], [-3]])})


@hypothesis.settings(max_examples=max(hypothesis.settings().max_examples // 2, 2))
@hypothesis.given(st.integers(0, 1), st.integers(0, 2**32))
def test_scatters_apply_duplicates_and_nan_in_order(axis, seed):
    rng = np.random.default_rng(seed)
    nodes = "\n".join(
        f"""elements_{kind} = ScatterElements <axis = {axis}, reduction = "{kind}"> (x, at, new)
            rows_{kind} = ScatterND <reduction = "{kind}"> (x, rows, new)"""
        for kind in REDUCTIONS
    )
    outputs = ", ".join(f"float[] elements_{kind}, float[] rows_{kind}" for kind in REDUCTIONS)
    model = parse(f"g (float[N, 3] x, int64[K, 3] at, int64[K, 1] rows, float[K, 3] new) => ({outputs}) {{ {nodes} }}")

    def values(count):
        return np.where(rng.random((count, 3)) < 0.2, np.nan, normal(rng, count, 3))

    feeds = [
        {"x": values(6), "at": rng.integers(-3, 3, (k, 3)), "rows": rng.integers(-2, 2, (k, 1)), "new": values(k)}
        for k in [6, 1, 0]
    ]
    assert_matches_reference(model, *feeds)


def test_tensor_scatter_writes_each_sample_at_its_own_index(rng):
    model = parse(
        """g (float[B, 2, 5, 3] cache, float[B, 2, S, 3] new, int64[B] at, int64[B] far)
            => (float[] a, float[] b, float[] c) {
            a = TensorScatter(cache, new, at)
            b = TensorScatter <mode = "circular"> (cache, new, far)
            c = TensorScatter(cache, new)
        }""",
        opset=24,
    )
    feed = {"cache": normal(rng, 2, 2, 5, 3), "new": normal(rng, 2, 2, 2, 3), "far": np.array([4, 12])}

    assert_matches_reference(model, feed | {"at": np.array([3, 0])})
    with pytest.raises(Exception, match=r"TensorScatter node .*beyond the end"):
        our_session(model).run(None, feed | {"at": np.array([4, 0])})
