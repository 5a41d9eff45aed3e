"""The arguments that the commands share, and their NAME=VALUE syntax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer

from ortkiln.declarations import as_text, option_name
from ortkiln.engines.names import NAMES
from ortkiln.errors import InputError, OptionError
from ortkiln.models.paths import expand_user
from ortkiln.models.values import Values

BACKEND_HELP = f"One of {', '.join(NAMES)}, or a provider's name or library. Commas make a list, tried in order."
_INPUT_HELP = (
    "One input from a .npy, .npz or .pb file, or FILE.npz for several. May be repeated. The rest are generated."
)

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://OWNER/REPO/FILE.")]
Backend = Annotated[str, typer.Option("--backend", metavar="NAME", help=BACKEND_HELP)]
TargetCpu = Annotated[
    str | None,
    typer.Option("--target-cpu", metavar="NAME", help="The processor to compile for, such as x86-64-v3 or aarch64."),
]
TargetArch = Annotated[
    str | None, typer.Option("--target-arch", metavar="NAME", help="The GPU to compile for, such as sm_80 or gfx1100.")
]
Options = Annotated[
    list[str] | None, typer.Option("--option", metavar="NAME=VALUE", help="A provider option. May be repeated.")
]
Threads = Annotated[
    int | None, typer.Option("--threads", metavar="N", help="Threads for each engine. By default, all usable cores.")
]
Dims = Annotated[
    list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="The size of a dynamic axis. May be repeated.")
]
Inputs = Annotated[list[str] | None, typer.Option("--input", metavar="NAME=FILE", help=_INPUT_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]

_ASSIGNING_FLAGS = ("--option", "--dim", "--input")


def join_assignments(arguments: Sequence[str]) -> list[str]:
    """Undoes the shell's splitting of `--dim batch = 2`."""
    joined: list[str] = []
    for argument in arguments:
        in_value = len(joined) > 1 and joined[-2] in _ASSIGNING_FLAGS and not argument.startswith("--")
        if in_value and (argument.startswith("=") or joined[-1].endswith("=")):
            joined[-1] += argument
        else:
            joined.append(argument)
    return joined


def parse_provider_options(
    assignments: list[str] | None, threads: int | None = None, **flags: str | None
) -> dict[str, object]:
    """The options that have flags of their own win over `--option`."""
    options: dict[str, object] = {}
    for text in assignments or ():
        name, equals, value = map(str.strip, as_text(text).partition("="))
        if not (name and equals):
            raise OptionError(f"--option takes NAME=VALUE, not {text!r}")
        group, dot, key = name.partition(".")  # as in tensorrt.fp16=1
        group = option_name(group)
        earlier = options.get(group)
        options[group] = (earlier if isinstance(earlier, dict) else {}) | {key: value} if dot else value
    return options | {name: value for name, value in {"threads": threads, **flags}.items() if value is not None}


def parse_dims(assignments: list[str] | None) -> dict[str, int]:
    dims = {}
    for text in assignments or ():
        name, _, size = map(str.strip, text.rpartition("="))
        if not (name and size.isdecimal()):
            raise InputError(f"--dim takes NAME=SIZE with a size of 0 or more, not {text!r}")
        dims[name] = int(size)
    return dims


def read_inputs(arguments: list[str] | None) -> Values:
    from ortkiln.models.input_files import read_archive, read_tensor

    feeds: Values = {}
    for text in map(str.strip, arguments or ()):
        name, equals, file = map(str.strip, text.partition("="))
        if text.lower().endswith(".npz") and (not equals or expand_user(text).exists()):
            feeds |= read_archive(expand_user(text))
        elif name and file:
            feeds[name] = read_tensor(expand_user(file), name)
        else:
            raise InputError(f"--input takes NAME=FILE or FILE.npz, not {text!r}")
    return feeds
