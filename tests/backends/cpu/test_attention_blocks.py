"""Attention over many blocks of keys: those that a mask hides are skipped, and few queries take them in segments."""

import numpy as np
import pytest

from helpers import assert_matches_reference, normal, parse
from ortkiln.targets import find_target

KEYS = 200
ADDED, CHOSEN = "Add(scores, mask)", "Where(shown, scores, hidden)"


def masked(masking, before=""):
    return parse(
        f"""g (float[2, Q, 16] q, float[2, 16, K] k, float[2, K, 16] v, float[2, 1, K] mask) => (float[] y) {{
            shown = Equal(mask, zero)
            scores = MatMul(q, k)
            {before}
            masked = {masking}
            weights = Softmax(masked)
            y = MatMul(weights, v)
        }}""",
        zero=np.float32(0),
        hidden=np.float32(-np.inf),
    )


def padded(rng, queries, hidden, **changes):
    """The first sequence is padded on the right, and the second on the left."""
    mask = np.zeros((2, 1, KEYS), np.float32)
    mask[0, :, 70:] = mask[1, :, :130] = hidden
    feed = {"q": normal(rng, 2, queries, 16), "k": normal(rng, 2, 16, KEYS), "v": normal(rng, 2, KEYS, 16)}
    for name, (index, value) in changes.items():
        feed[name][index] = value
    return feed | {"mask": mask}


@pytest.mark.parametrize("masking", [ADDED, CHOSEN])
def test_hidden_keys_count_only_where_they_are_not_finite(rng, masking):
    lowest = np.finfo(np.float32).min

    plan = assert_matches_reference(
        masked(masking),
        *(padded(rng, 59, hidden) for hidden in (lowest, -np.inf, -1e4, -20)),
        *(padded(rng, 48, lowest, v=((0, 150, 3), value)) for value in (np.nan, np.inf)),
        padded(rng, 48, lowest, k=((0, 3, 150), np.nan)),
        padded(rng, 48, -200, k=((0, 3, 150), 300)),
    )

    assert plan.fusions["Attention"] == 1


def test_weights_that_are_zeroed_for_nan_still_pass_on_a_nan_in_the_values(rng):
    model = parse(
        """g (float[2, Q, 16] q, float[2, K, 16] k, float[2, K, 16] v, float[2, 1, K] mask) => (float[] y) {
            keys = Transpose<perm=[0, 2, 1]>(k)  scores = MatMul(q, keys)  masked = Add(scores, mask)
            weights = Softmax(masked)  is_nan = IsNaN(weights)  zeroed = Where(is_nan, zero, weights)
            y = MatMul(zeroed, v)
        }""",
        zero=np.float32(0),
    )

    def spoiled(queries):
        """The first sequence has a key of NaN, and the second is all padding."""
        feed = padded(rng, queries, 0) | {"k": normal(rng, 2, KEYS, 16)}
        feed["k"][0, 9], feed["mask"][1] = np.nan, -np.inf
        feed["v"][0, 9, 3], feed["v"][1, 150, 12] = np.nan, np.inf
        return feed

    assert assert_matches_reference(model, spoiled(1), spoiled(65)).fusions["Attention"] == 1


def test_a_mask_that_looks_at_the_scores_hides_no_block_unseen(rng):
    model = masked(
        "Where(shown, strong, hidden)", "is_strong = Greater(scores, zero)  strong = Where(is_strong, scores, hidden)"
    )

    assert assert_matches_reference(model, padded(rng, 48, -1)).fusions["Attention"] == 1


@pytest.mark.parametrize(("target", "window"), [("host", -1), ("x86-64-v3", 70)])
def test_heads_that_share_keys_see_a_long_past_through_a_causal_mask(rng, target, window):
    if not find_target(target).runs_here:
        pytest.skip(f"this processor cannot run {target}")
    model = parse(
        f"""g (float[1, S, 960] x, float[1, 2, P, 96] k, float[1, 2, P, 96] v, int32[1] last, bool[T] mask)
            => (float[] y) {{
            size = Shape(mask)
            total = Cast<to=6>(size)
            y, new_k, new_v = com.microsoft.GroupQueryAttention<
                num_heads=6, kv_num_heads=2, local_window_size={window}>(x, "", "", k, v, last, total)
        }}"""
    )

    def step(length, held):
        lengths = {"last": np.int32([held + length - 1]), "mask": np.ones(held + length, bool)}
        return {name: normal(rng, 1, 2, held, 96) for name in "kv"} | lengths | {"x": normal(rng, 1, length, 960)}

    feeds = [step(*sizes) for sizes in [(1, 63), (1, 64), (1, 300), (2, 191), (193, 0), (50, 130)]]

    assert_matches_reference(model, *feeds, options={"target_cpu": target})


def test_queries_may_be_gathered_feature_by_feature(rng):
    model = parse(
        """g (float[2, 1, 5, 4] x, int64[2, 1, 3, 4] at, float[2, 1, K, 4] k, float[2, 1, K, 4] v) => (float[] y) {
            q = GatherElements <axis = 2> (x, at)  t = Transpose <perm = [0, 1, 3, 2]> (k)
            s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)
        }"""
    )
    feed = {name: normal(rng, 2, 1, length, 4) for name, length in [("x", 5), ("k", 17), ("v", 17)]}

    plan = assert_matches_reference(model, at=rng.integers(0, 5, (2, 1, 3, 4)), **feed)

    assert "Attention" in plan.fusions
