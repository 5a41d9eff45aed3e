"""Measures where the time of a run goes, kernel by kernel."""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ortkiln.backends.cpu.peaks import Peaks, measure_peaks
from ortkiln.backends.timeline import Invocation, KernelRun, Timeline
from ortkiln.cores import usable_cores
from ortkiln.engines.engines import DEFAULT_BACKEND, Engines
from ortkiln.engines.runner import SessionRunner
from ortkiln.models.model import Model
from ortkiln.models.values import Values
from ortkiln.options import parse_options

_SECONDS = 0.5
_MIN_RUNS, _MAX_RUNS = 3, 100
_NODE_SUFFIX = "_kernel_time"  # in the names of ONNX Runtime's events
_SUMMED = ("operations", "seconds", "bytes", "weight_bytes")  # over a kernel's calls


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
    start: float = 0.0  # of its first call, since the start of the run
    arithmetic: str = ""  # This and the next two are as in `KernelRun`.
    bytes: int = 0
    weight_bytes: int = 0
    # The least that it could take at the machine's peaks, if those were measured.
    arithmetic_seconds: float = 0.0
    memory_seconds: float = 0.0

    @property
    def limit_seconds(self) -> float:
        return max(self.arithmetic_seconds, self.memory_seconds)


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
    spans: tuple[Span, ...]  # of the run of median length
    peaks: Peaks | None = None

    @property
    def kernel_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)


class _Run(NamedTuple):
    start: float
    end: float
    invocations: Sequence[Invocation]


def profile_session(ours: SessionRunner, timeline: Timeline, model: Model, feeds: Values, engines: Engines) -> Profile:
    """In the most detail that the back end gives. `ours` records in `timeline`."""
    profile = measure_profile(ours, timeline, feeds)
    if ours.backend == DEFAULT_BACKEND:
        return with_limits(profile, engines) if profile.kernels else profile
    return profile if profile.kernels else measure_node_profile(engines.only(ours.backend), model, feeds)


