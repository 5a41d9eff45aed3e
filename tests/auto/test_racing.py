"""The clock is a stand-in, so that these hold on a loaded machine."""

import itertools
import time

import pytest

from ortkiln.auto import racing


@pytest.mark.parametrize(("calm_from", "expected"), [(0, (3, True)), (2, (5, True)), (99, (6, False))])
def test_rounds_go_on_until_enough_are_calm_and_the_fastest_counts(monkeypatch, calm_from, expected):
    rounds = []

    def time_round(run):
        rounds.append(run)
        number = (len(rounds) - 1) // 2
        return racing._Round(run() * (1 if number == 2 else 5), number >= calm_from)

    monkeypatch.setattr(racing, "_time_round", time_round)
    monkeypatch.setattr(racing, "_MOST_SECONDS", 1e6)

    lap = racing.time_both(lambda: 3.0, lambda: 2.0)

    assert (len(rounds) // 2, lap.was_calm) == expected
    assert lap.speedup == pytest.approx(1.5, 1e-5)


def test_a_round_ends_although_its_runs_take_no_processor_time():
    runs, ticks = [], itertools.count(step=1e-3)
    racing._time_round(lambda: runs.append(time.sleep(0.05)), lambda: next(ticks))
    assert 1 <= len(runs) <= 2
