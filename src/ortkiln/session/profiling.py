"""Measures where the time of a run goes, kernel by kernel."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ortkiln.backends.timeline import Invocation, KernelRun, Timeline
from ortkiln.session.runner import Runner
from ortkiln.session.values import Values

_SECONDS = 0.5
_MIN_RUNS, _MAX_RUNS = 3, 100


@dataclass(frozen=True)
class KernelTime:
    """The calls of one kernel in one run. Its shape and depth are those of its last call."""

    node: str
    kind: str
    shape: tuple[int, ...]
    depth: int
    calls: int
    operations: int
    seconds: float


@dataclass(frozen=True)
class Span:
    name: str
    start: float  # seconds since the start of the run
    seconds: float
    kernel: KernelRun | None = None


@dataclass(frozen=True)
class Profile:
    """Medians over the runs."""

    runs: int
    kernels: tuple[KernelTime, ...]  # in the order of their first calls
    outside_seconds: float  # outside our programs: the CPU provider's nodes, ONNX Runtime and the way into ortkiln
    complete: bool  # false if a partition ran more kernels than can be recorded
    spans: tuple[Span, ...]  # of the run of median length

    @property
    def kernel_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)


class _Run(NamedTuple):
    start: float
    end: float
    invocations: Sequence[Invocation]


def measure_profile(runner: Runner, timeline: Timeline, feeds: Values) -> Profile:
    """`runner` is a session that records in `timeline`."""
    runner.run(feeds)  # compiles a more general program if these inputs need one, and allocates
    run = runner.bind(feeds)
    runs: list[_Run] = []
    deadline = time.perf_counter() + _SECONDS
    while len(runs) < _MIN_RUNS or (len(runs) < _MAX_RUNS and time.perf_counter() < deadline):
        first, start = len(timeline), time.perf_counter()
        run()
        runs.append(_Run(start, time.perf_counter(), timeline[first:]))
    if (rest := deadline - time.perf_counter()) > 0:  # The clocks' rates are compared over the whole time.
        time.sleep(rest)
        for _ in range(_MIN_RUNS):
            run()

    tick = _tick_seconds(timeline) if timeline else 0.0
    typical = sorted(runs, key=lambda run: run.end - run.start)[len(runs) // 2]
    outside = (run.end - run.start - sum(call.end - call.start for call in run.invocations) for run in runs)
    return Profile(
        runs=len(runs),
        kernels=_kernel_times(runs, tick),
        outside_seconds=statistics.median(outside),
        complete=all(call.complete for call in timeline),
        spans=tuple(_spans(typical, tick)),
    )


def _tick_seconds(timeline: Timeline) -> float:
    """The median of estimates over long intervals, since a thread may be held up between the two clocks' readings."""
    first, last = timeline[:_MIN_RUNS], timeline[-_MIN_RUNS:]
    pairs = ((a, b) for a in first for b in last if b.last_tick > a.last_tick)
    return statistics.median([(b.end - a.end) / (b.last_tick - a.last_tick) for a, b in pairs] or [0.0])


def _kernel_times(runs: Iterable[_Run], tick: float) -> tuple[KernelTime, ...]:
    samples: dict[Hashable, list[KernelTime]] = defaultdict(list)
    for run in runs:
        by_site: dict[Hashable, list[KernelRun]] = defaultdict(list)
        for kernel in (kernel for call in run.invocations for kernel in call.kernels()):
            by_site[kernel.site].append(kernel)
        for site, calls in by_site.items():
            last = calls[-1]
            operations, seconds = sum(call.operations for call in calls), tick * sum(call.ticks for call in calls)
            samples[site].append(
                KernelTime(last.node, last.kind, last.shape, last.depth, len(calls), operations, seconds)
            )
    return tuple(sorted(times, key=lambda time: time.seconds)[len(times) // 2] for times in samples.values())


def _spans(run: _Run, tick: float) -> Iterable[Span]:
    yield Span("Run", 0.0, run.end - run.start)
    for call in run.invocations:
        yield Span("Partition", call.start - run.start, call.end - call.start)
        for kernel in call.kernels():
            start = max(call.end - tick * (call.last_tick - kernel.start_tick), call.start)
            yield Span(kernel.kind, start - run.start, tick * kernel.ticks, kernel)
