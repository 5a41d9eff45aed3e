"""Assembles the commands, and turns errors into one line and an exit status."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from ortkiln.cli.assignments import join_assignments
from ortkiln.cli.bench import bench
from ortkiln.cli.build import build
from ortkiln.cli.cache import cache
from ortkiln.cli.check import check
from ortkiln.cli.compile import compile
from ortkiln.cli.devices import devices
from ortkiln.cli.exec import SETTINGS, execute
from ortkiln.cli.explain import explain
from ortkiln.cli.output import plain
from ortkiln.cli.profile import profile
from ortkiln.cli.report import report
from ortkiln.cli.run import run
from ortkiln.errors import Error

_ERROR_STATUS = 2  # 1 means a mismatch

app = typer.Typer(
    help="Compile ONNX models with IREE, and compare them with ONNX Runtime's CPU provider.",
    epilog="Example: ortkiln bench",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        import onnxruntime

        print(f"ortkiln {version('ortkiln')} (ONNX Runtime {onnxruntime.__version__})")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


app.command("exec", **SETTINGS)(execute)
app.command(epilog="Example: ortkiln run model.onnx --input x=x.npy -o outputs.npz")(run)
app.command(epilog="Example: ortkiln compile model.onnx -o model.compiled.onnx --target-cpu x86-64-v3")(compile)
app.command(epilog="Example: ortkiln build models -o compiled --backend iree-cpu -j 4")(build)
app.command(epilog="Example: ortkiln explain model.onnx")(explain)
app.command(epilog="Example: ortkiln bench model.onnx --dim batch=8 --threads 2")(bench)
app.command(epilog="Example: ortkiln check model.onnx --input inputs.npz --save-reproducer fault")(check)
app.command(epilog="Example: ortkiln profile model.onnx --trace trace.json")(profile)
app.command(epilog="Example: ortkiln report model.onnx -o report.html")(report)
app.command(epilog="Example: ortkiln devices --json")(devices)
app.add_typer(cache, name="cache")


def main(arguments: Sequence[str] | None = None) -> None:
    given = join_assignments(sys.argv[1:] if arguments is None else arguments)
    try:
        sys.exit(app(given or ["--help"], prog_name="ortkiln", standalone_mode=False) or 0)
    except typer.TyperException as error:
        command = context.command_path if (context := getattr(error, "ctx", None)) else "ortkiln"
        _fail(f"{error.format_message()} (see `{command} --help`)")
    except (Error, OSError, MemoryError) as error:
        _fail(str(error) or type(error).__name__)


def _fail(message: str) -> NoReturn:
    print(f"error: {plain(message)}", file=sys.stderr)
    sys.exit(_ERROR_STATUS)
