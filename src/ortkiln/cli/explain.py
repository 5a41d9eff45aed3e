"""`ortkiln explain`"""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from ortkiln.cli.arguments import Backend, Json, ModelArgument, Options
from ortkiln.cli.assignments import parse_provider_options
from ortkiln.cli.output import counted, describe_placement, print_fallbacks, print_json, say, show_progress, tally
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.models.model import load_model
from ortkiln.plans import Plan
from ortkiln.tools.explain import explain_model

_LISTED = 6


def explain(
    model: ModelArgument,
    backend: Backend = DEFAULT_BACKEND,
    option: Options = None,
    list_all: Annotated[bool, typer.Option("--all", help="List every cause and every partition.")] = False,
    json: Json = False,
) -> None:
    """Show what runs where, which fusions fired, and why."""
    with show_progress() as progress:
        engines = select_engines(backend, parse_provider_options(option), progress)
        ours = explain_model(load_model(model), engines)
    plan = ours.plan
    if json:
        backends = {"backend": ours.backend, "fallback_events": list(map(asdict, ours.fallback_events))}
        print_json(backends | {"share": plan.share, "fusions": plan.fusions, **asdict(plan)})
    else:
        print_fallbacks(ours.fallback_events)
        _print_plan(plan, ours.backend, None if list_all else _LISTED)


def _print_plan(plan: Plan, backend: str, most: int | None) -> None:
    say(describe_placement(plan, backend), "bold")
    if causes := plan.root_causes:
        say()
        say(f"On the CPU provider: {counted(len(plan.declined), 'node')}, from {counted(len(causes), 'cause')}", "bold")
    for cause in causes[:most]:
        first = cause.nodes[0]
        others = f" and {len(cause.nodes) - 1} more" if len(cause.nodes) > 1 else ""
        say(f"  {first.op_type} {first.node}{others}: {first.reason}")
        if dragged := [decline.op_type for decline in cause.dragged]:
            say(f"    Drags along {counted(len(dragged), 'node')}: {tally(dragged)}")
    _say_unlisted(len(causes), most, "cause")

    largest = sorted(enumerate(plan.partitions, 1), key=lambda numbered: -len(numbered[1].nodes))
    for number, partition in sorted(largest[:most], key=lambda numbered: numbered[0]):
        origin = "from the cache" if partition.cached else f"compiled in {partition.compile_seconds:.1f} s"
        say()
        say(f"Partition {number}: {counted(len(partition.nodes), 'node')}, {origin}", "bold")
        say(f"  Operators: {tally(partition.op_types)}")
        say(f"  Fusions: {tally(partition.fusions)}")
    _say_unlisted(len(largest), most, "partition")


def _say_unlisted(count: int, most: int | None, noun: str) -> None:
    if most and count > most:
        say(f"Not listed: {counted(count - most, f'smaller {noun}')}. --all lists them.")
