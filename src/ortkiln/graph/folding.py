"""Works out small tensors while a graph is built, so that shape computations cost nothing at run time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ortkiln.graph import dims, ops
from ortkiln.graph.core import BOOL, I32, I64, DType, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.evaluate import constant_value, evaluate
from ortkiln.graph.op import Op
from ortkiln.graph.source import Array

# Larger constant expressions stay nodes, and are evaluated once, when the weights are loaded.
SMALL = 64
_SIZE_TYPES = (I64, I32, BOOL)
_MOVES = {ops.RESHAPE, ops.TRANSPOSE, ops.BROADCAST, ops.SLICE, ops.CONCAT, ops.PAD}

_NEVER_OVERFLOW = frozenset({ops.MIN, ops.MAX, ops.SELECT, ops.REM})


def _quotient(a: Dim, b: Dim) -> Dim:
    """Rounded towards zero. A number that may be the least int64 is not negated, which would overflow."""
    if isinstance(a, int) or dims.bounds(a)[0] != dims.INT64_MIN:
        return dims.truncating_div(a, b)
    if isinstance(b, int) and b < 0:
        return -_quotient(a, -b)
    floor = a // b
    signs_differ = 1 - dims.equal(dims.less(a, 0), dims.less(b, 0))
    return floor + dims.all_of(signs_differ, 1 - dims.equal(a, floor * b))


_ARITHMETIC: Mapping[Op, Callable[..., Dim]] = {
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.NEG: operator.neg,
    ops.ABS: dims.absolute,
    ops.DIV: _quotient,
    ops.REM: lambda a, b: a - b * _quotient(a, b),
    ops.MIN: dims.minimum,
    ops.MAX: dims.maximum,
    ops.EQUAL: dims.equal,
    ops.LESS: dims.less,
    ops.AT_MOST: dims.at_most,
    ops.SELECT: dims.select,
    ops.CAST: lambda a: a,
}
_LOGIC: Mapping[Op, Callable[..., Dim]] = {
    ops.AND: dims.all_of,
    ops.OR: dims.any_of,
    ops.XOR: lambda a, b: 1 - dims.equal(a, b),
    ops.NOT: lambda a: 1 - a,
    ops.CAST: lambda a: 1 - dims.equal(a, 0),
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
    if tensor.op is ops.DIMS:
        return tensor.content
    if tensor.is_constant and tensor.dtype.kind in "iub" and is_small(tensor.shape):
        return object_array([int(value) for value in constant_value(tensor).flat], tensor.shape)
    return None


def fold_sizes(
    op: Op,
    args: Sequence[Tensor],
    attrs: Hashable,
    shape: Shape,
    dtype: DType,
    wrap: Callable[[Dim, int], Dim],
) -> Array | None:
    """The result of an operator on tensors of symbolic sizes, where `Dim`s can express it.

    Integers wrap and `Dim`s do not, so `wrap(value, bits)` gives what an integer holds of each result.
    """
    if dtype not in _SIZE_TYPES or not any(arg.op is ops.DIMS for arg in args) or not is_small(shape):
        return None
    contents = [content for arg in args if (content := known_sizes(arg)) is not None]
    if len(contents) < len(args):
        return None

    def compute(kind: Op, *operands: Dim) -> Dim:
        if dtype == BOOL:
            return (_LOGIC.get(kind) or _ARITHMETIC[kind])(*operands)
        value = _ARITHMETIC[kind](*operands)
        is_safe = kind in _NEVER_OVERFLOW or (kind is ops.CAST and dtype == I64)
        return value if is_safe else wrap(value, 8 * dtype.itemsize)

    if op.is_elementwise:
        if op not in _ARITHMETIC and not (dtype == BOOL and op in _LOGIC):
            return None
        columns = [np.broadcast_to(content, shape).flat for content in contents]  # type: ignore[arg-type]
        return object_array([compute(op, *row) for row in zip(*columns, strict=True)], shape)
    if op is ops.REDUCE and isinstance(attrs, ops.ReduceAttrs) and contents[0].size:
        axes = attrs.axes
        rows = np.moveaxis(contents[0], axes, range(-len(axes), 0)).reshape(dims.static(dims.product(shape)), -1)
        return object_array([functools.reduce(functools.partial(compute, attrs.kind), row) for row in rows], shape)
    if op is ops.GATHER and all(index.is_constant for index in args[1:]):
        contents[1:] = [constant_value(index) for index in args[1:]]
    elif op not in _MOVES or not has_static_attributes(attrs):
        return None
    return evaluate(op, contents, attrs, shape, np.dtype(object))


def has_static_attributes(attrs: Hashable) -> bool:
    values = attrs if isinstance(attrs, tuple) else ()
    return not any(isinstance(item, dims.Poly) for value in values if isinstance(value, tuple) for item in value)
