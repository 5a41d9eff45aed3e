"""The judge must let rounding pass, and nothing else."""

import numpy as np
import pytest

from everyday_data import KINDS, sample
from helpers import normal, parse
from judgement import ILL_CONDITIONED, Judge, Mismatch


@pytest.fixture
def product(rng):
    w = np.float32(rng.integers(-2, 3, (40, 9)))
    text = "g (float[M, 40] x) => (float[M, 9] y, bool[M, 9] positive) { y = MatMul(x, w)  positive = Less(zero, y) }"
    return Judge(parse(text, w=w, zero=np.float32(0))), w


@pytest.mark.parametrize("kind", KINDS)
def test_a_product_in_float64_is_right(product, rng, kind):
    (judge, w), x = product, sample(rng, kind, (30, 40))
    with np.errstate(invalid="ignore"):
        y = np.float32(np.float64(x) @ w)

    judge.check({"x": x}, [y, y > 0])

    assert judge.counts["results"] == 2 * y.size
    assert judge.counts[ILL_CONDITIONED] < 0.1 * y.size


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("gaussian", lambda y: y * np.float32(1.0001)),
        ("whole numbers", lambda y: np.nextafter(y, np.float32(0))),
        ("exact zeros", lambda y: y + np.float32(1e-30)),
        ("outlier", lambda y: y + np.abs(y).max() * np.float32(1e-6)),
        ("subnormals", lambda y: y * (np.abs(y) >= np.finfo(np.float32).smallest_normal)),
        ("infinities", lambda y: np.where(np.isinf(y), np.nan, y)),
    ],
)
def test_the_faults_of_shortcuts_are_caught(product, rng, kind, fault):
    judge, feed = product[0], {"x": sample(rng, kind, (30, 40))}
    feed["x"][0] *= kind != "exact zeros"
    y, positive = judge.session.run(None, feed)

    with pytest.raises(Mismatch, match="y is wrong"):
        judge.check(feed, [fault(y), positive])


def test_a_comparison_may_flip_only_within_a_rounding_error_of_its_threshold(product, rng):
    judge, w = product
    x = normal(rng, 2, 40)
    x[0] -= w[:, 0] * (x[0] @ w[:, 0]) / (w[:, 0] @ w[:, 0])
    y, positive = judge.session.run(None, {"x": x})

    positive[0, 0] ^= True
    judge.check({"x": x}, [y, positive])
    positive[1, 0] ^= True

    assert judge.counts[ILL_CONDITIONED] == 1
    with pytest.raises(Mismatch, match="positive is wrong in 1 of"):
        judge.check({"x": x}, [y, positive])
