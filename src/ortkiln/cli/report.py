"""`ortkiln report`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ortkiln.artifacts.files import write_atomically
from ortkiln.cli.arguments import Backend, Dims, Inputs, ModelArgument, Options, Threads
from ortkiln.cli.assignments import parse_dims, parse_provider_options, read_inputs
from ortkiln.cli.output import say
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.errors import OptionError
from ortkiln.models.model import load_model
from ortkiln.models.paths import expand_user

_OUTPUT_HELP = "The page to write. An existing one is replaced."


def report(
    model: ModelArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", dir_okay=False, help=_OUTPUT_HELP)
    ] = Path("report.html"),
    inputs: Inputs = None,
    dim: Dims = None,
    threads: Threads = None,
    backend: Backend = DEFAULT_BACKEND,
    option: Options = None,
) -> None:
    """Write one web page on a model: its speed, partitions, timeline and roofline."""
    # These import onnx, which --help should not pay for.
    from ortkiln.cli.page.layout import render_page
    from ortkiln.tools.report import survey_model

    if output.suffix.lower() not in (".html", ".htm"):
        raise OptionError(f"--output takes an .html file, not {output}")
    (path := expand_user(output)).parent.mkdir(parents=True, exist_ok=True)
    engines = select_engines(backend, parse_provider_options(option, threads))
    given, dims = read_inputs(inputs), parse_dims(dim)
    survey = survey_model(load_model(model), given, dims, engines)
    write_atomically(path, [render_page(Path(model).name, survey).encode()])
    say(f"Wrote {output}: {survey.measurement.timing.ratio:.2f} times the CPU provider's speed on {survey.backend}.")
