"""Means for normalization, which must be exact for constant data: it would scale a rounding error up to about 1.

They are sums of distances from a pivot, the median of three elements, which is therefore no lone outlier.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.op import Op

T = TypeVar("T")


def sample_places(length: Dim) -> list[Dim]:
    """Where the three lie. Not at the ends, where padding makes values unusual."""
    return [length * quarter // 4 for quarter in (1, 2, 3)]


def median(apply: Callable[[Op, T, T], T], a: T, b: T, c: T) -> T:
    return apply(ops.MAX, apply(ops.MIN, a, b), apply(ops.MIN, apply(ops.MAX, a, b), c))


def pivot(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The axes stay, with size 1. It is 0 where they are empty, and in place of a number that is not finite."""
    shape = [dims.minimum(size, 1) if axis in axes else size for axis, size in enumerate(x.shape)]
    missing = [1 - size if axis in axes else 0 for axis, size in enumerate(shape)]
    places = [sample_places(size) if axis in axes else [0, 0, 0] for axis, size in enumerate(x.shape)]
    samples = (
        g.node(ops.SLICE, [x], shape, x.dtype, ops.SliceAttrs(starts, (1,) * x.rank))
        for starts in zip(*places, strict=True)
    )
    middle = g.pad(median(g.apply, *samples), [0] * x.rank, missing)
    return g.where(abs(middle) < math.inf, middle, 0)


def shifted_mean(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The axes stay, with size 1."""
    shift = pivot(g, x, axes)
    return shift + g.reduce(ops.ADD, x - shift, axes) / dims.product(x.shape[axis] for axis in set(axes))
