"""Moves tensors of the types that NumPy lacks (bfloat16, float8, 4-bit) in and out of ONNX Runtime."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort

from ortkiln.errors import InputError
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


def named_inputs(given: object) -> Values:
    if not isinstance(given, Mapping | None):
        raise InputError(f"inputs are a mapping by name, not {type(given).__name__}")
    return dict(given or {})


def describe_shapes(feeds: Values) -> str:
    return listed([f"{name} {list(getattr(value, 'shape', ()))}" for name, value in feeds.items()])


def listed(items: Sequence[str], limit: int = 4) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def as_tensor(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """Converts Python's own values to `dtype`. An array keeps its type, and only changes how that is stored."""
    try:
        array = np.asarray(value)
        if not hasattr(value, "dtype"):
            if array.dtype.hasobject and any(item is None for item in array.flat):  # which NumPy turns into NaN
                raise ValueError("None is not a value")
            converted = np.asarray(value, dtype)
            is_exact = "int" in dtype.name or dtype.kind == "b"
            if array.size and (
                (array.dtype.kind == "U") != dtype.hasobject or (is_exact and (converted != array).any())
            ):
                raise ValueError("its values would change")
            return converted
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"input {name!r} is not a tensor of {dtype}: {error}") from error
    if array.dtype == np.dtype(f"V{dtype.itemsize}") and dtype.isbuiltin == 2:
        return array.view(dtype)  # NumPy's files hold bfloat16 and its like as raw bytes.
    if dtype.hasobject and array.dtype.kind in "UST":
        return (np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array).astype(dtype)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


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
