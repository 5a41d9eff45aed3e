"""An execution provider for stock ONNX Runtime that compiles models with IREE."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ortkiln.errors import ArtifactError, BackendUnavailable, CompileError, Error, InputError, ModelError, OptionError
from ortkiln.provider.registration import get_ep_name, get_ep_names, get_library_path, register

if TYPE_CHECKING:
    from ortkiln.agreement.checking import CheckReport
    from ortkiln.build import BuildReport, compile_many
    from ortkiln.engines.runner import FallbackEvent
    from ortkiln.engines.vendors import (
        CoreMlOptions,
        CudaOptions,
        DirectMlOptions,
        MiGraphXOptions,
        TensorRtOptions,
    )
    from ortkiln.report import Plan
    from ortkiln.session.buffers import Prepared
    from ortkiln.session.session import Session
    from ortkiln.session.specs import TensorSpec
    from ortkiln.tools.check import check
    from ortkiln.tools.compile import CompileReport, compile
    from ortkiln.tools.devices import devices
    from ortkiln.tools.explain import explain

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
    "CheckReport": "ortkiln.agreement.checking",
    "CompileReport": "ortkiln.tools.compile",
    "CoreMlOptions": "ortkiln.engines.vendors",
    "CudaOptions": "ortkiln.engines.vendors",
    "DirectMlOptions": "ortkiln.engines.vendors",
    "FallbackEvent": "ortkiln.engines.runner",
    "MiGraphXOptions": "ortkiln.engines.vendors",
    "Plan": "ortkiln.report",
    "Prepared": "ortkiln.session.buffers",
    "Session": "ortkiln.session.session",
    "TensorRtOptions": "ortkiln.engines.vendors",
    "TensorSpec": "ortkiln.session.specs",
    "check": "ortkiln.tools.check",
    "compile": "ortkiln.tools.compile",
    "devices": "ortkiln.tools.devices",
    "compile_many": "ortkiln.build",
    "explain": "ortkiln.tools.explain",
}


def __getattr__(name: str) -> Any:
    if name == "build":
        return import_module("ortkiln.build")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
