"""Exact sums of products of 8-bit integers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I32, Tensor
from ortkiln.graph.evaluate import constant_value
from ortkiln.operators.quantized import scaling

_EXACT = 2**24  # float32 holds every integer up to this
_MOST_CHUNKS = 64  # each is a kernel call


def integer_contract(
    g: Graph, a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, *, batch: int = 0, depth: int = 1
) -> Tensor:
    """`contract(a - a_zero, b - b_zero)` in int32. `a_zero` is a scalar, and `b_zero` is the same along the depth.

    Every 8-bit product comes here. It runs on the float32 kernel, in chunks of the depth too short to round.
    An operand of a wider type than its zero point is that difference already, as a padded image must be.
    """
    longest = _EXACT // (_reach(a_zero) * _reach(b_zero))
    a, b = _difference(g, a, a_zero), _difference(g, b, b_zero)
    pairs = zip(a.shape[a.rank - depth :], b.shape[batch:-1], strict=True)
    sizes = tuple(g.same_size(*pair, "it multiplies along axes of sizes {} and {}") for pair in pairs)
    a = g.with_shape(a, a.shape[: a.rank - depth] + sizes)
    b = g.with_shape(b, b.shape[:batch] + sizes + b.shape[-1:])
    static = [size for size in sizes if isinstance(size, int)]
    if len(static) < depth or math.prod(static) > _MOST_CHUNKS * longest:
        return g.contract(g.cast(a, I32), g.cast(b, I32), batch=batch, depth=depth)
    first, *rest = (
        g.cast(g.contract(*chunk, batch=batch, depth=depth), I32) for chunk in _chunks(g, a, b, static, longest)
    )
    return sum(rest, first)


def _difference(g: Graph, x: Tensor, zero: Tensor) -> Tensor:
    return scaling.centered(g, x, zero) if x.dtype == zero.dtype else g.cast(x, F32)


def _reach(zero: Tensor) -> int:
    """How far a value of this type can be from the zero point."""
    low, high = scaling.limits(zero.dtype)
    if not zero.is_constant or zero.size == 0:
        return high - low
    points = constant_value(zero)
    return max(high - int(points.min()), int(points.max()) - low)


def _chunks(g: Graph, a: Tensor, b: Tensor, sizes: list[int], longest: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Cuts the depth, whose axes have these sizes, into nearly equal parts of at most `longest` elements."""
    total = math.prod(sizes)
    if total <= longest:
        yield a, b
        return
    axis = next(axis for axis, size in enumerate(sizes) if size > 1)  # later axes stay whole, and so contiguous
    size, from_end = sizes[axis], len(sizes) - axis
    count = math.ceil(size / max(longest // (total // size), 1))
    for start, stop in itertools.pairwise(size * part // count for part in range(count + 1)):
        length = stop - start
        parts = g.slice(a, a.rank - from_end, start, length), g.slice(b, b.rank - 1 - from_end, start, length)
        yield from _chunks(g, *parts, [*sizes[:axis], length, *sizes[axis + 1 :]], longest)
