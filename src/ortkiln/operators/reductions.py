"""Operators that fold axes, or accumulate along one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ortkiln.graph import dims, flow, ops
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import BOOL, F64, I64, DType, Tensor, require
from ortkiln.graph.meanings import identity_of
from ortkiln.graph.op import Op
from ortkiln.operators import common
from ortkiln.operators.arguments import axes_of, expect, single
from ortkiln.operators.rule import Family
from ortkiln.operators.slicing import flip

lowers = Family()

Fold = Callable[[Graph, Tensor, Sequence[int]], Tensor]  # the axes stay, with size 1


def _reduction(op_type: str, versions: Sequence[int] = (1, 11, 13, 18)) -> Callable[[Fold], Fold]:
    """Makes a fold the rule of an operator. The Reduce operators all name their axes alike."""

    def register(fold: Fold) -> Fold:
        @lowers(op_type, versions)
        def rule(
            g: Graph,
            x: Tensor,
            given: Tensor | None = None,
            *,
            axes: Sequence[int] = (),
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            named = axes_of(given, axes) or ([] if noop_with_empty_axes else range(x.rank))
            folded = sorted({common.normalize_axis(axis, x.rank) for axis in named})
            result = _saturate(g, fold(g, x, folded), x.dtype)
            return result if keepdims else g.reshape(result, [s for a, s in enumerate(x.shape) if a not in folded])

        return fold

    return register


def _real(g: Graph, x: Tensor) -> Tensor:
    """The CPU provider accumulates integers in float64."""
    return x if x.dtype.kind == "f" else g.cast(x, F64)


def _saturate(g: Graph, x: Tensor, dtype: DType) -> Tensor:
    """The inverse of `_real`. It rounds towards zero, and NaN becomes the least integer."""
    if x.dtype == dtype:
        return x
    limits = np.iinfo(dtype)
    bounded = g.where(x > float(limits.min), x, float(limits.min))
    return g.where(x >= float(limits.max), limits.max, g.cast(bounded, dtype))


def _total(kind: Op, g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A sum or product. One of sizes stays symbolic, but then wraps where the CPU provider's would saturate."""
    if not axes or x.op is not ops.DIMS or x.content is None:
        return g.reduce(kind, _real(g, x) if axes else x, axes)
    result, limits = g.reduce(kind, x, axes), np.iinfo(x.dtype)
    exact = (np.sum if kind is ops.ADD else np.prod)(x.content, tuple(axes), keepdims=True)
    wrapped = [value for value, held in zip(exact.flat, g.sizes(result), strict=True) if value != held]
    fits = dims.all_of(*(dims.within(value, limits.min, limits.max) for value in wrapped))
    if not dims.estimate(fits):
        return g.reduce(kind, _real(g, x), axes)
    if x.dtype != I64 or g.checks_early(fits):  # The program's own checks are made in int64.
        g.check(fits, "its result overflows")
    return result


@_reduction("ReduceSum", versions=(1, 11, 13))
def reduce_sum(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    return _total(ops.ADD, g, x, axes)


@_reduction("ReduceProd")
def reduce_prod(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    return _total(ops.MUL, g, x, axes)


@_reduction("ReduceMean")
def reduce_mean(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    count = dims.product(x.shape[axis] for axis in axes)
    results = dims.product(size for axis, size in enumerate(x.shape) if axis not in axes)
    if expect(g, dims.any_of(dims.less(0, count), dims.equal(results, 0))):
        return common.mean(g, _real(g, x), axes)
    return g.reduce(ops.ADD, _real(g, x), axes) / dims.maximum(count, 1)  # the CPU provider's mean of nothing is 0


@_reduction("ReduceL1")
def reduce_l1(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    return g.reduce(ops.ADD, abs(_real(g, x)), axes)


@_reduction("ReduceSumSquare")
def reduce_sum_square(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    x = _real(g, x)
    return g.reduce(ops.ADD, x * x, axes)


@_reduction("ReduceL2")
def reduce_l2(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    return g.apply(ops.SQRT, reduce_sum_square(g, x, axes))


@_reduction("ReduceLogSum", versions=(1, 11, 13, 18, 28))
def reduce_log_sum(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    return g.apply(ops.LOG, g.reduce(ops.ADD, _real(g, x), axes))


@_reduction("ReduceLogSumExp", versions=(1, 11, 13, 18, 28))
def reduce_log_sum_exp(g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = g.reduce(ops.MAX, x, axes)
    if x.dtype.kind == "f":
        peak = g.where(abs(peak) < np.inf, peak, 0)
        terms = g.apply(ops.EXP, x - peak)
    else:
        terms = g.cast(g.equal(x, peak), F64)  # the CPU provider rounds each power down to an integer
    return g.apply(ops.LOG, g.reduce(ops.ADD, terms, axes)) + _real(g, peak)


def extreme(kind: Op, g: Graph, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The min or max, as found by comparing each element with the best so far: only a leading NaN counts."""
    if x.dtype == BOOL:
        count = dims.product(x.shape[axis] for axis in axes)
        g.check(dims.less(0, count), "it folds an empty axis of bools, in shape {}", x.shape)
    if x.dtype.kind != "f" or all(x.shape[axis] == 1 for axis in axes):
        return g.reduce(kind, x, axes)
    first = x
    for axis in axes:
        first = g.slice(first, axis, 0, 1 if expect(g, dims.less(0, x.shape[axis])) else dims.minimum(x.shape[axis], 1))
    numbers = g.where(g.equal(x, x), x, g.constant(identity_of(kind, x.dtype)))
    return g.apply(kind, g.reduce(kind, first, axes), g.reduce(kind, numbers, axes))


_reduction("ReduceMax", versions=(1, 11, 12, 13, 18, 20))(partial(extreme, ops.MAX))
_reduction("ReduceMin", versions=(1, 11, 12, 13, 18, 20))(partial(extreme, ops.MIN))


@lowers("CumSum", versions=(11, 14))
def cumulative_sum(g: Graph, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _along_given_axis(g, x, axis, lambda chosen: _accumulate(g, ops.ADD, x, chosen, exclusive, reverse))


@lowers("CumProd", versions=(26,))
def cumulative_product(g: Graph, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _along_given_axis(g, x, axis, lambda chosen: _accumulate(g, ops.MUL, x, chosen, exclusive, reverse))


def _along_given_axis(g: Graph, x: Tensor, axis: Tensor, build: Callable[[int], Tensor]) -> Tensor:
    """An axis that comes from data picks a branch."""
    require(x.rank > 0, "its input is a scalar")
    [given] = g.sizes(single(g, axis, "the axis"))
    inside = dims.all_of(dims.at_most(-x.rank, given), dims.less(given, x.rank))
    g.check(inside, "axis {} is out of range for rank {}", given, x.rank)

    def from_axis(first: int) -> list[Tensor]:
        is_chosen = 1 if first == x.rank - 1 else dims.equal(given % x.rank, first)
        return flow.branch(g, is_chosen, lambda: [build(first)], lambda: from_axis(first + 1))

    return from_axis(0)[0]


def _accumulate(g: Graph, kind: Op, x: Tensor, axis: int, exclusive: int, reverse: int) -> Tensor:
    if reverse:
        return flip(g, _accumulate(g, kind, flip(g, x, axis), axis, exclusive, reverse=0), axis)
    if exclusive:
        none = (0,) * x.rank
        shifted = g.pad(x, replaced(none, axis, 1), none, g.constant(identity_of(kind, x.dtype)))
        x = g.slice(shifted, axis, 0, x.shape[axis])
    return g.scan(kind, x, axis)
