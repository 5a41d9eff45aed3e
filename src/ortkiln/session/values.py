"""Moves tensors of the types that NumPy lacks (bfloat16, float8, 4-bit) in and out of ONNX Runtime."""

from __future__ import annotations

import ctypes
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort

from ortkiln.graph.source import Array

# Arrays by name; a sequence is a list, a map is a dict, and an empty optional is None.
Values: TypeAlias = dict[str, Any]

_EXTENSION_PREFIXES = tuple(
    f"tensor({name}" for name in ("bfloat", "float8", "float4", "int4", "uint4", "int2", "uint2")
)


def is_extension_type(ort_type: str) -> bool:
    """Whether a type, as ONNX Runtime spells it, is one that `InferenceSession.run` cannot return."""
    return ort_type.startswith(_EXTENSION_PREFIXES)


def is_extension_array(value: Any) -> bool:
    """Whether a value is an array of one of the `ml_dtypes` types."""
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2


def to_ort_value(array: Array) -> ort.OrtValue:
    if not is_extension_array(array):
        return ort.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))

    import onnx

    tensor = onnx.numpy_helper.from_array(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def from_ort_value(value: ort.OrtValue) -> Array:
    import onnx

    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return onnx.numpy_helper.to_array(tensor)
