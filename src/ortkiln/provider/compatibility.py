"""The text in a compiled model's metadata by which ONNX Runtime asks, without loading it, whether its code fits."""

from __future__ import annotations

import json

from ortkiln.backends.selection import open_backend
from ortkiln.errors import Error
from ortkiln.native import Pointer, ffi, shim
from ortkiln.options import Options
from ortkiln.provider.api import api, check, encode, get
from ortkiln.provider.ranking import OfferedDevice
from ortkiln.store.compiled_model import choose_target, describe_code
from ortkiln.variants.settings import Settings


def write_compatibility(settings: Settings) -> Pointer:
    return ffi.new("char[]", json.dumps(describe_code(settings)).encode())


def judge_compatibility(text: str, device: OfferedDevice) -> int:
    """An OrtCompiledModelCompatibility. It is never "unsupported": the model carries its source."""
    options = Options(device_id=device.gpu.index if device.gpu else None)
    try:
        target = choose_target(json.loads(text), open_backend(device.driver, options, 1, lambda warning: None))
    except (Error, ValueError, LookupError, TypeError):
        return int(shim.OrtCompiledModelCompatibility_EP_NOT_APPLICABLE)
    if isinstance(target, str):
        return int(shim.OrtCompiledModelCompatibility_EP_SUPPORTED_PREFER_RECOMPILATION)
    return int(shim.OrtCompiledModelCompatibility_EP_SUPPORTED_OPTIMAL)


def is_compiled_by(provider_name: str, graph: Pointer) -> bool:
    """Whether the model has such a text. Nothing else shows a body that it is part of a compiled model."""
    allocator, key = get("void*", api.GetAllocatorWithDefaultOptions), encode(f"ep_compatibility_info.{provider_name}")
    metadata = get("void*", api.Graph_GetModelMetadata, graph)
    try:
        text = get("char*", api.ModelMetadataLookupCustomMetadataMap, metadata, allocator, key)
    finally:
        api.ReleaseModelMetadata(metadata)
    check(api.AllocatorFree(allocator, text))
    return bool(text)
