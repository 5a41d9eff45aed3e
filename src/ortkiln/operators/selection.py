"""Operators that choose elements by their values."""

from __future__ import annotations

import numpy as np

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph, replaced, scalar_value
from ortkiln.graph.core import BOOL, I64, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.graph.op import Op
from ortkiln.operators import common
from ortkiln.operators.arguments import single, spanning_indices
from ortkiln.operators.reductions import extreme
from ortkiln.operators.rule import Family

lowers = Family()

_MOST_SORT_KEYS = 16  # Unique sorts once for each element of a slice


@lowers("ArgMax", versions=(1, 11, 12, 13))
def arg_max(g: Graph, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _arg_extreme(g, ops.MAX, x, axis, keepdims, select_last_index)


@lowers("ArgMin", versions=(1, 11, 12, 13))
def arg_min(g: Graph, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _arg_extreme(g, ops.MIN, x, axis, keepdims, select_last_index)


def _arg_extreme(g: Graph, kind: Op, x: Tensor, axis: int, keepdims: int, last: int) -> Tensor:
    axis = common.normalize_axis(axis, x.rank)
    size, others = x.shape[axis], x.shape[:axis] + x.shape[axis + 1 :]
    possible = dims.any_of(dims.less(0, size), dims.equal(dims.product(others), 0))
    g.check(possible, "it searches an empty axis of shape {}", x.shape)
    if last:
        is_best = g.equal(x, extreme(kind, g, x, [axis]))
        index = g.reduce(ops.MAX, g.where(is_best, g.iota(size, axis, x.rank), 0), [axis])
    else:
        index = _first_extreme(g, kind, x, axis)
        index = g.where(index < size, index, 0)
    return index if keepdims else g.reshape(index, others)


def _first_extreme(g: Graph, kind: Op, x: Tensor, axis: int) -> Tensor:
    """Where the min or max first occurs. After a leading NaN that is past the end."""
    size = x.shape[axis]
    is_best = g.equal(x, extreme(kind, g, x, [axis]))
    return g.reduce(ops.MIN, g.where(is_best, g.iota(size, axis, x.rank), size), [axis])


@lowers("Hardmax", versions=(13,))
def hardmax(g: Graph, x: Tensor, *, axis: int = -1) -> Tensor:
    return _mark_first_max(g, x, common.normalize_axis(axis, x.rank))


def _mark_first_max(g: Graph, x: Tensor, axis: int) -> Tensor:
    return g.cast(g.equal(g.iota(x.shape[axis], axis, x.rank), _first_extreme(g, ops.MAX, x, axis)), x.dtype)


@lowers("Hardmax", versions=(1, 11))
def hardmax_of_trailing_axes(g: Graph, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = common.normalize_axis(axis, x.rank)
    rows = g.reshape(x, [*x.shape[:axis], dims.product(x.shape[axis:])])
    return g.reshape(_mark_first_max(g, rows, axis), x.shape)


@lowers("TopK", versions=(1,))
def top_k_by_attribute(g: Graph, x: Tensor, *, k: int, axis: int = -1) -> list[Tensor]:
    return _top(g, x, k, axis, largest=True)


@lowers("TopK", versions=(10, 11, 24))
def top_k(g: Graph, x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    [count] = g.sizes(single(g, k, "k"))
    require(sorted or count in (0, 1), "sorted is 0, so the order is that of the CPU provider's heap; it must be 1")
    return _top(g, x, count, axis, largest=bool(largest))


def _top(g: Graph, x: Tensor, count: Dim, axis: int, *, largest: bool) -> list[Tensor]:
    axis = common.normalize_axis(axis, x.rank)
    order = g.argsort(g.move_axis(x, axis, -1), count, descending=largest)
    places = spanning_indices(g, replaced(x.shape, axis, count))
    places[axis] = g.move_axis(order, -1, axis)
    return [g.gather(x, places), places[axis]]


def _true_positions(g: Graph, mask: Tensor) -> Tensor:
    """The indices of a bool vector's true elements."""
    if scalar_value(mask):  # old exporters spell a range as the NonZero of ones
        return g.iota(mask.size)
    ones = g.cast(mask, I64)
    [count] = g.sizes(g.reduce(ops.ADD, ones, [0]), 0, dims.MAX_SIZE)
    slots = g.where(mask, g.scan(ops.ADD, ones, 0) - 1, -1)
    return g.scatter(g.full([count], 0, I64), [slots], g.iota(mask.size))


@lowers("NonZero", versions=(9, 13))
def non_zero(g: Graph, x: Tensor) -> Tensor:
    flat = common.unsqueeze(g, _true_positions(g, g.reshape(g.cast(x, BOOL), [x.size])), 0)
    if x.rank < 2:
        return flat
    rows = [g.apply(ops.REM, flat / stride, size) for size, stride in zip(x.shape, dims.strides(x.shape), strict=True)]
    return g.concat(rows, 0)


@lowers("Compress", versions=(9, 11, 28))
def compress(g: Graph, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require(condition.rank == 1, f"the condition has rank {condition.rank}; it must be 1")
    if axis is None:
        x, axis = g.reshape(x, [x.size]), 0
    axis = common.normalize_axis(axis, x.rank)
    mask = g.slice(condition, 0, 0, dims.minimum(condition.size, x.shape[axis]))
    return common.take(g, x, _true_positions(g, mask), axis)


@lowers("Unique", versions=(11, 28))
def unique(g: Graph, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    if axis is None:
        x, axis = g.reshape(x, [x.size]), 0
    axis = common.normalize_axis(axis, x.rank)
    length = x.shape[axis]
    order, is_new = _sorted_runs(g, _sort_keys(g, g.move_axis(x, axis, 0)))
    firsts = common.take(g, order, _true_positions(g, is_new), 0)
    groups = g.scan(ops.ADD, g.cast(is_new, I64), 0) - 1
    inverse = g.scatter(g.full([length], 0, I64), [order], groups)
    zeros = g.full(firsts.shape, 0, I64)
    if not sorted:
        by_appearance = g.argsort(firsts, firsts.size)
        inverse = common.take(g, g.scatter(zeros, [by_appearance], g.iota(firsts.size)), inverse, 0)
        firsts = common.take(g, firsts, by_appearance, 0)
    counts = g.scatter(zeros, [inverse], g.full([length], 1, I64), ops.ADD)
    return [common.take(g, x, firsts, axis), firsts, inverse, counts]


def _sort_keys(g: Graph, x: Tensor) -> list[Tensor]:
    """Vectors without NaN by which the slices of the first axis compare, the most significant first."""
    length, width = x.shape[0], common.static(dims.product(x.shape[1:]), "the size of a slice")
    require(0 < width <= _MOST_SORT_KEYS, f"it compares slices of {width} elements; the limit is {_MOST_SORT_KEYS}")
    x = g.reshape(x, [length, width])
    if x.dtype.kind == "f" and width == 1:
        # In the CPU provider's search tree a NaN equals the least value so far, and everything equals a leading NaN.
        is_number = g.equal(x, x)
        least = g.scan(ops.MIN, g.where(is_number, x, np.inf), 0)
        leads = g.reduce(ops.MIN, g.slice(is_number, 0, 0, dims.minimum(length, 1)), [0])
        x = g.where(leads, g.where(is_number, x, least), 0)
    elif x.dtype.kind == "f":
        [all_numbers] = g.sizes(g.reduce(ops.MIN, g.equal(x, x), [0, 1]))
        require(g.assume(all_numbers), "it compares slices that may hold NaN, which have no order")
    return [g.reshape(g.slice(x, 1, column, 1), [length]) for column in range(width)]


def _sorted_runs(g: Graph, keys: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The stable order by these keys, and where in it a run of equal ones begins."""
    length = keys[0].size
    order = g.argsort(keys[-1], length)
    for key in reversed(keys[:-1]):
        order = common.take(g, order, g.argsort(common.take(g, key, order, 0), length), 0)
    previous = common.take(g, order, g.iota(length) - 1, 0)
    is_new = g.equal(g.iota(length), 0)
    for key in keys:
        is_new = is_new | ~g.equal(common.take(g, key, order, 0), common.take(g, key, previous, 0))
    return order, is_new
