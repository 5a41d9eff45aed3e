"""Exact sums of products of 8-bit integers."""

from __future__ import annotations

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import I8, I32, U8, DType, Tensor
from ortkiln.graph.evaluate import constant_value


def integer_contract(
    g: Graph, a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, *, batch: int = 0, depth: int = 1
) -> Tensor:
    """`contract(a - a_zero, b - b_zero)` in int32. `a_zero` is a scalar, and `b_zero` broadcasts against the result.

    Every 8-bit product comes here. The bytes are multiplied as they are, and the zero points are taken out afterwards.
    """
    a, a_zero = g.beneath_views(a, lambda x: _as_type(g, x, U8)), g.cast(_as_type(g, a_zero, U8), I32)
    b, b_zero = _as_type(g, b, I8), g.cast(_as_type(g, b_zero, I8), I32)
    sums = g.contract(a, b, batch=batch, depth=depth)
    rows = sums.rank - 1 - batch
    if scalar_value(a_zero) != 0:
        columns = g.reduce(ops.ADD, g.cast(b, I32), range(batch, batch + depth))
        sums = sums - a_zero * g.reshape(columns, (*b.shape[:batch], *[1] * rows, b.shape[-1]))
    if not b_zero.is_constant or constant_value(b_zero).any():
        totals = g.reduce(ops.ADD, g.cast(a, I32), range(a.rank - depth, a.rank), keepdims=False)
        count = g.tensor(dims.product(a.shape[a.rank - depth :]), I32)
        sums = sums - b_zero * (g.reshape(totals, (*totals.shape, 1)) - count * a_zero)
    return sums


def _as_type(g: Graph, x: Tensor, dtype: DType) -> Tensor:
    """Moves the values by 128 into the other byte type. Differences stay the same."""
    return x if x.dtype == dtype else g.bitcast(g.bitcast(x, U8) ^ 128, dtype)
