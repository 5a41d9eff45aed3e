"""Operators that make a tensor from a few numbers."""

from __future__ import annotations

import numpy as np

from ortkiln.graph import dims, ops, storage
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import F32, F64, I64, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.graph.folding import known_sizes
from ortkiln.graph.source import TensorData
from ortkiln.operators import common
from ortkiln.operators.arguments import expect, expect_nonnegative, single, vector_of
from ortkiln.operators.rule import Family, Node

lowers = Family()


@lowers("ConstantOfShape", versions=(9, 20, 21, 23, 24, 25))
def constant_of_shape(g: Graph, shape: Tensor, *, value: TensorData | None = None) -> Tensor:
    fill = g.constant(0, F32) if value is None else single(g, storage.constant(g, value), "the value")
    return g.full(vector_of(g, shape, "the shape"), fill, fill.dtype)


@lowers("Range", versions=(11, 27))
def arange(g: Graph, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    require(stash_type == 1, f"stash_type is {stash_type}; it must be float32")
    start, limit, delta = (single(g, x, "a bound or the step") for x in (start, limit, delta))
    if start.dtype.kind != "f":
        [first], [stop], [step] = (g.sizes(x) for x in (start, limit, delta))
        return g.cast(_integer_range(g, first, stop, step), start.dtype)
    whole = [number for x in (start, limit, delta) if (number := _whole_number(g, x)) is not None]
    if len(whole) == 3:
        return g.cast(_integer_range(g, *whole), start.dtype)
    return _float_range(g, start, limit, delta)


def _integer_range(g: Graph, first: Dim, stop: Dim, step: Dim) -> Tensor:
    g.check(1 - dims.equal(step, 0), "the step is 0")
    span = dims.select(dims.less(step, 0), first - stop, stop - first)
    if not expect_nonnegative(g, span):
        span = dims.maximum(span, 0)
    offsets = g.iota(dims.ceil_div(span, dims.absolute(step))) * step
    return offsets if first == 0 else offsets + first


def _whole_number(g: Graph, x: Tensor) -> Dim | None:
    """A float scalar as a size, if it is one that is small enough for sums to be exact."""
    exact = 2 ** (np.finfo(x.dtype).nmant + 1)
    if (value := scalar_value(x)) is not None:
        return int(value) if value.is_integer() and abs(value) <= exact else None
    while x.op is ops.RESHAPE:
        x = x.args[0]
    if x.op is ops.CAST and (known := known_sizes(x.args[0])) is not None:
        size: Dim = known.item()
        if expect(g, dims.at_most(dims.absolute(size), exact)):
            return size
    return None


def _float_range(g: Graph, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    g.verify(g.equal(delta, 0), "the step is 0")
    steps = g.apply(ops.CEIL, (g.cast(limit, F64) - g.cast(start, F64)) / g.cast(delta, F64))
    valid = abs(steps) <= dims.MAX_SIZE
    g.verify(~valid, "the number of elements is not finite, or too large")
    [count] = g.sizes(g.cast(g.where(valid & (steps > 0), steps, 0), I64), 0, dims.MAX_SIZE)
    # The CPU provider adds the step again and again, and the rounding errors grow beyond those of a product.
    return g.scan(ops.ADD, g.where(g.equal(g.iota(count), 0), start, delta), 0)


@lowers("EyeLike", versions=(9, 22))
def eye_like(g: Graph, x: Tensor, *, node: Node, k: int = 0, dtype: int | None = None) -> Tensor:
    require(x.rank == 2, f"its input has rank {x.rank}; it must be 2")
    diagonal = g.iota(x.shape[1], 1, 2) - g.iota(x.shape[0], 0, 2)
    return g.cast(g.equal(diagonal, k), storage.compute_type(node.output_types[0]))


@lowers("OneHot", versions=(9, 11, 28))
def one_hot(g: Graph, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis = common.normalize_axis(axis, indices.rank + 1)
    [count] = g.sizes(g.cast(single(g, depth, "the depth"), I64))
    g.check(dims.less(0, count), "the depth is {}; it must be positive", count)
    values = g.with_shape(values, [2])
    off, on = (g.slice(values, 0, position, 1) for position in (0, 1))
    index = common.unsqueeze(g, g.cast(indices, I64), axis)
    return g.where(g.equal(g.where(index < 0, index + count, index), g.iota(count, axis, index.rank)), on, off)
