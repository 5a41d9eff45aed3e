"""`ortkiln explain`"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import asdict

from ortkiln.cli.arguments import Backend, Json, ModelArgument, Options
from ortkiln.cli.assignments import parse_provider_options
from ortkiln.cli.output import counted, describe_placement, print_fallbacks, print_json, print_table, say, show_progress
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.models.model import load_model
from ortkiln.plans import Plan
from ortkiln.tools.explain import explain_model


def explain(
    model: ModelArgument, backend: Backend = DEFAULT_BACKEND, option: Options = None, json: Json = False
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
        _print_plan(plan, ours.backend)


def _print_plan(plan: Plan, backend: str) -> None:
    say(describe_placement(plan, backend), "bold")
    for number, partition in enumerate(plan.partitions, 1):
        origin = "from the cache" if partition.cached else f"compiled in {partition.compile_seconds:.1f} s"
        say()
        say(f"Partition {number}: {counted(len(partition.nodes), 'node')}, {origin}", "bold")
        say(f"  Operators: {_tally(partition.op_types)}")
        say(f"  Fusions: {_tally(partition.fusions)}")
    if plan.declined:
        groups = defaultdict(list)
        for decline in plan.declined:
            groups[decline.op_type, decline.reason].append(decline.node)
        say()
        say(f"On the CPU provider: {counted(len(plan.declined), 'node')}", "bold")
        commonest = sorted(groups.items(), key=lambda group: -len(group[1]))
        rows = ((op_type, len(nodes), nodes[0], reason) for (op_type, reason), nodes in commonest)
        print_table(["Operator", "Nodes", "First", "Reason"], rows)


def _tally(names: tuple[str, ...]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common()) or "none"
