"""An execution provider for stock ONNX Runtime that compiles models with IREE."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ortkiln.errors import ArtifactError, BackendUnavailable, CompileError, Error, InputError, ModelError, OptionError
from ortkiln.provider.registration import get_ep_name, get_ep_names, get_library_path, register

if TYPE_CHECKING:
    from ortkiln.planner.report import Plan
    from ortkiln.session import CheckReport, check, explain

__version__ = "0.1.0"

__all__ = [
    "ArtifactError",
    "BackendUnavailable",
    "CheckReport",
    "CompileError",
    "Error",
    "InputError",
    "ModelError",
    "OptionError",
    "Plan",
    "check",
    "explain",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "register",
]

# Imported at first use, so that `import ortkiln` stays light.
_LAZY = {
    "CheckReport": "ortkiln.session",
    "Plan": "ortkiln.planner.report",
    "check": "ortkiln.session",
    "explain": "ortkiln.session",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
