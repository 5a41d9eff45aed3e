"""`ortkiln run`"""

from __future__ import annotations

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ortkiln.cli.arguments import BACKEND_HELP, INPUT_HELP, Json, ModelArgument, Options, Threads
from ortkiln.cli.assignments import parse_provider_options, read_inputs
from ortkiln.cli.output import print_fallbacks, print_json, print_table, say, show_progress
from ortkiln.errors import OptionError
from ortkiln.models.model import load_model
from ortkiln.models.paths import expand_user
from ortkiln.models.values import is_extension_array
from ortkiln.session.session import Session

_BACKEND_HELP = f"{BACKEND_HELP} One name must run every node. By default, a list that suits the machine."
_SHOWN_VALUES = 6


def run(
    model: ModelArgument,
    inputs: Annotated[list[str] | None, typer.Option("--input", metavar="NAME=FILE", help=INPUT_HELP)] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.npz", dir_okay=False, help="Save the outputs by name."),
    ] = None,
    backend: Annotated[str | None, typer.Option("--backend", metavar="NAME", help=_BACKEND_HELP)] = None,
    threads: Threads = None,
    option: Options = None,
    json: Json = False,
) -> None:
    """Run a model once, and show or save its outputs."""
    # These import onnx, which --help should not pay for.
    from ortkiln.models.input_files import write_archive
    from ortkiln.models.inputs import fit_inputs

    if output and output.suffix.lower() != ".npz":
        raise OptionError(f"--output takes an .npz file, not {output}")
    options: dict[str, Any] = parse_provider_options(option, threads)
    for name in options.keys() & {"model", "backend", "sample_inputs", "profiling"}:
        raise OptionError(f"{name!r} cannot be set with --option")
    feeds = read_inputs(inputs)
    with show_progress():
        if not all(isinstance(value, np.ndarray) for value in feeds.values()):
            feeds = fit_inputs(load_model(model).proto, feeds, {})
        session = Session(model, backend, sample_inputs=feeds, **options)
    started = time.perf_counter()
    results = session.run(feeds)
    seconds = time.perf_counter() - started
    if output:
        write_archive(expand_user(output), results)

    described = [_describe(spec.name, spec.type, results[spec.name]) for spec in session.outputs]
    if json:
        outputs = [item | ({} if output else {"values": _listed(results[item["name"]])}) for item in described]
        events = list(map(asdict, session.fallback_events))
        print_json({"backend": session.backend, "fallback_events": events, "seconds": seconds, "outputs": outputs})
        return

    print_fallbacks(session.fallback_events)
    say(f"Ran {model} on {session.backend} in {seconds * 1e3:.3f} ms.", "bold")
    rows = ([o["name"], o["type"], o["shape"], _preview(results[o["name"]])] for o in described)
    print_table(["Output", "Type", "Shape", "Values"], rows)
    if output:
        say(f"Saved the outputs in {output}.")


def _describe(name: str, onnx_type: str, value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        return {"name": name, "type": value.dtype.name if value.dtype != object else "string", "shape": [*value.shape]}
    return {"name": name, "type": onnx_type, "shape": [len(value)] if isinstance(value, list | dict) else None}


def _listed(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return (value.astype(np.float64) if is_extension_array(value) else value).tolist()
    return list(map(_listed, value)) if isinstance(value, list) else value


def _preview(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return ""
    return " ".join(map(str, value.flat[:_SHOWN_VALUES])) + (" ..." if value.size > _SHOWN_VALUES else "")
