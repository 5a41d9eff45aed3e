"""The core operators in NumPy. This folds constants and packs weights, and defines what kernels must compute."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortkiln.forks import multiplying
from ortkiln.graph.core import BOOL, ELEMENTWISE, I32, I64, DType, Tensor, identity_of
from ortkiln.graph.source import Array


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    b = np.where(b == 0, 1, b).astype(a.dtype)
    return np.asarray((a - np.fmod(a, b)) // b)


def _cast(x: Array, dtype: DType) -> Array:
    """Floats reach an integer type through int32 or int64, whose least value stands for any that does not fit."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    wide = I32 if np.can_cast(dtype, I32) else I64
    limit = 2.0 ** (8 * wide.itemsize - 1)
    x = x.astype(np.float64)
    if dtype == np.uint64:
        x = np.where(x >= limit, x - 2 * limit, x)
    return np.where(np.abs(x) < limit, x, -limit).astype(wide).astype(dtype)


UFUNCS: Mapping[str, Any] = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "floor", "ceil", "abs", "add")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "equal", "less")},
    **{"a" + name: getattr(np, "arc" + name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "pow": np.power,
    "round": np.rint,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "at_most": np.less_equal,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "select": np.where,
}


def _slice(
    shape: tuple[int, ...], x: Array, *, starts: Sequence[int], steps: Sequence[int], whole: bool = False
) -> Array:
    if 0 in shape:
        return np.empty(shape, x.dtype)
    ahead = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return ahead[tuple(slice(size) for size in shape)]


def _window(
    shape: tuple[int, ...], x: Array, *, axes: Sequence[int], steps: Sequence[int], dilations: Sequence[int]
) -> Array:
    strides = list(x.strides)
    for axis, step, dilation in zip(axes, steps, dilations, strict=True):
        strides[axis] = x.strides[axis] * step
        strides.append(x.strides[axis] * dilation)
    return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)


def _pad(shape: tuple[int, ...], x: Array, fill: Array, *, lows: Sequence[int]) -> Array:
    result = np.full(shape, fill, x.dtype)
    result[tuple(slice(low, low + size) for low, size in zip(lows, x.shape, strict=True))] = x
    return result


def _gather(shape: tuple[int, ...], x: Array, *indices: Array) -> Array:
    if x.size == 0:
        return np.zeros(shape, x.dtype)
    clamped = tuple(np.clip(index, 0, size - 1) for index, size in zip(indices, x.shape, strict=True))
    return np.asarray(x[clamped], x.dtype)


def _scatter(
    shape: tuple[int, ...], x: Array, updates: Array, *indices: Array, kind: str | None, update: bool = False
) -> Array:
    result = x.copy()
    spread = [np.broadcast_to(index, updates.shape) for index in indices]
    inside = np.ones(updates.shape, BOOL)
    for index, size in zip(spread, shape, strict=True):
        inside &= (index >= 0) & (index < size)
    places = tuple(index[inside] for index in spread)
    if kind is None:
        result[places] = updates[inside]
    else:
        UFUNCS[kind].at(result, places, updates[inside])
    return result


def _argsort(shape: tuple[int, ...], x: Array, *, descending: bool) -> Array:
    if descending:
        return np.asarray(x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable"))[..., ::-1][..., : shape[-1]]
    return np.argsort(x, kind="stable")[..., : shape[-1]]


def _contract(shape: tuple[int, ...], a: Array, b: Array, *, batch: int, depth: int) -> Array:
    if a.dtype != b.dtype:
        a, b = a.astype(I32), b.astype(I32)
    count, rows, inner = math.prod(shape[:batch]), math.prod(shape[batch:-1]), math.prod(b.shape[batch:-1])
    with multiplying:
        return np.asarray(a.reshape(count, rows, inner) @ b.reshape(count, inner, shape[-1])).reshape(shape)


_STRUCTURED: Mapping[str, Callable[..., Array]] = {
    "iota": lambda shape: np.arange(shape[0]),
    "reshape": lambda shape, x: x.reshape(shape),
    "transpose": lambda shape, x, perm: x.transpose(perm),
    "broadcast": lambda shape, x: np.broadcast_to(x, shape),
    "slice": _slice,
    "window": _window,
    "pad": _pad,
    "concat": lambda shape, *parts, axis: np.concatenate(parts, axis),
    "gather": _gather,
    "scatter": _scatter,
    "reduce": lambda shape, x, kind, axes: UFUNCS[kind].reduce(
        x, axes, x.dtype, keepdims=True, initial=identity_of(kind, x.dtype)
    ),
    "scan": lambda shape, x, kind, axis: UFUNCS[kind].accumulate(x, axis, x.dtype),
    "argsort": _argsort,
    "contract": _contract,
}
EVALUATED = ELEMENTWISE | _STRUCTURED.keys()


def evaluate(op: str, args: Sequence[Array], attrs: Mapping[str, Any], shape: Sequence[Any], dtype: DType) -> Array:
    """One operator, with static sizes. The result may be a view of an operand."""
    with np.errstate(all="ignore"):
        if op == "cast":
            return _cast(args[0], dtype)
        if op == "bitcast":
            return args[0].view(dtype)
        result = UFUNCS[op](*args) if op in ELEMENTWISE else _STRUCTURED[op](tuple(shape), *args, **attrs)
        return np.asarray(result).astype(dtype, copy=False)


def constant_value(tensor: Tensor) -> Array:
    """The value of a tensor whose `is_constant` is set."""
    values: dict[Tensor, Array] = {}
    pending = [tensor]
    while pending:
        node = pending[-1]
        missing = [arg for arg in node.args if arg not in values]
        if missing:
            pending += missing
        elif pending.pop() not in values:
            args = [values[arg] for arg in node.args]
            known = node.content
            values[node] = known if known is not None else evaluate(node.op, args, node.attrs, node.shape, node.dtype)
    return values[tensor]
