"""Reads the inputs of a run as NumPy arrays, however they were given."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from ortkiln.errors import BackendUnavailable

SessionIOBinding: Any = native.SessionIOBinding


class RecordingBinding(SessionIOBinding):  # type: ignore[misc]
    """ONNX Runtime does not tell what is bound."""

    def __init__(self, session: Any) -> None:
        super().__init__(session)
        self.inputs: dict[str, tuple[Any, ...]] = {}
        self.outputs: dict[str, tuple[Any, ...]] = {}

    def bind_input(self, name: str, *value: Any) -> None:
        super().bind_input(name, *value)
        self.inputs[name] = value

    def bind_output(self, name: str, *value: Any) -> None:
        super().bind_output(name, *value)
        self.outputs[name] = value if len(value) > 1 else (None,)  # A device alone names no memory.

    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        super().bind_ortvalue_input(name, value)
        self.inputs[name] = (value,)

    def bind_ortvalue_output(self, name: str, value: Any) -> None:
        super().bind_ortvalue_output(name, value)
        self.outputs[name] = (value,)

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        super().clear_binding_outputs()
        self.outputs.clear()


def read_feeds(feeds: Any) -> dict[str, Any]:
    """Of a mapping, a sequence of pairs or a binding. The arrays share the program's memory."""
    if isinstance(feeds, RecordingBinding):
        return {name: _read(*value) for name, value in feeds.inputs.items()}
    if isinstance(feeds, SessionIOBinding):
        raise BackendUnavailable("its inputs are bound in a way that ortkiln cannot read")
    pairs: Iterable[tuple[str, Any]] = feeds.items() if isinstance(feeds, Mapping) else feeds
    return {name: _read(value) for name, value in pairs}


def may_overwrite_inputs(feeds: Any) -> bool:
    if not isinstance(feeds, RecordingBinding):
        return isinstance(feeds, SessionIOBinding)
    outputs = [_read(*value) for value in feeds.outputs.values() if value[0] is not None]
    # ONNX Runtime writes into the result of the last run, which the program may have bound as an input.
    outputs += [_read(value) for value in feeds.get_outputs() if value.has_value() and value.is_tensor()]
    return any(np.may_share_memory(a, b) for a in read_feeds(feeds).values() for b in outputs)


def _read(value: Any, element_type: Any = None, shape: Any = (), address: int = 0) -> Any:
    """With a type, `value` is the device of that address."""
    if element_type is not None:
        if value.device_type() != native.OrtDevice.cpu():
            raise BackendUnavailable("its inputs are on another device")
        dtype = ort.OrtValue.ortvalue_from_shape_and_type([1], element_type).numpy().dtype
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        return np.frombuffer(memory, dtype).reshape(shape)
    if isinstance(value, ort.OrtValue | native.OrtValue):
        try:
            return value.numpy()
        except RuntimeError:
            raise BackendUnavailable(f"NumPy cannot hold its input of the type {value.data_type()}") from None
    return np.asarray(value) if hasattr(value, "__array__") else value
