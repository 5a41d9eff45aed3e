"""Writes compiled models for the vendors' providers that ONNX Runtime's `ModelCompiler` cannot drive.

They compile their nodes, but give ONNX Runtime no EPContext nodes to write in their place.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ortkiln.engines.engines import Engines
from ortkiln.engines.providers import other_provider
from ortkiln.errors import CompileError, OptionError
from ortkiln.models.model import Model
from ortkiln.plans import Plan

TENSORRT = "tensorrt"


def compiles_only_at_load(backend: str) -> bool:
    """Whether the provider cannot store its code, so that a compiled model holds the optimized graph."""
    return backend in ("coreml", "migraphx") and not other_provider(backend).devices  # AMD's plugin can.


def export_with_tensorrt(model: Model, output: Path, engines: Engines, *, side_file: bool) -> Plan:
    """TensorRT's provider writes the model itself as a session opens, if one engine runs all of it."""
    options = engines.vendor(TENSORRT)
    dynamic = dict.fromkeys(name for name, size in model.dynamic_sizes() if size not in engines.common.dims)
    if unbounded := [name for name in dynamic if name not in (options.min_shapes or ())]:
        raise OptionError(
            f"TensorRT builds no engine before the first run, since input {unbounded[0]!r} has a dynamic size; "
            "give `dims`, or min_shapes, opt_shapes and max_shapes"
        )
    keys = {
        "trt_dump_ep_context_model": "True",
        "trt_ep_context_file_path": str(output),
        "trt_ep_context_embed_mode": "0" if side_file else "1",
        "trt_engine_cache_enable": str(side_file),  # The engine's file is the side file.
    }
    plan = replace(engines.only(TENSORRT), export_keys=keys).ours(model, quiet=True, enforce=True).plan
    if not output.exists():
        raise CompileError("TensorRT's provider wrote no model")
    return plan