def measure_profile(runner: SessionRunner, timeline: Timeline, feeds: Values) -> Profile:
    """`runner` is a session that records in `timeline`."""
    runner.run(feeds)  # compiles a more general program if these inputs need one, and allocates
    runs = _repeat(runner.bind(feeds), timeline)
    typical = sorted(runs, key=lambda run: run.end - run.start)[len(runs) // 2]
    outside = (run.end - run.start - sum(call.end - call.start for call in run.invocations) for run in runs)
    return Profile(
        runs=len(runs),
        kernels=_kernel_times(runs),
        outside_seconds=statistics.median(outside),
        spans=tuple(_spans(typical)),
    )


def with_limits(profile: Profile, engines: Engines) -> Profile:
    """Measures the machine's peaks, for a profile of the CPU back end, and holds each kernel against them.

    Activations may come from the smallest cache that holds one call's. Weights were last read a whole run ago.
    """
    kinds = {kernel.arithmetic for kernel in profile.kernels if kernel.operations}
    peaks = measure_peaks(parse_options(engines.options), engines.threads or usable_cores(), kinds)
    all_weights = sum(kernel.weight_bytes // kernel.calls for kernel in profile.kernels)

    def limited(kernel: KernelTime) -> KernelTime:
        activations, weights = kernel.bytes - kernel.weight_bytes, kernel.weight_bytes // kernel.calls
        # In a loop, only the first call has to fetch them from afar.
        nearby = (kernel.bytes - weights) / peaks.bandwidth_for(activations // kernel.calls)
        return replace(
            kernel,
            arithmetic_seconds=kernel.operations / peaks.arithmetic[kernel.arithmetic] if kernel.operations else 0.0,
            memory_seconds=nearby + weights / peaks.bandwidth_for(all_weights),
        )

    return replace(profile, kernels=tuple(map(limited, profile.kernels)), peaks=peaks)


def measure_node_profile(engines: Engines, model: Model, feeds: Values) -> Profile:
    """From ONNX Runtime's own profiler, for a back end that does not time its kernels. A partition is one node."""
    with tempfile.TemporaryDirectory(prefix="ortkiln-") as folder:
        runner = replace(engines, profile_prefix=Path(folder, "profile")).ours(model, quiet=True)
        runner.run(feeds)
        _repeat(runner.bind(feeds), [])
        events = json.loads(Path(runner.session.end_profiling()).read_text("utf-8"), strict=False)

    # A run is recorded when it ends, so after its nodes. Times are microseconds.
    runs: list[tuple[Span, list[Span]]] = []
    nodes: list[dict[str, Any]] = []
    samples: dict[str, list[KernelTime]] = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith(_NODE_SUFFIX):
            nodes.append(event)
        elif event["name"] == "model_run":
            spans = [
                Span(node["args"]["op_name"], (node["ts"] - event["ts"]) / 1e6, node["dur"] / 1e6) for node in nodes
            ]
            runs.append((Span("Run", 0.0, event["dur"] / 1e6), spans))
            for name, time_taken in _node_times(nodes).items():
                samples[name].append(time_taken)
            nodes = []
    whole, spans = sorted(runs[1:], key=lambda run: run[0].seconds)[(len(runs) - 1) // 2]
    outside = max(whole.seconds - sum(span.seconds for span in spans), 0.0)
    return Profile(len(runs) - 1, _medians(samples.values()), outside, spans=(whole, *spans))


def _node_times(events: Iterable[dict[str, Any]]) -> dict[str, KernelTime]:
    times: dict[str, KernelTime] = {}
    for event in events:
        name, details = event["name"].removesuffix(_NODE_SUFFIX), event["args"]
        shape = next((sizes for output in details.get("output_type_shape", ()) for sizes in output.values()), ())
        calls, seconds = (times[name].calls, times[name].seconds) if name in times else (0, 0.0)
        times[name] = KernelTime(name, details["op_name"], tuple(shape), 0, calls + 1, 0, seconds + event["dur"] / 1e6)
    return times


def _repeat(run: Callable[[], object], timeline: Timeline) -> list[_Run]:
    runs: list[_Run] = []
    deadline = time.perf_counter() + _SECONDS
    while len(runs) < _MIN_RUNS or (len(runs) < _MAX_RUNS and time.perf_counter() < deadline):
        first, start = len(timeline), time.perf_counter()
        run()
        runs.append(_Run(start, time.perf_counter(), timeline[first:]))
    return runs


def _medians(samples: Iterable[list[KernelTime]]) -> tuple[KernelTime, ...]:
    return tuple(sorted(times, key=lambda time: time.seconds)[len(times) // 2] for times in samples)


def _kernel_times(runs: Iterable[_Run]) -> tuple[KernelTime, ...]:
    samples: dict[Hashable, list[KernelTime]] = defaultdict(list)
    for run in runs:
        by_site: dict[Hashable, list[KernelRun]] = defaultdict(list)
        for kernel in (kernel for call in run.invocations for kernel in call.kernels()):
            by_site[kernel.site].append(kernel)
        for site, calls in by_site.items():
            last, start = calls[-1], calls[0].start - run.start
            sums: dict[str, Any] = {field: sum(getattr(call, field) for call in calls) for field in _SUMMED}
            same = {field: getattr(last, field) for field in ("node", "kind", "shape", "depth", "arithmetic")}
            samples[site].append(KernelTime(calls=len(calls), start=start, **same, **sums))
    return _medians(samples.values())


def _spans(run: _Run) -> Iterable[Span]:
    yield Span("Run", 0.0, run.end - run.start)
    for call in run.invocations:
        yield Span("Partition", call.start - run.start, call.end - call.start)
        for kernel in call.kernels():
            yield Span(kernel.kind, kernel.start - run.start, kernel.seconds, kernel)
