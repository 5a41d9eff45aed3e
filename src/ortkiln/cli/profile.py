"""`ortkiln profile`"""

from __future__ import annotations

import json as json_text
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ortkiln.backends.cpu.peaks import Peaks
from ortkiln.backends.timeline import Timeline
from ortkiln.cli.arguments import Backend, Dims, Inputs, Json, ModelArgument, Options, Threads
from ortkiln.cli.assignments import parse_dims, parse_provider_options, read_inputs
from ortkiln.cli.output import (
    counted,
    describe_placement,
    describe_threads,
    print_json,
    print_table,
    say,
    show_progress,
)
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.models.model import load_model
from ortkiln.models.values import describe_shapes
from ortkiln.tools.fastest import resolve_fastest
from ortkiln.tools.profile import KernelTime, Profile, Span, profile_session

_TRACE_HELP = "Write one run as a trace, for Perfetto or chrome://tracing."
_TOP_HELP = "List the N slowest kernels; with 0, all in the order in which they run."


def profile(
    model: ModelArgument,
    inputs: Inputs = None,
    dim: Dims = None,
    top: Annotated[int, typer.Option(metavar="N", min=0, help=_TOP_HELP)] = 20,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False, help=_TRACE_HELP)] = None,
    threads: Threads = None,
    backend: Backend = DEFAULT_BACKEND,
    option: Options = None,
    json: Json = False,
) -> None:
    """Time each kernel of a model."""
    from ortkiln.agreement.samples import find_inputs  # imports onnx, which --help should not pay for

    timeline: Timeline = []
    with show_progress() as progress:
        engines = select_engines(backend, parse_provider_options(option, threads), progress)
        given, dims, loaded = read_inputs(inputs), parse_dims(dim), load_model(model)
        feeds = find_inputs(loaded, given, dims, engines)
        engines = resolve_fastest(replace(engines, sample_inputs=feeds), loaded)
        ours = engines.ours(loaded, timeline=timeline)
    result = profile_session(ours, timeline, loaded, feeds, engines)

    total = result.kernel_seconds
    if json:
        shapes = {key: getattr(value, "shape", None) for key, value in feeds.items()}
        setup = {"model": model, "backend": ours.backend, "threads": engines.threads or None, "inputs": shapes}
        counts = {"share": ours.plan.share, "runs": result.runs}
        times = {"kernel_seconds": total, "outside_seconds": result.outside_seconds}
        kinds = [{"kind": kind} | _totals(kernels, total) for kind, kernels in _by_kind(result)]
        kernels = [asdict(kernel) | _totals([kernel], total) for kernel in result.kernels]
        peaks = asdict(result.peaks) if result.peaks else None
        print_json(setup | counts | times | {"peaks": peaks, "kinds": kinds, "kernels": kernels})
    else:
        say(f"{model} on {describe_threads(engines.threads)}: {describe_shapes(feeds)}", "bold")
        say(describe_placement(ours.plan, ours.backend))
        _print_profile(result, top)
    if trace:
        trace.expanduser().write_text(json_text.dumps({"traceEvents": [_event(span) for span in result.spans]}))


def _by_kind(result: Profile) -> list[tuple[str, list[KernelTime]]]:
    groups = defaultdict(list)
    for kernel in result.kernels:
        groups[kernel.kind].append(kernel)
    return sorted(groups.items(), key=lambda group: -sum(kernel.seconds for kernel in group[1]))


def _totals(kernels: Sequence[KernelTime], total: float) -> dict[str, Any]:
    seconds, operations = sum(kernel.seconds for kernel in kernels), sum(kernel.operations for kernel in kernels)
    least = sum(kernel.limit_seconds for kernel in kernels)
    by_memory = sum(kernel.memory_seconds for kernel in kernels if kernel.memory_seconds > kernel.arithmetic_seconds)
    return {
        "calls": sum(kernel.calls for kernel in kernels),
        "seconds": seconds,
        "share": seconds / total if total else 0.0,
        "gflops": operations / seconds / 1e9 if operations and seconds else None,
        "share_of_limit": least / seconds if least and seconds else None,
        "limit": ("memory" if by_memory > least / 2 else "arithmetic") if least else None,
    }


def _print_profile(result: Profile, top: int) -> None:
    def figures(kernels: Sequence[KernelTime]) -> list[str]:
        calls, seconds, share, gflops, reached, limit = _totals(kernels, result.kernel_seconds).values()
        of_limit = [f"{reached:.0%} {limit}" if reached else ""] if result.peaks else []
        return [str(calls), f"{seconds * 1e3:.3f}", f"{share:.1%}", f"{gflops:.0f}" if gflops else "", *of_limit]

    def describe(kernel: KernelTime) -> list[str]:
        shape = "x".join(map(str, kernel.shape)) or "scalar"
        return [kernel.node, kernel.kind, f"{shape} by {kernel.depth}" if kernel.depth else shape, *figures([kernel])]

    headers = ["Calls", "ms", "Share", "GFLOP/s", *(["Of the limit"] if result.peaks else [])]
    listed = sorted(result.kernels, key=lambda kernel: -kernel.seconds)[:top] if top else result.kernels
    if listed:
        print_table(["Node", "Kind", "Shape", *headers], map(describe, listed))
        if rest := len(result.kernels) - len(listed):
            say(f"Not listed: {counted(rest, 'kernel')}; --top 0 lists all.")
        print_table(["Kind", *headers], ([kind, *figures(kernels)] for kind, kernels in _by_kind(result)))
    if result.peaks:
        say(_describe_peaks(result.peaks))
    inside, outside = result.kernel_seconds * 1e3, result.outside_seconds * 1e3
    say(f"Medians of {result.runs} runs: {inside:.3f} ms in kernels, {outside:.3f} ms outside compiled programs.")


def _describe_peaks(peaks: Peaks) -> str:
    arithmetic = [f"{rate / 1e9:.0f} GFLOP/s in {kind}" for kind, rate in peaks.arithmetic.items()]
    rates = list(peaks.bandwidth.values())
    memory = f"{rates[0] / 1e9:.0f} GB/s from the caches, down to {rates[-1] / 1e9:.0f} from memory"
    return f"Measured limits: {'; '.join([*arithmetic, memory])}."


def _event(span: Span) -> dict[str, object]:
    """In the Trace Event Format, whose times are microseconds."""
    event = {"name": span.name, "ph": "X", "pid": 1, "tid": 1, "ts": span.start * 1e6, "dur": span.seconds * 1e6}
    fields = ("node", "shape", "depth", "operations", "bytes") if span.kernel else ()
    return event | {"args": {field: getattr(span.kernel, field) for field in fields}}
