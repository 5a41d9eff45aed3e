"""Reads the small inputs that steer shape and indexing operators: axes, sizes and positions."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor, require
from ortkiln.graph.dims import Dim, Poly
from ortkiln.operators import common


def expect(g: Graph, condition: Dim) -> bool:
    """`Graph.assume`, for a condition on the inputs' shapes. What comes from data is too varied to bet on."""
    return g.is_early(condition) and g.assume(condition)


def expect_nonnegative(g: Graph, value: Dim) -> bool:
    """`expect` that a value is at least 0, unless it is one such as `-n`, which cannot be more."""
    return value == 0 or (dims.bounds(value)[1] > 0 and expect(g, dims.at_most(0, value)))


def axes_of(given: Tensor | None, attribute: Sequence[int] = ()) -> list[int]:
    """Axes from an input, or from the attribute that older opsets have instead."""
    if given is None:
        return list(attribute)
    return [] if given.size == 0 else common.constant_ints(given, "the list of axes")


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    normalized = [common.normalize_axis(axis, rank) for axis in axes]
    require(len(set(normalized)) == len(axes), f"axes {list(axes)} repeat")
    return normalized


def vector_of(g: Graph, vector: Tensor, what: str) -> list[Dim]:
    require(vector.rank == 1, f"{what} must have rank 1, not {vector.rank}")
    common.static(vector.size, f"the length of {what}")
    return g.sizes(vector)


def single(g: Graph, x: Tensor, what: str) -> Tensor:
    """The only element of a tensor, as a scalar."""
    g.check(dims.equal(x.size, 1), f"{what} has shape {{}}; it must be a single value", x.shape)
    return g.reshape(x, ())


def bounded(g: Graph, size: Dim) -> Dim:
    """Cuts a position or an amount down to just beyond any tensor's size, so that sums of them cannot overflow."""
    if isinstance(size, Poly) and g.is_early(size) and max(map(abs, size.terms.values())) <= dims.MAX_SIZE:
        return size
    return dims.clamp(size, -dims.MAX_SIZE - 1, dims.MAX_SIZE + 1)


def spanning_indices(g: Graph, shape: Sequence[Dim]) -> list[Tensor]:
    """For each axis, every element's own position on it."""
    return [g.iota(size, axis, len(shape)) for axis, size in enumerate(shape)]
