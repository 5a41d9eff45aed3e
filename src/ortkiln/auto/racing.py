"""The stage of a trial that times both engines, on a machine where the program may be busy.

Other work only ever adds time, so each engine is judged by its fastest run. They take turns, until each has had enough
rounds in which Linux kept none of its threads waiting for a core. If those never come, a run on several threads
mostly measures who copes better with missing ones. Then we must also win in processor time, on one thread.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ortkiln.auto.launching import TrialJob
from ortkiln.auto.verdicts import Lap, Verdict
from ortkiln.errors import BackendUnavailable

_CALM_ROUNDS, _MOST_ROUNDS = 3, 6
_ROUND_SECONDS = 0.08
_PAUSE_SECONDS = 0.08  # lets the other engine's spinning workers go to sleep
_MOST_SECONDS = 10  # for one size, after which two rounds must do
_MOST_WAITING = 0.1  # of a calm round's time
_SWITCH_SECONDS = 1.5e-6  # that `Switch` adds to each of our runs


class _Round(NamedTuple):
    seconds: float
    is_calm: bool


def race(job: TrialJob, samples: Mapping[str, Mapping[str, Any]], verdict: Verdict) -> Verdict:
    """In a new process, so that opening our session costs what it will cost a program."""
    recipe, cache = job.recipe, job.ledger.cache
    recipe.import_library()
    # A thread's processor time does not grow while others have the cores.
    before, start = cache.entries(), time.thread_time()
    theirs, middle = recipe.open(None), time.thread_time()
    ours, end = recipe.open(job.options), time.thread_time()
    # The cache touches what it reads.
    code = [
        path.name
        for path, now in cache.entries().items()
        if path in before and now.st_mtime_ns > before[path].st_mtime_ns
    ]
    if not code:
        raise BackendUnavailable("the cache did not keep its code; it may need a larger cache_limit")
    laps = {size: time_both(recipe.bind(theirs, feeds), recipe.bind(ours, feeds)) for size, feeds in samples.items()}
    if disturbed := [size for size, lap in laps.items() if not lap.was_calm]:
        del theirs, ours
        single = recipe.on_one_thread()
        sides = single.open(None), single.open(job.options)
        for size in disturbed:
            their_work, our_work = measure_work([single.bind(side, samples[size]) for side in sides])
            lap, races = laps[size], verdict.laps[size].races + 1 if size in verdict.laps else 1
            laps[size] = lap._replace(
                our_seconds=max(lap.our_seconds, lap.their_seconds * our_work / their_work), races=races
            )
    return verdict._replace(laps=verdict.laps | laps, their_start=middle - start, our_start=end - middle, code=code)


def measure_work(runs: Sequence[Callable[[], object]]) -> list[float]:
    """The least processor time of a run on this thread, for each."""
    rounds = [[_time_round(run, time.thread_time).seconds for run in runs] for _ in range(_CALM_ROUNDS)]
    return [min(side) for side in zip(*rounds, strict=True)]


def time_both(theirs: Callable[[], object], ours: Callable[[], object]) -> Lap:
    theirs(), ours()  # The first runs allocate.
    pairs: list[tuple[_Round, _Round]] = []
    calm, deadline = 0, time.monotonic() + _MOST_SECONDS
    while calm < _CALM_ROUNDS and len(pairs) < _MOST_ROUNDS and (len(pairs) < 2 or time.monotonic() < deadline):
        pairs.append((_time_round(theirs), _time_round(ours)))
        calm += all(each.is_calm for each in pairs[-1])
    their_seconds, our_seconds = (min(each.seconds for each in side) for side in zip(*pairs, strict=True))
    return Lap(their_seconds, our_seconds + _SWITCH_SECONDS, was_calm=calm >= 2)


def _time_round(run: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> _Round:
    time.sleep(_PAUSE_SECONDS)
    waited, deadline, marks = _seconds_waiting(), time.perf_counter() + _ROUND_SECONDS, [clock()]
    while len(marks) < 2 or time.perf_counter() < deadline:  # A thread's own clock stands still while it waits.
        run()
        marks.append(clock())
    is_calm = _seconds_waiting() - waited < _MOST_WAITING * (marks[-1] - marks[0])
    return _Round(min(map(float.__sub__, marks[1:], marks)), is_calm)


def _seconds_waiting() -> float:
    """For which this process's threads could have run, but had no core."""
    nanoseconds = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has ended.
            nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9
