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

_NEVER_OVERFLOW = frozenset({"min", "max", "select", "rem"})


def _quotient(a: Dim, b: Dim) -> Dim:
    """Rounded towards zero. A number that may be the least int64 is not negated, which would overflow."""
    if isinstance(a, int) or dims.bounds(a)[0] != dims.INT64_MIN:
        return dims.truncating_div(a, b)
    if isinstance(b, int) and b < 0:
        return -_quotient(a, -b)
    floor = a // b
    signs_differ = 1 - dims.equal(dims.less(a, 0), dims.less(b, 0))
    return floor + dims.all_of(signs_differ, 1 - dims.equal(a, floor * b))


_ARITHMETIC: Mapping[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": dims.absolute,
    "div": _quotient,
    "rem": lambda a, b: a - b * _quotient(a, b),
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


def fold_sizes(
    op: str,
    args: Sequence[Tensor],
    attrs: Mapping[str, Any],
    shape: Shape,
    dtype: DType,
    wrap: Callable[[Dim, int], Dim],
) -> Array | None:
    """The result of an operator on tensors of symbolic sizes, where `Dim`s can express it.

    Integers wrap and `Dim`s do not, so `wrap(value, bits)` gives what an integer holds of each result.
    """
    if dtype not in _SIZE_TYPES or not any(arg.op == "dims" for arg in args) or not is_small(shape):
        return None
    contents = [content for arg in args if (content := known_sizes(arg)) is not None]
    if len(contents) < len(args):
        return None

    def compute(kind: str, *operands: Dim) -> Dim:
        if dtype == BOOL:
            return (_LOGIC.get(kind) or _ARITHMETIC[kind])(*operands)
        value = _ARITHMETIC[kind](*operands)
        is_safe = kind in _NEVER_OVERFLOW or (kind == "cast" and dtype == I64)
        return value if is_safe else wrap(value, 8 * dtype.itemsize)

    if op in ELEMENTWISE:
        if op not in _ARITHMETIC and not (dtype == BOOL and op in _LOGIC):
            return None
        columns = [np.broadcast_to(content, shape).flat for content in contents]  # type: ignore[arg-type]
        return object_array([compute(op, *row) for row in zip(*columns, strict=True)], shape)
    if op == "reduce" and contents[0].size:
        axes = attrs["axes"]
        rows = np.moveaxis(contents[0], axes, range(-len(axes), 0)).reshape(dims.static(dims.product(shape)), -1)
        return object_array([functools.reduce(functools.partial(compute, attrs["kind"]), row) for row in rows], shape)
    if op == "gather" and all(index.is_constant for index in args[1:]):
        contents[1:] = [constant_value(index) for index in args[1:]]
    elif op not in _MOVES or not has_static_attributes(attrs):
        return None
    return evaluate(op, contents, attrs, shape, np.dtype(object))


def has_static_attributes(attrs: Mapping[str, Any]) -> bool:
    return not any(
        isinstance(item, dims.Poly) for value in attrs.values() if isinstance(value, tuple) for item in value
    )
