"""The arguments that the commands share."""

from __future__ import annotations

from typing import Annotated

import typer

from ortkiln.engines.names import NAMES

BACKEND_HELP = f"One of {', '.join(NAMES)}, or a provider's name or library. Commas make a list, tried in order."
INPUT_HELP = (
    "One input from a .npy, .npz or .pb file, or as numbers (sr=16000, scales=0.5,1), or FILE.npz for several. "
    "May be repeated."
)

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://OWNER/REPO/FILE.")]
Backend = Annotated[str, typer.Option("--backend", metavar="NAME", help=BACKEND_HELP)]
TargetCpu = Annotated[
    str | None,
    typer.Option("--target-cpu", metavar="NAMES", help="Processors, as in x86-64-v3,aarch64; fleet is the usual set."),
]
TargetArch = Annotated[
    str | None,
    typer.Option("--target-arch", metavar="NAMES", help="GPUs to compile for, such as sm_80,sm_89 or gfx1100."),
]
Options = Annotated[
    list[str] | None, typer.Option("--option", metavar="NAME=VALUE", help="A provider option. May be repeated.")
]
Threads = Annotated[
    int | None,
    typer.Option("--threads", metavar="N", help="Threads for each engine. By default, ONNX Runtime chooses."),
]
Dims = Annotated[
    list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="The size of a dynamic axis. May be repeated.")
]
Inputs = Annotated[
    list[str] | None, typer.Option("--input", metavar="NAME=FILE", help=f"{INPUT_HELP} The rest are generated.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
