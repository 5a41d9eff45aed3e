"""Generates seeded inputs that a model is likely to accept."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ortkiln.errors import InputError
from ortkiln.graph.source import Array
from ortkiln.models.values import Values, as_tensor

_IMAGE_RANK = 4
_SAMPLE_RATE = 16000
_RATE_NAMES = ("sr", "sample_rate", "sampling_rate")
_FACTOR_WORDS = ("scale", "speed", "temperature")
_TOKEN_IDS = 100  # within nearly any vocabulary, for when the graph does not show its size
_SEQUENCE_ITEMS = 3


@dataclass(frozen=True)
class Guess:
    """What a model does not declare about its inputs."""

    length: int = 128  # of a sequence, and of a last axis
    inner: int | None = None  # the size of an axis between the first and the last; by default, the length
    side: int = 224  # of an image
    positive: bool = False  # whether floats lie between 0 and 1, and are not normal
    seed: int = 0

    def size_named(self, name: str) -> int | None:
        """By a word in a dimension's name. The first match wins."""
        sizes = {"batch": 1, "past": 16, "cache_dim": 64, "channel": 3, "height": self.side, "width": self.side}
        sizes |= {"samples": _SAMPLE_RATE, "seq": self.length}
        return next((size for word, size in sizes.items() if word in name), None)

    def size_at(self, axis: int, rank: int) -> int:
        if rank == _IMAGE_RANK:
            return (1, 3, self.side, self.side)[axis]
        return self.length if axis == rank - 1 else 1 if axis == 0 else self.inner or self.length


USUAL = Guess()


def complete_inputs(
    model: onnx.ModelProto, given: Mapping[str, Any], dims: Mapping[str, int], guess: Guess = USUAL
) -> Values:
    """The given inputs, with generated ones for the rest. Given inputs settle the dynamic sizes that they share."""
    feeds = fit_inputs(model, given, dims, guess)
    generator = _Generator(model.graph, _known_sizes(model.graph, feeds, dims), guess)
    settled = feeds.keys() | {tensor.name for tensor in model.graph.initializer}
    return feeds | {v.name: generator.value(v.name, v.type) for v in model.graph.input if v.name not in settled}


def fit_inputs(
    model: onnx.ModelProto, given: Mapping[str, Any], dims: Mapping[str, int], guess: Guess = USUAL
) -> Values:
    """Python's own values in the declared types. A single number fills the declared shape."""
    declared = {value.name: value.type for value in model.graph.input}
    for name in given.keys() - declared.keys():
        raise InputError(f"the model has no input {name!r}; its inputs are {_listed(declared)}")
    feeds = {name: _as_declared(name, value, declared[name]) for name, value in given.items()}
    generator = _Generator(model.graph, _known_sizes(model.graph, feeds, dims), guess)
    numbers = (name for name, value in given.items() if isinstance(value, int | float))
    return feeds | {name: np.full(generator.shape(declared[name]), feeds[name]) for name in numbers}


def _listed(names: Mapping[str, object]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _dtype(kind: onnx.TypeProto) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type))


def _as_declared(name: str, value: Any, kind: onnx.TypeProto) -> Any:
    if kind.HasField("optional_type") and value is not None:
        return _as_declared(name, value, kind.optional_type.elem_type)
    return as_tensor(name, value, _dtype(kind)) if kind.HasField("tensor_type") else value


def _dimensions(kind: onnx.TypeProto) -> list[onnx.TensorShapeProto.Dimension]:
    if kind.HasField("sequence_type"):
        return _dimensions(kind.sequence_type.elem_type)
    if kind.HasField("optional_type"):
        return _dimensions(kind.optional_type.elem_type)
    return list(kind.tensor_type.shape.dim)


def _known_sizes(graph: onnx.GraphProto, feeds: Values, dims: Mapping[str, int]) -> dict[str, int]:
    declared = {value.name: value.type for value in graph.input}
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
    def __init__(self, graph: onnx.GraphProto, sizes: dict[str, int], guess: Guess) -> None:
        self._rng = np.random.default_rng(guess.seed)
        self._sizes, self._guess = sizes, guess
        tables = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
        self._table_rows = {
            node.input[1]: tables[node.input[0]]
            for node in graph.node
            if node.op_type == "Gather" and node.input[0] in tables and not any(a.i for a in node.attribute)
        }
        self._past, self._length = 0, guess.length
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
        if kind.HasField("map_type"):
            raise InputError(f"cannot generate input {name!r}, which is a map; give it from Python")
        if not kind.tensor_type.HasField("shape"):
            raise InputError(f"cannot generate input {name!r}, which has no declared shape; give it")
        shape = self.shape(kind)
        try:
            return np.asarray(self._contents(name, shape, _dtype(kind))).astype(_dtype(kind), order="C")
        except (MemoryError, ValueError) as error:
            raise InputError(f"cannot generate input {name!r} of shape {list(shape)}: {error}") from error

    def shape(self, kind: onnx.TypeProto) -> tuple[int, ...]:
        dims = _dimensions(kind)
        return tuple(self._size(dim, axis, len(dims)) for axis, dim in enumerate(dims))

    def _size(self, dim: onnx.TensorShapeProto.Dimension, axis: int, rank: int) -> int:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        if dim.dim_param in self._sizes:
            return self._sizes[dim.dim_param]
        name = dim.dim_param.lower()
        if _is_total_length(name):
            return self._past + self._length
        size = self._guess.size_named(name) or self._guess.size_at(axis, rank)
        return self._sizes.setdefault(dim.dim_param, size) if name else size

    def _contents(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        words = name.lower()
        if dtype.kind == "O":
            return self._rng.choice(["one", "two", "three"], shape)
        if "mask" in words:
            return np.ones(shape)
        if dtype.kind == "b":
            return self._rng.integers(0, 2, shape)
        if words in _RATE_NAMES:
            return np.full(shape, _SAMPLE_RATE)
        if "int" not in dtype.name:
            if len(shape) < 2 and any(word in words for word in _FACTOR_WORDS):
                return np.ones(shape)
            return self._rng.random(shape) if self._guess.positive else self._rng.standard_normal(shape)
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
