"""Generates seeded inputs that a model is likely to accept."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from ortkiln.errors import InputError
from ortkiln.graph.source import Array
from ortkiln.models.values import Values, as_tensor

_SEQUENCE = 128
_IMAGE = (1, 3, 224, 224)
_TOKEN_IDS = 100  # within nearly any vocabulary, for when the graph does not show its size
_SEQUENCE_ITEMS = 3
# By a word in the dimension's name; the first match wins.
_DEFAULT_SIZES = {
    "batch": 1,
    "past": 16,
    "cache_dim": 64,
    "channel": 3,
    "height": 224,
    "width": 224,
    "samples": 16000,
    "seq": _SEQUENCE,
}


def complete_inputs(model: onnx.ModelProto, given: Mapping[str, Any], dims: Mapping[str, int]) -> Values:
    """The given inputs, with generated ones for the rest. Given inputs settle the dynamic sizes that they share."""
    declared = {value.name: value.type for value in model.graph.input}
    for name in given.keys() - declared.keys():
        raise InputError(f"the model has no input {name!r}; its inputs are {_listed(declared)}")
    feeds = {name: _as_declared(name, value, declared[name]) for name, value in given.items()}
    generator = _Generator(model.graph, _known_sizes(declared, feeds, dims))
    optional = {tensor.name for tensor in model.graph.initializer}
    for name, kind in declared.items():
        if name not in feeds and name not in optional:
            feeds[name] = generator.value(name, kind)
    return feeds


def _listed(names: Mapping[str, object]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _dtype(kind: onnx.TypeProto) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type))


def _as_declared(name: str, value: Any, kind: onnx.TypeProto) -> Any:
    return as_tensor(name, value, _dtype(kind)) if kind.HasField("tensor_type") else value


def _dimensions(kind: onnx.TypeProto) -> list[onnx.TensorShapeProto.Dimension]:
    if kind.HasField("sequence_type"):
        return _dimensions(kind.sequence_type.elem_type)
    if kind.HasField("optional_type"):
        return _dimensions(kind.optional_type.elem_type)
    return list(kind.tensor_type.shape.dim)


def _known_sizes(declared: Mapping[str, onnx.TypeProto], feeds: Values, dims: Mapping[str, int]) -> dict[str, int]:
    names = dict.fromkeys(dim.dim_param for kind in declared.values() for dim in _dimensions(kind) if dim.dim_param)
    for name in dims.keys() - names.keys():
        raise InputError(f"the model has no dynamic dimension {name!r}; its names are {_listed(names)}")
    sizes = dict(dims)
    for name, value in feeds.items():
        for dim, size in zip(_dimensions(declared[name]), getattr(value, "shape", ()), strict=False):
            if dims.get(dim.dim_param, size) != size:
                raise InputError(f"{dim.dim_param!r} is set to {dims[dim.dim_param]}, but is {size} in input {name!r}")
            if dim.dim_param:
                sizes[dim.dim_param] = size
    return sizes


def _is_total_length(name: str) -> bool:
    """Whether a dimension of a decoder spans both the cached tokens and the new ones."""
    return "total" in name or ("past" in name and "+" in name)


class _Generator:
    def __init__(self, graph: onnx.GraphProto, sizes: dict[str, int]) -> None:
        self._rng = np.random.default_rng(0)
        self._sizes = sizes
        tables = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
        self._table_rows = {
            node.input[1]: tables[node.input[0]]
            for node in graph.node
            if node.op_type == "Gather" and node.input[0] in tables and not any(a.i for a in node.attribute)
        }
        self._past, self._length = 0, _SEQUENCE
        for value in reversed(graph.input):
            dims = _dimensions(value.type)
            for axis, dim in enumerate(dims):
                if "past" in dim.dim_param and not _is_total_length(dim.dim_param):
                    self._past = self._size(dim, axis, len(dims))
            if len(dims) == 2 and "mask" not in value.name:
                self._length = self._size(dims[1], 1, 2)

    def value(self, name: str, kind: onnx.TypeProto) -> Any:
        if kind.HasField("sequence_type"):
            return [self.value(name, kind.sequence_type.elem_type) for _ in range(_SEQUENCE_ITEMS)]
        if kind.HasField("optional_type"):
            return self.value(name, kind.optional_type.elem_type)
        if not kind.tensor_type.HasField("shape"):
            raise InputError(f"cannot generate input {name!r}, which has no declared shape; give it")
        dims = _dimensions(kind)
        shape = tuple(self._size(dim, axis, len(dims)) for axis, dim in enumerate(dims))
        try:
            return np.asarray(self._contents(name, shape, _dtype(kind))).astype(_dtype(kind), order="C")
        except (MemoryError, ValueError) as error:
            raise InputError(f"cannot generate input {name!r} of shape {list(shape)}: {error}") from error

    def _size(self, dim: onnx.TensorShapeProto.Dimension, axis: int, rank: int) -> int:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        if dim.dim_param in self._sizes:
            return self._sizes[dim.dim_param]
        name = dim.dim_param.lower()
        if _is_total_length(name):
            return self._past + self._length
        by_position = _IMAGE[axis] if rank == len(_IMAGE) else 1 if axis == 0 and rank > 1 else _SEQUENCE
        size = next((size for word, size in _DEFAULT_SIZES.items() if word in name), by_position)
        return self._sizes.setdefault(dim.dim_param, size) if name else size

    def _contents(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        words = name.lower()
        if dtype.kind == "O":
            return self._rng.choice(["one", "two", "three"], shape)
        if "mask" in words:
            return np.ones(shape)
        if dtype.kind == "b":
            return self._rng.integers(0, 2, shape)
        if "int" not in dtype.name:
            return self._rng.standard_normal(shape)
        if "position" in words and shape:
            return np.broadcast_to(self._past + np.arange(shape[-1]), shape)
        if "token_type" in words or "segment" in words:
            return np.zeros(shape)
        if "length" in words:
            return np.full(shape, self._length)
        if name in self._table_rows:
            return self._rng.integers(0, self._table_rows[name], shape)
        if "ids" in words or "token" in words:
            return self._rng.integers(1, _TOKEN_IDS, shape)
        if dtype.name in ("int8", "uint8"):
            return self._rng.integers(0, 256, shape)
        return self._rng.integers(1, 4, shape)  # plausible as an index, a size and a divisor
