"""Products of dequantized operands -> products of bytes, scaled afterwards. QDQ models are written so."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ortkiln.graph import ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import F32, I8, I32, U8, Tensor
from ortkiln.graph.dims import Shape, product, static
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.indexing import beneath_views
from ortkiln.graph.integer_products import MOST_VIEWS, add_bias, integer_contract, integer_depthwise
from ortkiln.graph.rewriting import Uses

_MOST_BIAS = 2**24  # in steps of the sums
_LONGEST = (2**31 - _MOST_BIAS) // (255 * 255)  # sums of more products could overflow


class _Quantized(NamedTuple):
    steps: Tensor
    zero: Tensor
    scale: Tensor


class QuantizedFuser:
    """It also takes a bias into the sums and a divisor into their scale, as the CPU provider's own fusion does."""

    def __init__(self) -> None:
        self._scaled: dict[Tensor, tuple[Tensor, Tensor]] = {}  # the sums and their scale, by their product
        self._biased: set[Tensor] = set()

    def __call__(self, g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        if node.is_constant or node.dtype not in (F32, I32):
            return None
        if found := _contraction(g, node) or _depthwise(g, node):
            return self._scale(g, *found) if node.dtype == F32 else found[0]
        if node.op is ops.ADD and node.args[1].is_constant and node.args[0].shape == node.shape:
            if node.dtype == F32:
                return self._add(g, *node.args)
            return add_bias(g, *node.args) if node.args[0].op is ops.SUB else None
        if node.op is ops.DIV and node.args[1].is_literal and node.args[0].shape == node.shape:
            return self._divide(g, node.args[0], g.reshape(node.args[1], ()))
        return None

    def _scale(self, g: Graph, sums: Tensor, scale: Tensor) -> Tensor:
        real = g.cast(sums, F32) * scale
        if scale.is_constant:
            self._scaled[real] = sums, scale
        return real

    def _add(self, g: Graph, x: Tensor, bias: Tensor) -> Tensor | None:
        if x not in self._scaled or x in self._biased:
            return None
        sums, scale = self._scaled[x]
        steps = g.apply(ops.ROUND, bias / scale)
        if not constant_value(g.equal(steps * scale, bias) & (abs(steps) < _MOST_BIAS)).all():
            return None
        self._biased.add(real := self._scale(g, add_bias(g, sums, g.cast(steps, I32)), scale))
        return real

    def _divide(self, g: Graph, x: Tensor, divisor: Tensor) -> Tensor | None:
        def divided(source: Tensor) -> Tensor:
            sums, scale = self._scaled[source]
            return g.cast(sums, F32) * (scale / divisor)

        if (source := beneath_views(x)) not in self._scaled:
            return None
        ratios = np.abs(constant_value(self._scaled[source][1] / divisor))
        return g.beneath_views(x, divided) if ((ratios > 2.0**-100) & (ratios < 2.0**100)).all() else None


def _contraction(g: Graph, node: Tensor) -> tuple[Tensor, Tensor] | None:
    """Its sums as integers, and their scale."""
    if node.op is not ops.CONTRACT or node.dtype != F32:
        return None
    (batch, depth, *_), matrix = node.get(ops.ContractAttrs), node.args[1]
    columns = (*matrix.shape[:batch], *[1] * (node.rank - 1 - batch), matrix.shape[-1])
    if (operands := _operands(g, node.args[0], matrix, range(batch, batch + depth), columns)) is None:
        return None
    a, b = operands
    return integer_contract(g, a.steps, b.steps, a.zero, b.zero, batch=batch, depth=depth), a.scale * b.scale


def _depthwise(g: Graph, node: Tensor) -> tuple[Tensor, Tensor] | None:
    """Likewise for `reshape(sum(taps * weights))`, in floats or in the integers of ConvInteger."""
    if node.op is not ops.RESHAPE or (total := node.args[0]).op is not ops.REDUCE or total.args[0].op is not ops.MUL:
        return None
    (taps, weights), (kind, axes, _) = total.args[0].args, total.get(ops.ReduceAttrs)
    first = taps.rank - weights.rank
    if kind is not ops.ADD or first < 1 or taps.shape[first:] != weights.shape:
        return None
    window = tuple(axis for axis in range(first, taps.rank - 1) if taps.shape[axis] != 1)
    if axes != window or node.shape != (*taps.shape[:first], taps.shape[-1]):
        return None
    if (operands := _operands(g, taps, weights, range(weights.rank - 1), weights.shape[-1:])) is None:
        return None
    a, b = operands
    centered = g.cast(b.steps, np.int16) - g.cast(b.zero, np.int16)
    return integer_depthwise(g, a.steps, centered, a.zero), a.scale * b.scale


def _operands(g: Graph, x: Tensor, w: Tensor, depth: range, columns: Shape) -> tuple[_Quantized, _Quantized] | None:
    """The parameters of `x` are scalars, and those of the weights differ at most between columns."""
    if not w.is_constant or w.size == 0 or static(product(w.shape[axis] for axis in depth)) > _LONGEST:
        return None
    a = _parts(g, x)
    if a is None or a.zero.size != 1 or a.scale.size != 1 or (b := _parts(g, w)) is None:
        return None
    zero, scale = (_per_column(g, part, depth, columns) for part in (b.zero, b.scale))
    if zero is None or scale is None:
        return None
    return _Quantized(a.steps, g.reshape(a.zero, ()), g.reshape(a.scale, ())), _Quantized(b.steps, zero, scale)


def _parts(g: Graph, x: Tensor, views: int = MOST_VIEWS) -> _Quantized | None:
    """`x` as `(steps - zero) * scale`. The parameters are single values, or have the shape of `x`."""
    if x.op.is_view or (x.op is ops.PAD and scalar_value(x.args[1]) == 0):
        inner = _parts(g, x.args[0], views - 1) if views else None
        if inner is None or (x.op is ops.PAD and (inner.zero.size, inner.scale.size) != (1, 1)):
            return None
        fill = [g.reshape(inner.zero, ())] if x.op is ops.PAD else []

        def viewed(part: Tensor) -> Tensor:
            return g.node(x.op, [part, *fill], x.shape, part.dtype, x.attrs)

        return _Quantized(viewed(inner.steps), *(part if part.size == 1 else viewed(part) for part in inner[1:]))
    if x.op is not ops.MUL and x.dtype == F32:
        return None
    centered, scale = x.args if x.dtype == F32 else (x, g.constant(1, I32))
    steps, zero = centered.args if centered.op is ops.SUB else (centered, g.constant(0, x.dtype))
    if steps.op is not ops.CAST or steps.shape != x.shape or (dtype := steps.args[0].dtype) not in (U8, I8):
        return None
    if zero.is_constant:
        value = constant_value(zero)
        if (constant_value(g.cast(zero, dtype)) != value).any():
            return None
    elif zero.op is not ops.CAST or zero.args[0].dtype != dtype:
        return None
    parameters = (part if part.size == 1 else g.broadcast(part, x.shape) for part in (g.cast(zero, dtype), scale))
    return _Quantized(steps.args[0], *parameters)


def _per_column(g: Graph, parameter: Tensor, depth: range, shape: Shape) -> Tensor | None:
    """A constant parameter without its depth, if it does not change along it."""
    if parameter.size == 1:
        return g.reshape(parameter, ())
    values = constant_value(parameter)
    first = values[tuple(slice(1 if axis in depth else None) for axis in range(values.ndim))]
    return g.constant(first.reshape([static(size) for size in shape]).copy()) if (values == first).all() else None
