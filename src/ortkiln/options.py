"""The provider's options, parsed once."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ortkiln.errors import OptionError
from ortkiln.targets import find_target

MAX_THREADS = 256
# A week. Far larger timeouts overflow the operating system's timers.
_MAX_TIMEOUT = 604_800


def _default_cache_dir() -> Path:
    if folder := os.environ.get("ORTKILN_CACHE_DIR", "").strip():
        return _parse_cache_dir(folder)
    from platformdirs import user_cache_path

    return user_cache_path("ortkiln")


@dataclass(frozen=True)
class Options:
    """What a user can set, as provider options or as `ep.iree.NAME` session entries."""

    threads: int | None = None  # None leaves the choice to the session
    cache_dir: Path = field(default_factory=_default_cache_dir)
    target_cpu: str = "host"
    precision: str = "exact"
    compile_timeout: float = 600  # seconds


def parse_options(given: Mapping[str, object]) -> Options:
    """Checks options given as text or as Python values. None stands for the default."""
    values = {}
    for spelling, value in given.items():
        name = spelling.strip().lower()
        if name not in _PARSERS:
            raise OptionError(_describe_unknown(spelling))
        if value is not None:
            values[name] = _PARSERS[name](str(value).strip())
    return Options(**values)


def _describe_unknown(name: str) -> str:
    from difflib import get_close_matches

    nearest = get_close_matches(name.strip().lower(), _PARSERS, n=1, cutoff=0.4)
    hint = f"did you mean {nearest[0]!r}? The" if nearest else "the"
    return f"unknown option {name!r}; {hint} options are {', '.join(_PARSERS)}"


def _parse_threads(text: str) -> int | None:
    if not text.isdecimal() or int(text) > MAX_THREADS:
        raise OptionError(
            f"option 'threads' is {text!r}; it must be a whole number from 1 to {MAX_THREADS}, or 0 for the default"
        )
    return int(text) or None


def _parse_cache_dir(text: str) -> Path:
    # Unlike Path.expanduser, this accepts a folder whose name merely starts with a tilde.
    folder = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
    if not text or os.path.isfile(folder):  # noqa: PTH113
        raise OptionError(f"option 'cache_dir' is {text!r}; it must name a folder")
    return folder


def _parse_target_cpu(text: str) -> str:
    name = text.lower()
    find_target(name)
    return name


def _parse_precision(text: str) -> str:
    if text.lower() not in ("exact", "bf16"):
        raise OptionError(f"option 'precision' is {text!r}; it must be exact or bf16")
    return text.lower()


def _parse_compile_timeout(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _MAX_TIMEOUT:
        raise OptionError(
            f"option 'compile_timeout' is {text!r}; it must be a number of seconds above 0 and up to {_MAX_TIMEOUT}"
        )
    return seconds


_PARSERS: dict[str, Callable[[str], Any]] = {
    "threads": _parse_threads,
    "cache_dir": _parse_cache_dir,
    "target_cpu": _parse_target_cpu,
    "precision": _parse_precision,
    "compile_timeout": _parse_compile_timeout,
}
