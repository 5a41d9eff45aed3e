"""Operators that take evenly spaced parts of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common
from ortkiln.operators.arguments import axes_of, bounded, distinct_axes, expect, expect_nonnegative, vector_of
from ortkiln.operators.rule import Family, Node

lowers = Family()

# A constant position this near an end nearly always lies inside a dynamic axis, and one this far nearly never.
# Those between are often limits, such as the length of a sliding window.
_NEAR, _FAR = 4, 2**24
_OPEN_ENDS = (2**31 - 1, dims.INT64_MAX)  # to the CPU provider these mean "all the way", also backwards


@lowers("Slice", versions=(1,))
def slice_by_attributes(
    g: Graph, x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()
) -> Tensor:
    return _slice(g, x, starts, ends, axes, ())


@lowers("Slice", versions=(10, 11, 13))
def slice_by_inputs(
    g: Graph, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    strides = [] if steps is None else vector_of(g, steps, "the steps")
    return _slice(g, x, vector_of(g, starts, "the starts"), vector_of(g, ends, "the ends"), axes_of(axes), strides)


def _slice(
    g: Graph, x: Tensor, starts: Sequence[Dim], ends: Sequence[Dim], axes: Sequence[int], steps: Sequence[Dim]
) -> Tensor:
    require(x.rank > 0, "it slices a scalar")
    axes, steps = distinct_axes(axes or range(len(starts)), x.rank), steps or [1] * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "its starts, ends, axes and steps differ in number")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _slice_axis(g, x, axis, start, end, bounded(g, step))
    return x


def _slice_axis(g: Graph, x: Tensor, axis: int, start: Dim, end: Dim, step: Dim) -> Tensor:
    size = x.shape[axis]
    g.check(1 - dims.equal(step, 0), "a step is 0")
    backwards = 0 if expect(g, dims.less(0, step)) else dims.less(step, 0)
    is_open = dims.any_of(*(dims.equal(end, marker) for marker in _OPEN_ENDS))
    if expect(g, 1 - is_open):
        is_open = 0
    first = _position(g, start, size, 0, size - backwards)
    stop = dims.select(backwards, -1, size)
    if is_open != 1:
        stop = dims.select(is_open, stop, _position(g, end, size, -backwards, size))
    span = dims.select(backwards, first - stop, stop - first)
    is_clamped = any(atom.kind in ("min", "max", "select") for atom in dims.atoms_of(span))
    if is_clamped or not expect_nonnegative(g, span):
        span = dims.maximum(span, 0)
    count = dims.ceil_div(span, dims.select(backwards, -step, step))
    if count == 0:
        return g.slice(x, axis, 0, 0)
    return g.slice(x, axis, first, count, 1 if count == 1 else step)


def _position(g: Graph, index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """An index, counted from the end if it is negative, and clamped to `low..high`. An empty range gives `high`."""
    index = bounded(g, index)
    if isinstance(index, int) and abs(index) >= _FAR and expect(g, dims.less(size, abs(index))):
        return high if index > 0 else dims.minimum(low, high)
    if isinstance(index, dims.Poly) and dims.bounds(index)[1] <= 0 and expect(g, dims.less(index, 0)):
        place = index + size
    else:
        place = from_start(g, index, size)
    is_likely_inside = isinstance(index, dims.Poly) or abs(index) <= _NEAR
    if isinstance(high, int) and isinstance(place, dims.Poly) and dims.bounds(place)[0] >= high:
        return high  # it is at the end at least, so only one value of it would lie inside
    if is_likely_inside and expect(g, dims.all_of(dims.at_most(low, place), dims.at_most(place, high))):
        return place
    return dims.clamp(place, low, high)


def flip(g: Graph, x: Tensor, axis: int) -> Tensor:
    return g.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def from_start(g: Graph, index: Dim, size: Dim) -> Dim:
    """An index that counts from the end if it is negative, as one that does not."""
    if expect_nonnegative(g, index):
        return index
    return dims.select(dims.less(index, 0), index + size, index)


@lowers("Split", versions=(2, 11, 13, 18))
def split_axis(
    g: Graph,
    x: Tensor,
    given: Tensor | None = None,
    *,
    node: Node,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int | None = None,
) -> list[Tensor]:
    axis = common.normalize_axis(axis, x.rank)
    size, count = x.shape[axis], len(node.source.outputs)
    lengths: list[Dim] = list(split) if given is None else vector_of(g, given, "the lengths")
    if num_outputs is not None:
        require(given is None, "it has both lengths and num_outputs")
        require(num_outputs == count, f"num_outputs is {num_outputs}, but it has {count} outputs")
        lengths = _nearly_equal_lengths(g, size, count)
    elif not lengths:
        lengths = [size // count] * count
    require(len(lengths) == count, f"it has {len(lengths)} lengths for {count} outputs")
    g.check(dims.equal(dims.total(lengths), size), "cannot split size {} into {}", size, tuple(lengths))
    return [g.slice(x, axis, dims.total(lengths[:at]), length) for at, length in enumerate(lengths)]


def _nearly_equal_lengths(g: Graph, size: Dim, count: int) -> list[Dim]:
    """Only the last part may be shorter."""
    length = dims.ceil_div(size, count)
    last = size - length * (count - 1)
    g.check(dims.at_most(0, last), "cannot split size {} into {} parts", size, count)
    return [*[length] * (count - 1), last]
