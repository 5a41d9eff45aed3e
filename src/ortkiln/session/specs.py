"""Describes a model's inputs and outputs, and holds given values to that description."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from ortkiln.errors import InputError
from ortkiln.graph.source import Array, DeclaredShape, ElementType
from ortkiln.models.model import Model
from ortkiln.models.values import Values, as_tensor, is_extension_type


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output."""

    name: str
    type: str  # as ONNX spells it: "tensor(float)", "seq(tensor(int64))"
    dtype: np.dtype[Any] | None  # None unless it is a tensor
    shape: DeclaredShape | None  # a dynamic size is its name or None; the shape is None if even the rank is unknown

    def __str__(self) -> str:
        shape = "of any shape" if self.shape is None else _spell(self.shape)
        return f"{self.name!r} ({self.type if self.dtype is None else f'{self.dtype} {shape}'})"


def element_type(spec: TensorSpec) -> ElementType:
    return _element_type(spec.type)


def fixed_shape(spec: TensorSpec) -> tuple[int, ...] | None:
    sizes = tuple(size for size in spec.shape or () if isinstance(size, int))
    return sizes if sizes == spec.shape else None


def describe(values: Iterable[ort.NodeArg], model: Model) -> tuple[TensorSpec, ...]:
    try:
        return tuple(_describe(value, model) for value in values)
    except UnicodeDecodeError as error:
        raise model.undecodable(error.object) from None


class Signature:
    """The inputs of a session."""

    def __init__(self, session: ort.InferenceSession, model: Model) -> None:
        self.inputs = describe(session.get_inputs(), model)
        defaults = describe(session.get_overridable_initializers(), model)
        self._specs = {spec.name: spec for spec in (*self.inputs, *defaults)}
        self._required = {spec.name for spec in self.inputs if not spec.type.startswith("optional")}

    def conform(self, given: Mapping[str, Any]) -> Values:
        """Feeds with the right names and types. ONNX Runtime checks shapes anyway, so that is left to it."""
        if not isinstance(given, Mapping):
            raise InputError(f"inputs are a mapping by name, not {type(given).__name__}; {self._expected()}")
        feeds = {}
        for name, value in given.items():
            if (spec := self._specs.get(name)) is None:
                raise InputError(f"the model has no input {name!r}; {self._expected()}")
            if spec.dtype is not None:
                value = _conform_tensor(name, value, spec.dtype)
            elif spec.type.startswith("seq(tensor("):
                if not isinstance(value, list | tuple):
                    raise InputError(f"input {spec} must be a list of arrays, not {type(value).__name__}")
                dtype = _dtype(spec.type.removeprefix("seq(").removesuffix(")"))
                value = [_conform_tensor(f"{name}[{at}]", item, dtype) for at, item in enumerate(value)]
            feeds[name] = value
        if not self._required <= feeds.keys():
            missing = (str(spec) for spec in self.inputs if spec.name in self._required - feeds.keys())
            raise InputError(f"missing input {', '.join(missing)}")
        return feeds

    def check_shapes(self, feeds: Values) -> None:
        for name, value in feeds.items():
            declared = self._specs[name].shape
            if declared is None:
                continue
            pairs = zip(declared, value.shape, strict=False)
            if len(declared) != value.ndim or any(isinstance(want, int) and want != size for want, size in pairs):
                raise InputError(f"input {name!r} has shape {list(value.shape)}, but must have {_spell(declared)}")

    def _expected(self) -> str:
        return f"its inputs are {', '.join(map(str, self.inputs)) or 'none'}"


def _conform_tensor(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    array = value if type(value) is np.ndarray and value.dtype == dtype else as_tensor(name, value, dtype)
    if array.dtype != dtype:
        raise InputError(f"input {name!r} is {array.dtype}, but must be {dtype}")
    return array


def _describe(value: ort.NodeArg, model: Model) -> TensorSpec:
    if not value.type.startswith("tensor("):
        return TensorSpec(value.name, value.type, None, None)
    # ONNX Runtime gives the same empty shape for a scalar and for an unknown rank.
    has_rank = value.shape or value.name in model.ranked_values
    shape = tuple(None if isinstance(size, int) and size < 0 else size for size in value.shape)
    return TensorSpec(value.name, value.type, _dtype(value.type), shape if has_rank else None)


def _element_type(ort_type: str) -> ElementType:
    return ElementType[ort_type.removeprefix("tensor(").removesuffix(")").upper()]


def _dtype(ort_type: str) -> np.dtype[Any]:
    if not is_extension_type(ort_type):
        return _element_type(ort_type).storage
    import onnx

    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(_element_type(ort_type)))


def _spell(shape: DeclaredShape) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
