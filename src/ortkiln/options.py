"""The provider's options, parsed once."""

from __future__ import annotations

import enum
import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ortkiln.dim_specs import DimSpec, parse_dim_specs
from ortkiln.errors import OptionError
from ortkiln.targets import find_target

MAX_THREADS = 256
RUNTIME_VARIABLE = "ONNXRUNTIME_EP_IREE_PY_RUNTIME"
KEY_VARIABLE = "ORTKILN_KEY_FILE"
TRUST_VARIABLE = "ORTKILN_LOAD_COMPILED"
COMPILER_LIBRARY = {"win32": "IREECompiler.dll", "darwin": "libIREECompiler.dylib"}.get(
    sys.platform, "libIREECompiler.so"
)
_COMPILER_VARIABLES = ("IREE_EP_COMPILER_LIB", "IREE_EP_COMPILER_LIB_DIR")
# A week. Far larger timeouts overflow the operating system's timers.
_MAX_TIMEOUT = 604_800
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_Value = TypeVar("_Value")


class Trust(enum.StrEnum):
    """Whose stored code a session runs."""

    NOBODY = "0"
    OWN = "own"  # what this user's ortkiln wrote
    ANYBODY = "1"


def find_key_file() -> Path:
    """Where the key lies that signs this user's compiled models. It is not in the cache, which may be deleted."""
    if path := _from_environment(KEY_VARIABLE, _path):
        return path
    from platformdirs import user_state_path

    # Without a home, the path would be relative, and whatever was unpacked in the working folder could supply a key.
    with suppress(RuntimeError):
        if (folder := user_state_path("ortkiln")).is_absolute():
            return folder / "signing.key"
    raise FileNotFoundError("this user has no home folder")


def read_runtime_variant() -> str | None:
    """Which build of IREE's runtime the process is to load, if it says."""
    return _from_environment(RUNTIME_VARIABLE, _parse_runtime_variant)


def _from_environment(name: str, parse: Callable[[str], _Value]) -> _Value | None:
    text = os.environ.get(name, "").strip()
    return parse_named(name, parse, text) if text else None


def _default_compiler_library() -> Path | None:
    return next(filter(None, (_from_environment(name, _parse_compiler_library) for name in _COMPILER_VARIABLES)), None)


def _default_trust() -> Trust:
    return _from_environment(TRUST_VARIABLE, _parse_trust) or Trust.OWN


def _default_cache_dir() -> Path:
    if folder := _from_environment("ORTKILN_CACHE_DIR", parse_folder):
        return folder
    from platformdirs import user_cache_path

    return user_cache_path("ortkiln")


@dataclass(frozen=True)
class Options:
    """What a user can set, as provider options or as `ep.iree.NAME` session entries."""

    threads: int | None = None  # None leaves the choice to the session
    precision: str = "exact"
    winograd: bool = True
    dim_specs: tuple[DimSpec, ...] = ()
    target_cpu: str = "host"
    target_arch: str | None = None  # None asks the device
    device_id: int | None = None  # among the devices of one driver; None is the device that the session chose
    opt_level: str = "O0"
    compile_timeout: float = 600  # seconds
    compiler_lib_path: Path | None = field(default_factory=_default_compiler_library)  # None is the package's own
    extern_kernel_path: Path | None = None
    enable_inplace_outputs: bool = True
    load_compiled: Trust = field(default_factory=_default_trust)
    cache: bool = True
    cache_dir: Path = field(default_factory=_default_cache_dir)
    cache_limit: int = 2**30  # bytes
    save_intermediates: bool = False
    enable_ep_context_cache: bool = False


def parse_options(given: Mapping[str, object]) -> Options:
    """Checks options given as text or as Python values. None stands for the default."""
    values = {}
    for spelling, value in given.items():
        name = spelling.strip().lower()
        if name not in _PARSERS:
            raise OptionError(_describe_unknown(spelling))
        if value is not None:
            values[name] = parse_named(f"option {name!r}", _PARSERS[name], str(value).strip())
    return Options(**{name: value for name, value in values.items() if value is not None})


def parse_named(subject: str, parse: Callable[[str], _Value], text: str) -> _Value:
    try:
        return parse(text)
    except ValueError as need:
        raise OptionError(f"{subject} is {text!r}; it must {need}") from None


