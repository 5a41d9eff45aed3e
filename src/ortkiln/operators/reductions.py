"""Operators that fold axes."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor, require
from ortkiln.operators import common
from ortkiln.operators.arguments import axes_of
from ortkiln.operators.rule import Family

lowers = Family()


@lowers("ReduceMean", versions=(1, 11, 13, 18))
def reduce_mean(
    g: Graph,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    require(x.dtype.kind == "f", f"its input is {x.dtype}; it must be a float")
    chosen = axes_of(given, axes) or ([] if noop_with_empty_axes else range(x.rank))
    folded = sorted({common.normalize_axis(axis, x.rank) for axis in chosen})
    result = common.mean(g, x, folded)
    return result if keepdims else g.reshape(result, [s for axis, s in enumerate(x.shape) if axis not in folded])
