"""Finds the 8-bit weights that are too large to be summed in 16 bits, and how many can be summed so.

A lane of 16 bits sums the products of two weights from each word of a *run* of words. That is exact for any bytes if
no pair of weights sums to more than 128, where `vpmaddubsw` saturates, and if all their magnitudes sum to at most 255.
Where a vector of columns breaks a rule, one of its words is an *outlier*: up to `MOVED` of each weight in that word is
taken out of the run, to be multiplied by itself.
"""

from __future__ import annotations

import numpy as np

from ortkiln.graph.source import Array

MOVED = 64  # two such weights cannot saturate, and neither can what they leave
_MOST_OF_PAIR, _MOST_OF_RUN = 128, 255
_RUNS = (16, 8, 6, 4, 3, 2)
_WIDENED = 2.15  # multiplications for a word in 16-bit operands, and a little for their memory
_SAMPLE = 2**15  # weights that the choice of a run's length rests on


def plan_runs(weights: Array, words: int, lanes: int) -> tuple[int, Array] | None:
    """The fastest length of runs that divides `words`, and its outliers. None if wider operands are faster.

    `weights` is `[batch, depth, columns]`, in whole words and vectors.
    """
    batch, depth, columns = weights.shape
    vectors = weights.reshape(batch, depth, columns // lanes, lanes)
    sample = vectors[:, :, :: -(-weights.size // _SAMPLE)].reshape(batch, depth, -1)

    def cost(run: int, outliers: Array | None) -> float:
        return np.inf if outliers is None else (run + 1) / run + 2 * float(outliers.mean())

    longest = _MOST_OF_RUN / max(2 * float(np.abs(sample, dtype=np.int16).mean()), 1)
    runs = [run for run in _RUNS if words % run == 0 and run <= longest]
    guesses = {run: cost(run, find_outliers(sample, run, lanes)) for run in runs}
    for run in sorted(guesses, key=guesses.__getitem__):
        if guesses[run] < _WIDENED:
            outliers = find_outliers(weights, run, lanes)
            if outliers is not None and cost(run, outliers) < _WIDENED:
                return run, outliers
    return None


def find_outliers(weights: Array, run: int, lanes: int) -> Array | None:
    """Bools as `[batch, word, vector]`. None if some run stays too large even when all its words are outliers."""
    batch, depth, columns = weights.shape
    # [run, word, pair, weight, vector, lane]
    grouped = weights.astype(np.int16, order="C").reshape(-1, run, 2, 2, columns // lanes, lanes)
    saturates = np.abs(grouped[:, :, :, 0] + grouped[:, :, :, 1]) > _MOST_OF_PAIR
    outliers = _any_lane(saturates[:, :, 0] | saturates[:, :, 1])
    sizes = np.abs(grouped, out=grouped)
    too_large = sizes.sum((1, 3), np.int16) > _MOST_OF_RUN
    runs, vectors = np.nonzero(_any_lane(too_large[:, 0] | too_large[:, 1]))

    sizes, chosen = sizes[runs, :, :, :, vectors], outliers[runs, :, vectors]
    relief = np.minimum(sizes, MOVED).sum(3, np.int16)
    excess = sizes.sum((1, 3), np.int16) - (relief * chosen[:, :, None, None]).sum(1, np.int16) - _MOST_OF_RUN
    while len(left := np.flatnonzero((excess > 0).any((1, 2)))):
        runs, vectors, relief, excess = runs[left], vectors[left], relief[left], excess[left]
        gains = np.minimum(relief, np.maximum(excess, 0)[:, None]).sum((2, 3)) * ~outliers[runs, :, vectors]
        if not gains.any(1).all():
            return None
        best = gains.argmax(1)
        outliers[runs, best, vectors] = True
        excess -= relief[np.arange(len(best)), best]
    return outliers.reshape(batch, depth // 4, -1)


def _any_lane(flags: Array) -> Array:
    """`flags.any(-1)`, which NumPy is slow at for so short an axis."""
    return np.asarray(np.bitwise_or.reduce(flags.view(np.uint64), -1) != 0)
