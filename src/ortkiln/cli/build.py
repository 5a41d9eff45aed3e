"""`ortkiln build`"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from ortkiln.cli.arguments import Json, Options, TargetArch, TargetCpu
from ortkiln.cli.assignments import parse_provider_options
from ortkiln.cli.output import plain, print_json, say
from ortkiln.engines.engines import DEFAULT_BACKEND

if TYPE_CHECKING:
    from ortkiln.build import BuildReport, StepResult

_MODELS_HELP = "ONNX files, URLs, hf:// addresses, or folders to search for .onnx files."
_BACKEND_HELP = f"A back end to compile for. May be repeated. By default, {DEFAULT_BACKEND}."
_JOBS_HELP = "How many models to work on at once. By default, one for each core."
_TESTS_HELP = "Also convert each ONNX test-case folder into one for iree-run-module."


def build(
    models: Annotated[list[str], typer.Argument(metavar="MODELS_OR_FOLDERS...", help=_MODELS_HELP)],
    output: Annotated[Path, typer.Option("-o", "--output", "--output-dir", metavar="DIR", help="Where to write.")],
    backend: Annotated[list[str] | None, typer.Option("--backend", metavar="NAME", help=_BACKEND_HELP)] = None,
    jobs: Annotated[int | None, typer.Option("-j", "--jobs", metavar="N", min=1, help=_JOBS_HELP)] = None,
    target_cpu: TargetCpu = None,
    target_arch: TargetArch = None,
    option: Options = None,
    convert_tests: Annotated[bool, typer.Option("--convert-tests", help=_TESTS_HELP)] = False,
    force: Annotated[bool, typer.Option("--force", help="Build even what has not changed.")] = False,
    json: Json = False,
) -> None:
    """Compile many models, skipping those that have not changed.

    Lists every failure at the end, and then exits with status 1.
    """
    from ortkiln.build import run
    from ortkiln.build.many import plan_many

    options = parse_provider_options(option, target_cpu=target_cpu, target_arch=target_arch)
    steps = plan_many(models, output, backend or DEFAULT_BACKEND, options, convert_tests)
    with _progress_bar() as progress:
        report = run(steps, output, jobs=jobs, force=force, progress=progress)
    if json:
        results = [asdict(result) | {"path": str(result.path)} for result in report.results]
        print_json({"ok": report.ok, "seconds": report.seconds, "results": results})
    else:
        _print_report(report)
    raise typer.Exit(0 if report.ok else 1)


@contextmanager
def _progress_bar() -> Iterator[Callable[[StepResult, int, int], None]]:
    """On standard error, and only if that is a terminal."""
    from rich import progress

    console = Console(stderr=True)
    latest = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), latest
    with progress.Progress(*columns, console=console, transient=True, disable=not console.file.isatty()) as bar:
        task = bar.add_task("", total=None)
        yield lambda result, done, total: bar.update(task, description=plain(result.name), completed=done, total=total)


def _print_report(report: BuildReport) -> None:
    for result in report.results:
        if not result.ok:
            say(f"{result.status}: {result.name}: {result.error}")
    if any(result.remembered for result in report.results):
        say("Models that failed before were not tried again, since nothing has changed. --force tries them.")
    say(report.summary, "bold green" if report.ok else "bold red")
