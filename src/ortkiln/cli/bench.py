"""`ortkiln bench`"""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Annotated

import typer

from ortkiln.cli.arguments import Backend, Dims, Inputs, Json, Options, Threads
from ortkiln.cli.assignments import parse_dims, parse_provider_options, read_inputs
from ortkiln.cli.output import (
    describe_threads,
    percent,
    print_fallbacks,
    print_inputs,
    print_json,
    print_table,
    say,
    show_progress,
)
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.engines.timing import ROUNDS
from ortkiln.models.model import load_model
from ortkiln.tools.bench import measure
from ortkiln.tools.fastest import resolve_fastest

_MODEL_HELP = "An ONNX file, or hf://OWNER/REPO/FILE. By default, a built-in BERT-shaped encoder."


def bench(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=_MODEL_HELP)] = None,
    inputs: Inputs = None,
    dim: Dims = None,
    threads: Threads = None,
    backend: Backend = DEFAULT_BACKEND,
    option: Options = None,
    json: Json = False,
) -> None:
    """Time a model beside the CPU provider."""
    # These import onnx, which the other commands and --help should not pay for.
    from ortkiln.agreement.samples import find_sample
    from ortkiln.models.encoder import build_encoder

    given, dims = read_inputs(inputs), parse_dims(dim)
    with show_progress() as progress:
        engines = select_engines(backend, parse_provider_options(option, threads), progress)
        loaded = load_model(build_encoder() if model is None else model)
        reference = engines.reference(loaded)
        sample = find_sample(loaded, given, dims, engines, reference)
        feeds = sample.feeds
        ours = resolve_fastest(replace(engines, sample_inputs=feeds), loaded).ours(loaded)
    # The spinner's thread would compete with the engines, so it has stopped by now.
    result = measure(loaded, reference, ours, sample, engines.rounding(ours.backend))

    name, plan, timing = model or "built-in encoder", ours.plan, result.timing
    compile_seconds = sum(partition.compile_seconds for partition in plan.partitions)
    cached = bool(plan.partitions) and all(partition.cached for partition in plan.partitions)
    if json:
        shapes = {key: getattr(value, "shape", None) for key, value in feeds.items()}
        setup = {"model": name, "backend": ours.backend, "threads": engines.threads or None, "inputs": shapes}
        compilation = {"compile_seconds": compile_seconds, "cached": cached, "share": plan.share}
        print_json(setup | asdict(timing) | {"error": result.error, "agrees": result.agrees} | compilation)
        return

    print_fallbacks(ours.fallback_events)
    say(f"{name} on {describe_threads(engines.threads)}", "bold")
    print_inputs(sample.summarize())
    row = {
        "CPU provider": f"{timing.reference_seconds * 1e3:.3f} ms",
        ours.backend: f"{timing.seconds * 1e3:.3f} ms",
        "Speedup": f"{timing.ratio:.2f}x",
        "Error": f"{result.error:.1e}",
        "Compile": "cached" if cached else f"{compile_seconds:.1f} s",
        "Nodes taken": percent(plan.share),
    }
    print_table(list(row), [list(row.values())])
    say(f"Medians of {ROUNDS} rounds, whose speedups span {timing.lowest_ratio:.2f}x to {timing.highest_ratio:.2f}x.")
    if sample.vacuity:
        say(sample.vacuity, "yellow")
    if not result.agrees:
        say("The outputs differ by more than the tolerance; `ortkiln check` tells why.", "yellow")
