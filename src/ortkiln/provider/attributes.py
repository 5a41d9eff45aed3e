"""Reads a node's attributes, other than its subgraphs."""

from __future__ import annotations

import mmap
from typing import Any

from ortkiln.graph.source import TensorData
from ortkiln.native import Pointer, ffi, shim
from ortkiln.provider.api import ApiError, api, check, get, get_list, get_text
from ortkiln.provider.tensors import read_constant

_CONTEXT = "ep_cache_context"  # can hold a whole model, so it is read only on request


def read_attributes(node: Pointer) -> dict[str, Any]:
    """Sorted by name, as ONNX Runtime's order is that of a hash table. A kind that cannot be read is None."""
    named = _by_name(node)
    return {name: None if name == _CONTEXT else _read_value(named[name]) for name in sorted(named)}


def read_context(node: Pointer) -> memoryview:
    """The contents of an EPContext node."""
    attribute = _by_name(node).get(_CONTEXT)
    return _read_bytes(attribute, shim.ORT_OP_ATTR_STRING) if attribute else memoryview(b"")


def _by_name(node: Pointer) -> dict[str, Pointer]:
    attributes = get_list(api.Node_GetNumAttributes, api.Node_GetAttributes, node)
    return {get_text(api.OpAttr_GetName, attribute): attribute for attribute in attributes}


def _read_value(attribute: Pointer) -> Any:
    try:
        kind = get("int", api.OpAttr_GetType, attribute)
    except ApiError:  # The C API has no kind for type, sparse-tensor and tensor-list attributes.
        return None
    match kind:
        case shim.ORT_OP_ATTR_INT:
            return _read_bytes(attribute, kind).cast("q")[0]
        case shim.ORT_OP_ATTR_INTS:
            return _read_bytes(attribute, kind).cast("q").tolist()
        case shim.ORT_OP_ATTR_FLOAT:
            return _read_bytes(attribute, kind).cast("f")[0]
        case shim.ORT_OP_ATTR_FLOATS:
            return _read_bytes(attribute, kind).cast("f").tolist()
        case shim.ORT_OP_ATTR_STRING:
            return str(_read_bytes(attribute, kind), "utf-8", "surrogateescape")
        case shim.ORT_OP_ATTR_STRINGS:
            return str(_read_bytes(attribute, kind), "utf-8", "surrogateescape").split("\0")[:-1]
        case shim.ORT_OP_ATTR_TENSOR:
            return _read_tensor(attribute)
    return None


def _read_bytes(attribute: Pointer, kind: int) -> memoryview:
    size = ffi.new("size_t*")
    # Without a buffer the call reports the size, and fails unless that is zero.
    if status := api.ReadOpAttr(attribute, kind, ffi.NULL, 0, size):
        api.ReleaseStatus(status)
    # Whole pages are aligned, which suits the weights in an embedded archive.
    data = memoryview(
        mmap.mmap(-1, size[0], access=mmap.ACCESS_COPY) if size[0] >= mmap.PAGESIZE else bytearray(size[0])
    )
    if data:
        check(api.ReadOpAttr(attribute, kind, ffi.from_buffer(data), len(data), size))
    return data


def _read_tensor(attribute: Pointer) -> TensorData | None:
    value = get("void*", api.OpAttr_GetTensorAttributeAsOrtValue, attribute)
    try:
        return read_constant(value)
    finally:
        api.ReleaseValue(value)