def _describe_unknown(name: str) -> str:
    from difflib import get_close_matches

    nearest = get_close_matches(name.strip().lower(), _PARSERS, n=1, cutoff=0.4)
    hint = f"did you mean {nearest[0]!r}? The" if nearest else "the"
    return f"unknown option {name!r}; {hint} options are {', '.join(_PARSERS)}"


# Each parser raises a ValueError that says what the value must be.


def whole_number(text: str, most: int, need: str) -> int:
    if not text.isdecimal() or len(text) > 20 or int(text) > most:
        raise ValueError(need)
    return int(text)


def _parse_threads(text: str) -> int | None:
    return whole_number(text, MAX_THREADS, f"be a whole number from 1 to {MAX_THREADS}, or 0 for the default") or None


def _parse_device_id(text: str) -> int:
    return whole_number(text, 2**31, "be a device's number, as `ortkiln devices` shows it")


def parse_switch(text: str) -> bool:
    if text.lower() not in _SWITCH:
        raise ValueError("be 1 or 0, true or false, on or off")
    return _SWITCH[text.lower()]


def _parse_trust(text: str) -> Trust:
    if text.lower() == Trust.OWN:
        return Trust.OWN
    if text.lower() not in _SWITCH:
        raise ValueError("be own (only code that this user compiled), 1 (any code) or 0 (none)")
    return Trust.ANYBODY if parse_switch(text) else Trust.NOBODY


def _path(text: str) -> Path:
    # Unlike Path.expanduser, this accepts a name that merely starts with a tilde.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def parse_folder(text: str) -> Path:
    if not text or os.path.isfile(_path(text)):  # noqa: PTH113
        raise ValueError("name a folder")
    return _path(text)


def _parse_kernel_folder(text: str) -> Path | None:
    if text and not os.path.isdir(_path(text)):  # noqa: PTH112
        raise ValueError("name a folder that exists")
    return _path(text) if text else None


def _parse_compiler_library(text: str) -> Path | None:
    if not text:
        return None
    path = _path(text) / COMPILER_LIBRARY if os.path.isdir(_path(text)) else _path(text)  # noqa: PTH112
    if not os.path.isfile(path):  # noqa: PTH113
        raise ValueError(
            f"name IREE's compiler library, or a folder that holds {COMPILER_LIBRARY}. Search order: the provider or "
            f"session option, {', '.join(_COMPILER_VARIABLES)}, the package iree-base-compiler"
        )
    return path


def _parse_runtime_variant(text: str) -> str:
    if text.lower() not in ("default", "tracy"):
        raise ValueError("be default or tracy")
    return text.lower()


def parse_bytes(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) *([kmgt]?)(?:i?b)?", text.lower())
    if not found:
        raise ValueError("be a number of bytes, with K, M, G or T for powers of 1024")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


def _parse_target_cpu(text: str) -> str:
    name = text.lower()
    find_target(name)
    return name


def _parse_target_arch(text: str) -> str | None:
    """Which names are valid depends on the device, so its back end checks that."""
    if not re.fullmatch(r"[A-Za-z0-9_.:+-]*", text):
        raise ValueError("name an architecture, such as gfx1100 or sm_90")
    return text.lower() or None


def _parse_opt_level(text: str) -> str:
    if not (found := re.fullmatch(r"-?[Oo]?([0-3])", text)):
        raise ValueError("be O0, O1, O2 or O3")
    return f"O{found[1]}"


def _parse_precision(text: str) -> str:
    if text.lower() not in ("exact", "bf16", "fp16"):
        raise ValueError("be exact, bf16 or fp16")
    return text.lower()


def _parse_compile_timeout(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _MAX_TIMEOUT:
        raise ValueError(f"be a number of seconds above 0 and up to {_MAX_TIMEOUT}")
    return seconds


_PARSERS: dict[str, Callable[[str], Any]] = {
    "threads": _parse_threads,
    "precision": _parse_precision,
    "winograd": parse_switch,
    "dim_specs": parse_dim_specs,
    "target_cpu": _parse_target_cpu,
    "target_arch": _parse_target_arch,
    "device_id": _parse_device_id,
    "opt_level": _parse_opt_level,
    "compile_timeout": _parse_compile_timeout,
    "compiler_lib_path": _parse_compiler_library,
    "extern_kernel_path": _parse_kernel_folder,
    "enable_inplace_outputs": parse_switch,
    "load_compiled": _parse_trust,
    "cache": parse_switch,
    "cache_dir": parse_folder,
    "cache_limit": parse_bytes,
    "save_intermediates": parse_switch,
    "enable_ep_context_cache": parse_switch,
}
