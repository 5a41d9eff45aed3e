"""Reads the arguments of the form NAME=VALUE."""

import ast
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ortkiln.declarations import as_text, option_name
from ortkiln.errors import InputError, OptionError
from ortkiln.models.paths import expand_user
from ortkiln.models.values import Values

_ASSIGNING_FLAGS = ("--option", "--dim", "--input")
_LISTING_FLAGS = (*_ASSIGNING_FLAGS, "--target-cpu", "--target-arch")
_ITEMS = re.compile(r"(?!-[a-z-])[\w.,+-]+")  # and no flag
_OPEN_LIST = re.compile(r"[^=]+= *\[.*,")


def join_assignments(arguments: Sequence[str]) -> list[str]:
    """Undoes the shell's splitting of `--dim batch = 2`, `--input x=[1, 2]` and `--target-cpu fleet, aarch64`."""
    joined: list[str] = []
    for argument in arguments:
        in_value = len(joined) > 1 and joined[-2] in _ASSIGNING_FLAGS and not argument.startswith("--")
        is_unfinished = in_value and (joined[-1].endswith("=") or _OPEN_LIST.fullmatch(joined[-1]))
        in_list = len(joined) > 1 and joined[-2] in _LISTING_FLAGS and joined[-1].endswith(",")
        is_item = in_list and _ITEMS.fullmatch(argument) and not os.path.lexists(argument)
        if is_unfinished or is_item or (in_value and argument.startswith("=")):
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
            literal = _parse_numbers(file)
            feeds[name] = read_tensor(expand_user(file), name) if literal is None else literal
        else:
            raise InputError(f"--input takes NAME=FILE, NAME=NUMBER or FILE.npz, not {text!r}")
    return feeds


def _parse_numbers(text: str) -> Any:
    """A number or a truth value, or lists of them, as in `16000`, `true`, `0.5,1` and `[[1, 2]]`. Else None."""
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    spelled = re.sub(r"(?i)true|false", lambda word: word[0].title(), text)
    if re.fullmatch(r"(True|False|[-+0-9.eE,\[\]() ])+", spelled):
        with suppress(SyntaxError, ValueError):
            return ast.literal_eval(spelled)
    return None
