"""TopK's kernel skips whole vectors, and packs narrow keys with their indices."""

import numpy as np
import pytest

from helpers import our_session, parse

TYPES = {"float": "f4", "float16": "f2", "double": "f8", "int8": "i1", "uint8": "u1", "int32": "i4", "int64": "i8"}


def extremes(dtype):
    if dtype.kind != "f":
        return [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    tiny, most = np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max
    return [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -tiny, most, -most]


def stable_order(x, largest):
    """NaN is the greatest, and of equal keys the first comes first."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, kind="stable")


@pytest.mark.parametrize("name", TYPES)
def test_any_count_of_any_row_comes_in_a_stable_order(rng, name):
    dtype = np.dtype(TYPES[name])
    session = our_session(
        parse(
            f"""g ({name}[N, M] x, int64[1] k) => ({name}[] top, int64[] top_at, {name}[] low, int64[] low_at) {{
                top, top_at = TopK(x, k)  low, low_at = TopK <largest = 0> (x, k)
            }}""",
            opset=24,
        )
    )

    for length, count in [(1, 1), (17, 1), (64, 16), (211, 3), (211, 211), (1000, 40)]:
        x = (rng.standard_normal((5, length)) * 30).astype(np.int64 if dtype.kind != "f" else dtype).astype(dtype)
        x[1], x[2] = np.sort(x[1]), rng.choice(np.array(extremes(dtype), dtype), length)
        x[3, rng.integers(0, length, 4)], x[4, -1] = x[2, :4] if length >= 4 else 0, x[4].max()

        _, top_at, _, low_at = session.run(None, {"x": x, "k": np.array([count])})

        np.testing.assert_array_equal(top_at, stable_order(x, True)[:, :count])
        np.testing.assert_array_equal(low_at, stable_order(x, False)[:, :count])
