"""The operators of a lowered graph, as calls of MLX. Each takes the shape of its result, which is never empty."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import mlx.core as mx
import numpy as np

from ortkiln.backends.mlx.lower import mlx_ops
from ortkiln.graph import fused, ops
from ortkiln.graph.meanings import identity_of
from ortkiln.graph.op import Op

Sizes: TypeAlias = tuple[int, ...]

_EXACT_BYTE_PRODUCTS = 512  # so many products of bytes sum to less than 2^24, which float32 holds exactly
_MOST_PRODUCTS = 2**24  # of other integers, that are stored at once


def _slice(shape: Sizes, x: mx.array, *, starts: Sizes, steps: Sizes, whole: bool = False) -> mx.array:
    if whole:
        return x
    ranges = []
    for size, start, step in zip(shape, starts, steps, strict=True):
        step = step if size > 1 else 1
        stop = start + (size - 1) * step + (1 if step > 0 else -1)
        ranges.append(slice(start, stop if stop >= 0 else None, step))
    return x[tuple(ranges)] if min(steps) > 0 else mx.contiguous(x[tuple(ranges)])


def _window(shape: Sizes, x: mx.array, *, axes: Sizes, steps: Sizes, dilations: Sizes) -> mx.array:
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    for axis, step, dilation in zip(axes, steps, dilations, strict=True):
        strides.append(strides[axis] * dilation)
        strides[axis] *= step if shape[axis] > 1 else 1
    return mx.as_strided(mx.contiguous(x), shape, strides)


def _pad(shape: Sizes, x: mx.array, fill: mx.array, *, lows: Sizes) -> mx.array:
    if x.size == 0:
        return mx.broadcast_to(fill, shape)
    amounts = [(low, size - own - low) for low, size, own in zip(lows, shape, x.shape, strict=True)]
    return mx.pad(x, amounts, constant_values=fill)


def _take(shape: Sizes, x: mx.array, *indices: mx.array) -> mx.array:
    """Indexes the leading axes. The indices must be in range."""
    return x[indices] if x.size else mx.zeros(shape, x.dtype)


def _put(shape: Sizes, x: mx.array, index: mx.array, rows: mx.array, *, kind: Op) -> mx.array:
    """Combines rows of `x` with `rows`, in any order. The index must be in range."""
    if rows.size == 0:
        return x
    places = x.at[index]
    return {ops.ADD: places.add, ops.MUL: places.multiply, ops.MIN: places.minimum, ops.MAX: places.maximum}[kind](rows)


def _reduce(shape: Sizes, x: mx.array, *, kind: Op, axes: Sizes) -> mx.array:
    if x.size == 0:
        return mx.full(shape, mx.array(np.asarray(identity_of(kind, np.asarray(x).dtype)), x.dtype))
    function = {ops.ADD: mx.sum, ops.MUL: mx.prod, ops.MIN: mx.min, ops.MAX: mx.max}[kind]
    return function(x, axes, keepdims=True).astype(x.dtype)


def _scan(shape: Sizes, x: mx.array, *, kind: Op, axis: int) -> mx.array:
    function = {ops.ADD: mx.cumsum, ops.MUL: mx.cumprod, ops.MIN: mx.cummin, ops.MAX: mx.cummax}[kind]
    return function(x, axis).astype(x.dtype)


def _argsort(shape: Sizes, x: mx.array, *, descending: bool) -> mx.array:
    """MLX's sort is stable and ascending. Reversed before and after, equal elements keep their order."""
    x = x.astype(mx.uint8) if x.dtype == mx.bool_ else x
    order = x.shape[-1] - 1 - mx.argsort(mx.contiguous(x[..., ::-1]))[..., ::-1] if descending else mx.argsort(x)
    return order[..., : shape[-1]].astype(mx.int64)


def _as_matrices(shape: Sizes, a: mx.array, b: mx.array, batch: int) -> tuple[mx.array, mx.array]:
    outer, depth = shape[:batch], math.prod(b.shape[batch:-1])
    return a.reshape(*outer, math.prod(shape[batch:-1]), depth), b.reshape(*outer, depth, shape[-1])


def _with_weights(function: Callable[[mx.array, mx.array], mx.array], x: mx.array, weights: mx.array) -> mx.array:
    """Computes in the type of the weights. Those in bfloat16, which NumPy lacks, arrive as their bits."""
    weights = weights.view(mx.bfloat16) if weights.dtype == mx.uint16 else weights
    return function(x.astype(weights.dtype), weights).astype(x.dtype)


