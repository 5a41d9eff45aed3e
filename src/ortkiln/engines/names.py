"""Reads the `backend` that a caller gives."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TypeAlias

from ortkiln.backends.selection import DRIVERS
from ortkiln.engines.runner import FallbackEvent
from ortkiln.engines.vendors import VENDORS
from ortkiln.errors import OptionError
from ortkiln.models.model import Model

BackendLike: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

CPU, AMDGPU, FASTEST = "cpu", "amdgpu", "fastest"
AMD_ROUTER = "AMDGPUExecutionProvider"  # AMD's plugin, which chooses among its own back ends
NAMES = (*DRIVERS, CPU, *VENDORS, AMDGPU, FASTEST)
# By a provider's short name. Taken as anyone's providers, our own would not get their options.
_OWN_PROVIDERS = {CPU: CPU, "iree": "iree-cpu", "mlx": "mlx"}


@dataclass(frozen=True)
class Selection:
    """The back ends to try, in order. With no names, the machine's default list.

    `Engines` does not know `FASTEST`: its callers first have `tools.fastest` turn that into names.
    """

    names: tuple[str, ...] = ()
    required: bool = False  # whether the caller gave one name, and not a list
    passed_over: tuple[FallbackEvent, ...] = ()  # those that lost to the first name


def parse_backend(backend: BackendLike | None) -> Selection:
    if backend is None:
        return Selection()
    items = split_backends(backend)
    names = [name for item in items for name in _expand(_normalize(item))]
    if not names:
        raise OptionError("the list of back ends is empty")
    if FASTEST in names and len(names) > 1:
        raise OptionError(f"{FASTEST!r} chooses among all back ends, so it cannot be one of a list")
    return Selection(tuple(dict.fromkeys(names)), items == [backend] and FASTEST not in names)


def split_backends(backend: object) -> list[object]:
    """The items of a list, and of names that are joined by commas."""
    if isinstance(backend, list | tuple):
        return [part for item in backend for part in split_backends(item)]
    if isinstance(backend, str) and "," in backend and not os.path.isfile(backend):  # noqa: PTH113
        return [name for name in backend.split(",") if name.strip()]
    return [backend]


def is_library(name: str) -> bool:
    return bool(re.search(r"[/\\]|\.(so|dll|dylib)(\.[0-9.]+)?$", name, re.IGNORECASE))


def short_name(provider: str) -> str:
    """What the spellings of a provider's name share: `webgpu` for `WebGpuExecutionProvider`."""
    return provider.lower().replace("executionprovider", "")


def name_of_provider(provider: str) -> str:
    """The back end's own name, if the provider has one."""
    known = {short_name(vendor): name for name, (vendor, _) in VENDORS.items()} | {CPU: CPU}
    return known.get(short_name(provider), provider)


def compiled_for(model: Model) -> str | None:
    """The back end that a compiled model names. A model must never choose a library to load."""
    backend = model.origin and (model.origin.backend or name_of_provider(model.origin.provider))
    return backend if backend and not is_library(backend) else None


def refuse_as_custom(provider: str) -> None:
    """These must not bypass the rules for TF32 and for CUDA graphs."""
    if (name := name_of_provider(provider)) in ("cuda", "tensorrt"):
        options = VENDORS[name][1].__name__
        raise OptionError(f"{provider} cannot be a custom provider; use backend={name!r}, with {name}={options}(...)")


def _normalize(item: object) -> str:
    if isinstance(item, os.PathLike):
        return os.path.join(os.curdir, os.path.expanduser(item))  # noqa: PTH111, PTH118
    if not isinstance(item, str) or not item.strip():
        raise OptionError(f"a back end is a name or the path of a provider's library, not {item!r}")
    name = item.strip()
    if (own := name.lower().replace("_", "-")) in NAMES:
        return own
    refuse_as_custom(name)
    return _OWN_PROVIDERS.get(short_name(name), name)


def _expand(name: str) -> tuple[str, ...]:
    if name != AMDGPU:
        return (name,)
    # On Windows DirectML serves every AMD GPU, and MIGraphX the recent ones. Elsewhere it exists only under WSL.
    rest = ("directml", "iree-hip") if sys.platform == "win32" else ("iree-hip", "directml")
    return ("migraphx", *([AMD_ROUTER] if find_spec("onnxruntime_ep_amdgpu") else []), *rest)
