"""Works out small tensors while a graph is built, so that shape computations cost nothing at run time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortkiln.graph import dims
from ortkiln.graph.core import BOOL, ELEMENTWISE, I32, I64, VIEWS, DType, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.evaluate import constant_value, evaluate
from ortkiln.graph.source import Array

# Larger constant expressions stay nodes, and are evaluated once, when the weights are loaded.
SMALL = 64
_SIZE_TYPES = (I64, I32, BOOL)
_MOVES = (VIEWS - {"window"}) | {"concat", "pad"}

_ARITHMETIC: Mapping[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": dims.absolute,
    "div": dims.truncating_div,
    "rem": lambda a, b: a - b * dims.truncating_div(a, b),
    "min": dims.minimum,
    "max": dims.maximum,
    "equal": dims.equal,
    "less": dims.less,
    "at_most": dims.at_most,
    "select": dims.select,
    "cast": lambda a: a,
}
_LOGIC: Mapping[str, Callable[..., Dim]] = {
    "and": dims.all_of,
    "or": dims.any_of,
    "xor": lambda a, b: 1 - dims.equal(a, b),
    "not": lambda a: 1 - a,
    "cast": lambda a: 1 - dims.equal(a, 0),
}


def is_small(shape: Shape) -> bool:
    size = dims.product(shape)
    return isinstance(size, int) and size <= SMALL and all(isinstance(dim, int) for dim in shape)


def object_array(values: Sequence[Dim], shape: Sequence[Any]) -> Array:
    array = np.empty(len(values), object)
    array[:] = values
    return array.reshape(shape)


def known_sizes(tensor: Tensor) -> Array | None:
    """The elements of a small integer tensor as `Dim`s, if they follow from the inputs' shapes."""
    if tensor.op == "dims":
        return tensor.content
    if tensor.is_constant and tensor.dtype.kind in "iub" and is_small(tensor.shape):
        return object_array([int(value) for value in constant_value(tensor).flat], tensor.shape)
    return None


def fold_sizes(op: str, args: Sequence[Tensor], attrs: Mapping[str, Any], shape: Shape, dtype: DType) -> Array | None:
    """The result of an operator on tensors of symbolic sizes, where `Dim`s can express it."""
    if dtype not in _SIZE_TYPES or not any(arg.op == "dims" for arg in args) or not is_small(shape):
        return None
    contents = [content for arg in args if (content := known_sizes(arg)) is not None]
    if len(contents) < len(args):
        return None
    if op in ELEMENTWISE:
        function = (_LOGIC.get(op) if dtype == BOOL else None) or _ARITHMETIC.get(op)
        if function is None:
            return None
        columns = [np.broadcast_to(content, shape).flat for content in contents]  # type: ignore[arg-type]
        return _within_type([function(*row) for row in zip(*columns, strict=True)], shape, dtype)
    if op == "reduce" and contents[0].size:
        axes = attrs["axes"]
        rows = np.moveaxis(contents[0], axes, range(-len(axes), 0)).reshape(dims.estimate(dims.product(shape)), -1)
        return _within_type([functools.reduce(_ARITHMETIC[attrs["kind"]], row) for row in rows], shape, dtype)
    if op == "gather" and all(index.is_constant for index in args[1:]):
        contents[1:] = [constant_value(index) for index in args[1:]]
    elif op not in _MOVES or not has_static_attributes(attrs):
        return None
    return evaluate(op, contents, attrs, shape, np.dtype(object))


def _within_type(values: Sequence[Dim], shape: Shape, dtype: DType) -> Array | None:
    """Integers wrap and `Dim`s do not, so what overflows for typical sizes, such as a hash, is left to a kernel."""
    half = 2 ** (8 * dtype.itemsize - 1)
    wrapped = [(value + half) % (2 * half) - half if isinstance(value, int) else value for value in values]
    return object_array(wrapped, shape) if all(-half <= dims.estimate(value) < half for value in wrapped) else None


def has_static_attributes(attrs: Mapping[str, Any]) -> bool:
    return not any(
        isinstance(item, dims.Poly) for value in attrs.values() if isinstance(value, tuple) for item in value
    )
