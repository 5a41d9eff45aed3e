"""`contract(dequantize(a), dequantize(w))` -> a product of bytes, scaled afterwards. QDQ models are written so."""

from __future__ import annotations

from typing import NamedTuple

from ortkiln.graph import ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import F32, I8, U8, Tensor
from ortkiln.graph.dims import Shape, product, static
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.integer_products import integer_contract
from ortkiln.graph.rewriting import Uses

_LONGEST = 2**31 // (255 * 255)  # sums of more products could overflow
_MOST_VIEWS = 32  # between a dequantization and its product


class _Quantized(NamedTuple):
    steps: Tensor
    zero: Tensor
    scale: Tensor


def fuse_quantized(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    if node.op is not ops.CONTRACT or node.dtype != F32 or node.is_constant or not node.args[1].is_constant:
        return None
    (batch, depth, *_), matrix = node.get(ops.ContractAttrs), node.args[1]
    if matrix.size == 0 or static(product(matrix.shape[batch:-1])) > _LONGEST:
        return None
    a = _parts(g, node.args[0])
    if a is None or a.zero.size != 1 or a.scale.size != 1 or (b := _parts(g, matrix)) is None:
        return None
    columns = (*matrix.shape[:batch], *[1] * (node.rank - 1 - batch), matrix.shape[-1])
    zero, scale = (_per_column(g, x, range(batch, batch + depth), columns) for x in (b.zero, b.scale))
    if zero is None or scale is None:
        return None
    sums = integer_contract(g, a.steps, b.steps, g.reshape(a.zero, ()), zero, batch=batch, depth=depth)
    return g.cast(sums, F32) * (g.reshape(a.scale, ()) * scale)


def _parts(g: Graph, x: Tensor, views: int = _MOST_VIEWS) -> _Quantized | None:
    """`x` as `(steps - zero) * scale`. The parameters are single values, or have the shape of `x`."""
    if x.op.is_view or (x.op is ops.PAD and scalar_value(x.args[1]) == 0):
        inner = _parts(g, x.args[0], views - 1) if views else None
        if inner is None or (x.op is ops.PAD and (inner.zero.size, inner.scale.size) != (1, 1)):
            return None
        fill = [g.reshape(inner.zero, ())] if x.op is ops.PAD else []

        def viewed(part: Tensor) -> Tensor:
            return g.node(x.op, [part, *fill], x.shape, part.dtype, x.attrs)

        return _Quantized(viewed(inner.steps), *(part if part.size == 1 else viewed(part) for part in inner[1:]))
    if x.op is not ops.MUL:
        return None
    centered, scale = x.args
    steps, zero = centered.args if centered.op is ops.SUB else (centered, g.constant(0, F32))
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
