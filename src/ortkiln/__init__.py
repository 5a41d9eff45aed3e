"""An execution provider for stock ONNX Runtime that compiles models with IREE."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ortkiln.errors import ArtifactError, BackendUnavailable, CompileError, Error, InputError, ModelError, OptionError
from ortkiln.provider.registration import get_ep_name, get_ep_names, get_library_path, register

if TYPE_CHECKING:
    from ortkiln.build import BuildReport, compile_many
    from ortkiln.planner.report import Plan
    from ortkiln.session.backends.vendors import (
        CoreMlOptions,
        CudaOptions,
        DirectMlOptions,
        MiGraphXOptions,
        TensorRtOptions,
    )
    from ortkiln.session.checking import CheckReport, check
    from ortkiln.session.compiling import CompileReport, compile
    from ortkiln.session.devices import devices
    from ortkiln.session.explaining import explain
    from ortkiln.session.runner import FallbackEvent
    from ortkiln.session.serving.buffers import Prepared
    from ortkiln.session.serving.session import Session
    from ortkiln.session.serving.specs import TensorSpec

__version__ = "0.1.0"

__all__ = [
    "ArtifactError",
    "BackendUnavailable",
    "BuildReport",
    "CheckReport",
    "CompileError",
    "CompileReport",
    "CoreMlOptions",
    "CudaOptions",
    "DirectMlOptions",
    "Error",
    "FallbackEvent",
    "InputError",
    "MiGraphXOptions",
    "ModelError",
    "OptionError",
    "Plan",
    "Prepared",
    "Session",
    "TensorRtOptions",
    "TensorSpec",
    "check",
    "compile",
    "compile_many",
    "devices",
    "explain",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "register",
]

# Imported at first use, so that `import ortkiln` stays light.
_LAZY = {
    "BuildReport": "ortkiln.build",
    "CheckReport": "ortkiln.session.checking",
    "CompileReport": "ortkiln.session.compiling",
    "CoreMlOptions": "ortkiln.session.backends.vendors",
    "CudaOptions": "ortkiln.session.backends.vendors",
    "DirectMlOptions": "ortkiln.session.backends.vendors",
    "FallbackEvent": "ortkiln.session.runner",
    "MiGraphXOptions": "ortkiln.session.backends.vendors",
    "Plan": "ortkiln.planner.report",
    "Prepared": "ortkiln.session.serving.buffers",
    "Session": "ortkiln.session.serving.session",
    "TensorRtOptions": "ortkiln.session.backends.vendors",
    "TensorSpec": "ortkiln.session.serving.specs",
    "check": "ortkiln.session.checking",
    "compile": "ortkiln.session.compiling",
    "devices": "ortkiln.session.devices",
    "compile_many": "ortkiln.build",
    "explain": "ortkiln.session.explaining",
}


def __getattr__(name: str) -> Any:
    if name == "build":
        return import_module("ortkiln.build")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
