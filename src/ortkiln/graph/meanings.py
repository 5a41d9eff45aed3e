"""The core operators in NumPy. They fold constants and pack weights, and define what kernels must compute."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortkiln.forks import multiplying
from ortkiln.graph.op import Op
from ortkiln.graph.source import Array


def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    b = np.where(b == 0, 1, b).astype(a.dtype)
    return np.asarray((a - np.fmod(a, b)) // b)


def cast(x: Array, dtype: np.dtype[Any]) -> Array:
    """Floats reach an integer type through int32 or int64, whose least value stands for any that does not fit."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    wide = np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    limit = 2.0 ** (8 * wide.itemsize - 1)
    x = x.astype(np.float64)
    if dtype == np.uint64:
        x = np.where(x >= limit, x - 2 * limit, x)
    return np.where(np.abs(x) < limit, x, -limit).astype(wide).astype(dtype)


def strided_slice(
    shape: tuple[int, ...], x: Array, *, starts: Sequence[int], steps: Sequence[int], whole: bool = False
) -> Array:
    if 0 in shape:
        return np.empty(shape, x.dtype)
    ahead = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return ahead[tuple(slice(size) for size in shape)]


def window(
    shape: tuple[int, ...], x: Array, *, axes: Sequence[int], steps: Sequence[int], dilations: Sequence[int]
) -> Array:
    strides = list(x.strides)
    for axis, step, dilation in zip(axes, steps, dilations, strict=True):
        strides[axis] = x.strides[axis] * step
        strides.append(x.strides[axis] * dilation)
    return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)


def pad(shape: tuple[int, ...], x: Array, fill: Array, *, lows: Sequence[int]) -> Array:
    result = np.full(shape, fill, x.dtype)
    result[tuple(slice(low, low + size) for low, size in zip(lows, x.shape, strict=True))] = x
    return result


def gather(shape: tuple[int, ...], x: Array, *indices: Array) -> Array:
    if x.size == 0:
        return np.zeros(shape, x.dtype)
    clamped = tuple(np.clip(index, 0, size - 1) for index, size in zip(indices, x.shape, strict=True))
    return np.asarray(x[clamped], x.dtype)


def scatter(
    shape: tuple[int, ...], x: Array, updates: Array, *indices: Array, kind: Op | None, update: bool = False
) -> Array:
    result = x.copy()
    spread = [np.broadcast_to(index, updates.shape) for index in indices]
    inside = np.ones(updates.shape, bool)
    for index, size in zip(spread, shape, strict=True):
        inside &= (index >= 0) & (index < size)
    places = tuple(index[inside] for index in spread)
    if kind is None:
        result[places] = updates[inside]
    else:
        _ufunc(kind).at(result, places, updates[inside])
    return result


def argsort(shape: tuple[int, ...], x: Array, *, descending: bool) -> Array:
    if descending:
        return np.asarray(x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable"))[..., ::-1][..., : shape[-1]]
    return np.argsort(x, kind="stable")[..., : shape[-1]]


def contract(shape: tuple[int, ...], a: Array, b: Array, *, batch: int, depth: int) -> Array:
    if a.dtype != b.dtype:
        a, b = a.astype(np.int32), b.astype(np.int32)
    count, rows, inner = math.prod(shape[:batch]), math.prod(shape[batch:-1]), math.prod(b.shape[batch:-1])
    with multiplying:
        return np.asarray(a.reshape(count, rows, inner) @ b.reshape(count, inner, shape[-1])).reshape(shape)


def reduce(shape: tuple[int, ...], x: Array, *, kind: Op, axes: Sequence[int]) -> Any:
    return _ufunc(kind).reduce(x, axes, x.dtype, keepdims=True, initial=identity_of(kind, x.dtype))


def scan(shape: tuple[int, ...], x: Array, *, kind: Op, axis: int) -> Any:
    return _ufunc(kind).accumulate(x, axis, x.dtype)


def identity_of(kind: Op, dtype: np.dtype[Any]) -> Any:
    """The value that a reduction of this kind gives for no elements."""
    if (identity := _ufunc(kind).identity) is not None:
        return dtype.type(identity)
    is_min = kind.meaning is np.minimum
    if dtype.kind == "f":
        return dtype.type(np.inf if is_min else -np.inf)
    if dtype.kind == "b":
        return np.bool_(is_min)
    return dtype.type(np.iinfo(dtype).max if is_min else np.iinfo(dtype).min)


def _ufunc(kind: Op) -> np.ufunc:
    assert isinstance(kind.meaning, np.ufunc)
    return kind.meaning
