import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, normal, our_session, parse


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_follows_the_axis_rule_of_its_opset(rng, opset):
    model = parse(
        """g (float[A, B, C] x) => (float[] a, float[] b, float[] c, float[] d, float[] e) {
            a = Softmax(x)
            b = Softmax<axis = 0>(x)
            c = Softmax<axis = -2>(x)
            d = LogSoftmax(x)
            e = LogSoftmax<axis = 1>(x)
        }""",
        opset,
    )
    extreme = np.array([[1, np.inf, 0], [-np.inf] * 3, [np.nan, 1, 2], [-np.inf, 0, 1], [1e4, 0, -1e4]], np.float32)
    inputs = [normal(rng, 2, 3, 37), normal(rng, 1, 1, 1), normal(rng, 2, 0, 3), extreme[:, None]]

    assert_matches_reference(model, *({"x": x} for x in inputs))


def test_losses_weigh_ignore_and_reduce(rng):
    model = parse(
        """g (float[N, 5, D] x, int64[N, D] t) => (float[] a, float[] b, float[] c, float[] d, float[] e, float[] p) {
            a = NegativeLogLikelihoodLoss(x, t)
            b = NegativeLogLikelihoodLoss<reduction = "none", ignore_index = 2>(x, t, w)
            c = NegativeLogLikelihoodLoss<ignore_index = 2>(x, t)
            d = SoftmaxCrossEntropyLoss<reduction = "sum">(x, t, w)
            e, p = SoftmaxCrossEntropyLoss<ignore_index = -1>(x, t, w)
        }""",
        w=rng.random(5, np.float32),
    )
    targets = [rng.integers(-5, 5, (4, 7)), np.full((1, 1), 2)]

    assert_matches_reference(model, *({"x": normal(rng, len(t), 5, t.shape[1]), "t": t} for t in targets))


def test_a_label_out_of_range_fails_unless_it_is_ignored(rng):
    session = our_session(
        parse("""g (float[N, 3] x, int32[N] t) => (float[] y) {
            [loss] y = SoftmaxCrossEntropyLoss<ignore_index = -100>(x, t)
        }""")
    )

    with pytest.raises(Exception, match=r"loss.*out of range"):
        session.run(None, {"x": normal(rng, 2, 3), "t": np.int32([0, 3])})
    assert np.isfinite(session.run(None, {"x": normal(rng, 2, 3), "t": np.int32([0, -100])})[0])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.sampled_from([7, 11, 13]), st.data())
def test_softmax_matches_on_any_axis(shape, opset, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    model = parse(
        f"""g (float[{", ".join("?" * len(shape))}] x) => (float[] a, float[] b) {{
            a = Softmax<axis = {axis}>(x)
            b = LogSoftmax<axis = {axis}>(x)
        }}""",
        opset,
    )

    assert_matches_reference(model, x=10 * normal(np.random.default_rng(0), *shape))
