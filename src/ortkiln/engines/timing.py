"""Times engines side by side on a machine whose speed drifts."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

ROUNDS = 7
_ROUND_SECONDS = 0.2
_PAUSE_SECONDS = 0.2  # lets the other engine's spinning workers go to sleep
_MIN_RUNS = 2


@dataclass(frozen=True)
class Timing:
    """Medians over the rounds. A ratio is the CPU provider's time over ours, so above 1 we are faster."""

    reference_seconds: float
    seconds: float
    ratio: float
    lowest_ratio: float
    highest_ratio: float


def time_side_by_side(reference: Callable[[], object], ours: Callable[[], object], rounds: int = ROUNDS) -> Timing:
    """Takes each ratio within one round, so that drift cancels."""
    pairs = list(zip(*time_rounds([reference, ours], rounds), strict=True))
    ratios = [reference_seconds / seconds for reference_seconds, seconds in pairs]
    reference_seconds, seconds = map(statistics.median, zip(*pairs, strict=True))
    return Timing(reference_seconds, seconds, statistics.median(ratios), min(ratios), max(ratios))


def time_rounds(runs: Sequence[Callable[[], object]], rounds: int) -> list[tuple[float, ...]]:
    """For each engine, its seconds in each round. The engines take turns."""
    return list(zip(*([_time_round(run) for run in runs] for _ in range(rounds)), strict=True))


def _time_round(run: Callable[[], object]) -> float:
    time.sleep(_PAUSE_SECONDS)
    run()  # wakes the workers and fills the caches
    samples: list[float] = []
    deadline = time.perf_counter() + _ROUND_SECONDS
    while (start := time.perf_counter()) < deadline or len(samples) < _MIN_RUNS:
        run()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)
