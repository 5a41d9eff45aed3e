"""`ortkiln compile`"""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Annotated

import typer

from ortkiln.cli.arguments import Backend, Inputs, Json, ModelArgument, Options, TargetArch, TargetCpu
from ortkiln.cli.assignments import parse_provider_options, read_inputs
from ortkiln.cli.output import describe_placement, print_fallbacks, print_json, say, show_progress
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.models.model import load_model
from ortkiln.tools.compile import compile_model

_SIDE_FILE_HELP = "Put code and weights in a file beside OUT. Models past 2 GB always do."


def compile(
    model: ModelArgument,
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="The compiled model to write.")],
    backend: Backend = DEFAULT_BACKEND,
    target_cpu: TargetCpu = None,
    target_arch: TargetArch = None,
    inputs: Inputs = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
    side_file: Annotated[bool, typer.Option("--side-file", help=_SIDE_FILE_HELP)] = False,
    option: Options = None,
    json: Json = False,
) -> None:
    """Write a compiled model, for this machine or another.

    If it can run here, it is first compared with the CPU provider.
    """
    options = parse_provider_options(option, target_cpu=target_cpu, target_arch=target_arch)
    with show_progress() as progress:
        engines = select_engines(backend, options, progress)
        engines = replace(engines, sample_inputs=read_inputs(inputs))
        report = compile_model(load_model(model), output, engines, overwrite=overwrite, side_file=side_file)

    size = sum(file.stat().st_size for file in (report.output, *report.side_files))
    error = report.check and max((output.error for output in report.check.outputs), default=0.0)
    if json:
        files = {"output": str(report.output), "side_files": list(map(str, report.side_files)), "bytes": size}
        backends = {"backend": report.backend, "fallback_events": list(map(asdict, report.fallback_events))}
        outcome = {"checked": report.checked, "error": error, "note": report.note, "seconds": report.seconds}
        print_json(files | backends | outcome | {"share": report.plan.share, **asdict(report.plan)})
        return

    print_fallbacks(report.fallback_events)
    say(f"Wrote {output} for {report.backend}: {size / 1e6:.1f} MB in {report.seconds:.1f} s.", "bold")
    for file in report.side_files:
        say(f"Keep {file.name} beside it.")
    say(describe_placement(report.plan, report.backend))
    if report.checked:
        say(f"Checked against the CPU provider: the error is {error:.1e}.")
    else:
        say(f"Not checked: {report.note}.", "yellow")
