"""`ortkiln check`"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ortkiln.agreement.checking import CheckReport
from ortkiln.cli.arguments import Backend, Dims, Inputs, Json, ModelArgument, Options, Threads
from ortkiln.cli.assignments import parse_dims, parse_provider_options, read_inputs
from ortkiln.cli.output import counted, describe_placement, print_inputs, print_json, print_table, say, show_progress
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.models.model import load_model
from ortkiln.tools.check import check_model

_REPRODUCER_HELP = "On a mismatch, write the nodes that show it and their inputs here."
_DIVERGENCE_FIELDS = ("node", "op_type", "problem", "context", "within", "is_amplified")
_LISTED_OUTPUTS = 8  # a decoder has two for each layer


def check(
    model: ModelArgument,
    inputs: Inputs = None,
    dim: Dims = None,
    save_reproducer: Annotated[Path | None, typer.Option(metavar="DIR", file_okay=False, help=_REPRODUCER_HELP)] = None,
    threads: Threads = None,
    backend: Backend = DEFAULT_BACKEND,
    option: Options = None,
    json: Json = False,
) -> None:
    """Compare a model's outputs with the CPU provider's.

    On a mismatch, finds the node that causes it, and exits with status 1.
    """
    with show_progress() as progress:
        engines = select_engines(backend, parse_provider_options(option, threads), progress)
        feeds, dims = read_inputs(inputs), parse_dims(dim)
        report = check_model(load_model(model), feeds, dims, engines)
    if json:
        print_json(_as_json(report))
    else:
        _print_report(report)
    if save_reproducer and report.divergence:
        report.save_reproducer(save_reproducer)
        if not json:
            say(f"Saved model.onnx and inputs.npz in {save_reproducer}.")
    raise typer.Exit(0 if report.ok else 1)


def _as_json(report: CheckReport) -> dict[str, object]:
    found = report.divergence
    return {
        "ok": report.ok,
        "backend": report.backend,
        "share": report.plan.share,
        "vacuous": report.is_vacuous,
        "inputs": [asdict(each) for each in report.inputs],
        "outputs": [asdict(output) for output in report.outputs],
        "divergence": found and {key: getattr(found, key) for key in _DIVERGENCE_FIELDS},
        "note": report.note,
    }


def _print_report(report: CheckReport) -> None:
    say(describe_placement(report.plan, report.backend))
    print_inputs(report.inputs)
    worst = sorted(report.outputs, key=lambda output: (output.problem is None, -output.error))
    rows = ((output.name, f"{output.error:.1e}", output.problem or "agrees") for output in worst[:_LISTED_OUTPUTS])
    print_table(["Output", "Error", "Result"], rows)
    if rest := worst[_LISTED_OUTPUTS:]:
        say(f"Not listed: {counted(len(rest), 'output')}, of which {sum(not o.problem for o in rest)} agree.")
    if report.note:
        say(report.note)
    if found := report.divergence:
        say(f"The first node to diverge is {found.node} ({found.op_type}): {found.problem}")
        if found.within:
            say(f"It is in the body of {', inside '.join(reversed(found.within))}.")
        if found.is_amplified:
            say("No node was found to be wrong by itself, so the model is sensitive to rounding there.")
        elif found.context:
            say(f"It diverges only with nodes before it; the reproducer keeps {len(found.context)} of them.")
        else:
            say("It diverges on its own, given the CPU provider's values for its inputs.")
    if report.is_vacuous:
        say("INCONCLUSIVE: the outputs agree, but these inputs do not exercise the model.", "bold yellow")
    elif not report.ok:
        say("MISMATCH: the outputs differ from the CPU provider's.", "bold red")
    elif any(output.problem for output in report.outputs):
        say("OK: the outputs differ from the CPU provider's only as far as rounding explains.", "bold green")
    else:
        say("OK: the outputs agree with the CPU provider's.", "bold green")