def _matmul(shape: Sizes, a: mx.array, b: mx.array, bias: mx.array | None = None, *, batch: int) -> mx.array:
    if a.size == 0:
        return mx.zeros(shape, a.dtype) if bias is None else mx.broadcast_to(bias, shape)
    a, b = _as_matrices(shape, a, b, batch)
    return (_with_weights(mx.matmul, a, b) if bias is None else mx.addmm(bias, a, b)).reshape(shape)


def _integer_matmul(shape: Sizes, a: mx.array, b: mx.array, *, batch: int) -> mx.array:
    """MLX multiplies only matrices of floats."""
    a, b = _as_matrices(shape, a, b, batch)
    of_bytes = a.dtype != b.dtype
    chunk = _EXACT_BYTE_PRODUCTS if of_bytes else max(_MOST_PRODUCTS // math.prod(shape), 1)
    total = mx.zeros((), mx.int32 if of_bytes else a.dtype)
    for start in range(0, a.shape[-1], chunk):
        left, right = a[..., start : start + chunk], b[..., start : start + chunk, :]
        if of_bytes:
            part = left.astype(mx.float32) @ right.astype(mx.float32)
        else:
            part = mx.sum(left[..., None] * right[..., None, :, :], -2)
        total = total + part.astype(total.dtype)
    return total.reshape(shape) if a.size else mx.broadcast_to(total, shape)


def _quantized_matmul(
    shape: Sizes, x: mx.array, steps: mx.array, scales: mx.array, biases: mx.array, *, group: int, bits: int
) -> mx.array:
    rows = x.reshape(-1, x.shape[-1])
    return mx.quantized_matmul(rows, steps.view(mx.uint32), scales, biases, group_size=group, bits=bits).reshape(shape)


def _convolve(
    shape: Sizes, x: mx.array, filters: mx.array, *, steps: Sizes, padding: Sizes, dilations: Sizes, groups: int
) -> mx.array:
    if x.size == 0:
        return mx.zeros(shape, x.dtype)
    return _with_weights(lambda x, w: mx.conv_general(x, w, steps, padding, dilations, groups=groups), x, filters)


def _normalize(
    shape: Sizes,
    x: mx.array,
    gain: mx.array | None = None,
    bias: mx.array | None = None,
    *,
    epsilon: float,
    center: bool,
) -> mx.array:
    return mx.fast.layer_norm(x, gain, bias, epsilon) if center else mx.fast.rms_norm(x, gain, epsilon)


def _attend(
    shape: Sizes, q: mx.array, k: mx.array, v: mx.array, mask: mx.array | None = None, *, scale: float
) -> mx.array:
    if k.size == 0:
        return mx.zeros(shape, q.dtype)
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)


def _rotate(shape: Sizes, x: mx.array, starts: mx.array, periods: mx.array, *, interleaved: bool) -> mx.array:
    return mx.fast.rope(x, shape[-1], traditional=interleaved, base=None, scale=1.0, offset=starts, freqs=periods)


def _result(shape: Sizes, results: Sequence[mx.array], *, position: int) -> mx.array:
    return results[position]


OPERATIONS: Mapping[Op, Callable[..., mx.array]] = {
    ops.IOTA: lambda shape: mx.arange(shape[0], dtype=mx.int64),
    ops.RESHAPE: lambda shape, x: x.reshape(shape),
    ops.TRANSPOSE: lambda shape, x, perm: x.transpose(perm),
    ops.BROADCAST: lambda shape, x: mx.broadcast_to(x, shape),
    ops.SLICE: _slice,
    ops.WINDOW: _window,
    ops.PAD: _pad,
    ops.CONCAT: lambda shape, *parts, axis: mx.concatenate([part for part in parts if part.size], axis),
    mlx_ops.TAKE: _take,
    mlx_ops.PUT: _put,
    ops.REDUCE: _reduce,
    ops.SCAN: _scan,
    ops.ARGSORT: _argsort,
    mlx_ops.MATMUL: _matmul,
    mlx_ops.INTEGER_MATMUL: _integer_matmul,
    mlx_ops.QUANTIZED_MATMUL: _quantized_matmul,
    mlx_ops.CONVOLVE: _convolve,
    fused.SOFTMAX: lambda shape, x: mx.softmax(x, -1),
    mlx_ops.NORM: _normalize,
    mlx_ops.ATTEND: _attend,
    fused.ROTARY: _rotate,
    ops.RESULT: _result,
}
