"""Operators that take 8-bit tensors and give one, each with its own scale and zero point."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, F64, I32, I64, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common
from ortkiln.operators.quantized import scaling
from ortkiln.operators.rule import MICROSOFT, Family

lowers = Family()

_SPARE_EXPONENT = 5  # by which the CPU provider's softmax stays below overflow


@lowers("QLinearAdd", versions=(1,), domain=MICROSOFT)
def qlinear_add(
    g: Graph,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    """Ties are common here, so the order of the roundings is that of the CPU provider's AVX2 kernel."""
    _, (a, b) = g.align([a, b])
    if _repeats_innermost(a, b):
        a, a_scale, a_zero, b, b_scale, b_zero = b, b_scale, b_zero, a, a_scale, a_zero
    a_scale, a_zero = scaling.per_tensor(g, a_scale, a_zero, a.dtype)
    b_scale, b_zero = scaling.per_tensor(g, b_scale, b_zero, a.dtype)
    y_scale, y_zero = scaling.per_tensor(g, y_scale, y_zero, a.dtype)
    a_ratio, b_ratio = a_scale / y_scale, b_scale / y_scale
    offset = g.cast(y_zero, F32) - _multiply_add(g, a_zero, a_ratio, g.cast(b_zero, F32) * b_ratio)
    total = _multiply_add(g, a, a_ratio, _multiply_add(g, b, b_ratio, offset))
    return scaling.nearest(g, total, a.dtype)


@lowers("QLinearMul", versions=(1,), domain=MICROSOFT)
def qlinear_mul(
    g: Graph,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    a_scale, a_zero = scaling.per_tensor(g, a_scale, a_zero, a.dtype)
    b_scale, b_zero = scaling.per_tensor(g, b_scale, b_zero, a.dtype)
    y_scale, y_zero = scaling.per_tensor(g, y_scale, y_zero, a.dtype)
    product = scaling.centered(g, a, a_zero) * scaling.centered(g, b, b_zero) * (a_scale * b_scale / y_scale)
    return scaling.nearest(g, product + g.cast(y_zero, F32), a.dtype)


@lowers("QLinearSigmoid", versions=(1,), domain=MICROSOFT)
def qlinear_sigmoid(
    g: Graph, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None = None
) -> Tensor:
    low, high = scaling.limits(x.dtype)
    every = g.constant(range(low, high + 1), x.dtype)

    def sigmoid(real: Tensor) -> Tensor:
        # An entry near a tie is decided by the last bit, so a constant table is rounded correctly.
        return g.cast(common.sigmoid(g, g.cast(real, F64) if real.is_constant else real), F32)

    table = _mapped(g, every, x_scale, x_zero, y_scale, y_zero, sigmoid)
    return g.gather(table, [g.cast(x, I64) - low])


@lowers("QLinearLeakyRelu", versions=(1,), domain=MICROSOFT)
def qlinear_leaky_relu(
    g: Graph,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _mapped(g, x, x_scale, x_zero, y_scale, y_zero, lambda real: g.where(real >= 0, real, real * alpha))


@lowers("QLinearConcat", versions=(1,), domain=MICROSOFT)
def qlinear_concat(g: Graph, y_scale: Tensor, y_zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    require(inputs and len(inputs) % 3 == 0, "each tensor that it joins needs a scale and a zero point")
    triples = list(zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True))
    require(all(x.dtype == zero.dtype == y_zero.dtype for x, _, zero in triples), "it joins tensors of different types")
    parts = [_rescaled(g, *triple, y_scale, y_zero) for triple in triples]
    return g.concat(parts, common.normalize_axis(axis, parts[0].rank))


@lowers("QLinearWhere", versions=(1,), domain=MICROSOFT)
def qlinear_where(
    g: Graph,
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    a, b = _rescaled(g, a, a_scale, a_zero, y_scale, y_zero), _rescaled(g, b, b_scale, b_zero, y_scale, y_zero)
    return g.where(condition, a, b)


@lowers("QLinearSoftmax", versions=(1,), domain=MICROSOFT)
def qlinear_softmax(
    g: Graph,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    axis = common.normalize_axis(axis, x.rank)
    shape = x.shape
    if opset < 13:
        x = g.reshape(x, (*shape[:axis], dims.product(shape[axis:])))
    length = x.shape[axis]
    y_scale, y_zero = scaling.per_tensor(g, y_scale, y_zero, x.dtype)
    steps, powers = g.cast(x, I32), _powers(g, scaling.single(g, x_scale, "a scale"), length)
    weights = g.gather(powers, [g.cast(g.reduce(ops.MAX, steps, [axis]) - steps, I64)])
    # Equal elements often lie on a tie, which the order of the sum decides.
    total = g.reduce(ops.MAX, g.scan(ops.ADD, weights, axis), [axis])
    # The CPU provider counts a whole number of steps from 0 to 1.
    return g.reshape(scaling.to_steps(g, weights * g.apply(ops.FLOOR, 1 / y_scale) / total, y_zero), shape)


def _powers(g: Graph, scale: Tensor, length: Dim) -> Tensor:
    """The weight of an element by its distance from the greatest, with the digits that the CPU provider gives it.

    That one raises the weights until their sum nearly overflows. A power of two brings them back.
    """
    scale = g.cast(scale, F64)
    room = float(np.finfo(F32).max) / g.tensor(dims.maximum(length, 1), F32)
    exponent = g.cast(g.apply(ops.LOG, g.cast(room, F64)), F32)
    shift = (g.cast(exponent, F64) - _SPARE_EXPONENT) / scale
    return g.cast(g.apply(ops.EXP, (shift - g.cast(g.iota(256), F64)) * scale) * 2.0**-64, F32)


def _mapped(
    g: Graph,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None,
    function: Callable[[Tensor], Tensor],
) -> Tensor:
    real = scaling.dequantize(g, x, *scaling.per_tensor(g, x_scale, x_zero, x.dtype))
    return scaling.quantize(g, function(real), *scaling.per_tensor(g, y_scale, y_zero, x.dtype))


def _rescaled(g: Graph, x: Tensor, x_scale: Tensor, x_zero: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    if x_scale is y_scale and x_zero is y_zero:
        return x
    return _mapped(g, x, x_scale, x_zero, y_scale, y_zero, lambda real: real)


def _multiply_add(g: Graph, steps: Tensor, ratio: Tensor, addend: Tensor) -> Tensor:
    """`steps * ratio + addend` with one rounding."""
    return g.cast(g.cast(g.cast(steps, F32), F64) * g.cast(ratio, F64) + g.cast(addend, F64), F32)


def _repeats_innermost(a: Tensor, b: Tensor) -> bool:
    """Whether `a` stays the same along the last axis on which either varies."""
    for a_size, b_size in itertools.zip_longest(reversed(a.shape), reversed(b.shape), fillvalue=1):
        if (a_size, b_size) != (1, 1):
            return a_size == 1
    return True
