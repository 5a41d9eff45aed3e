"""Operators that add borders to a tensor, cut them off, or blank a part of it."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import Operand, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common, windows
from ortkiln.operators.arguments import axes_of, bounded, distinct_axes, expect, expect_nonnegative, single, vector_of
from ortkiln.operators.rule import MICROSOFT, Family

lowers = Family()

_MANY_CHANNELS = 8  # enough to fill a vector


@lowers("Pad", versions=(2,))
def pad_by_attributes(
    g: Graph, x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return _pad(g, x, range(x.rank), pads, mode, value)


@lowers("Pad", versions=(11, 13, 18, 19, 21, 23, 24, 25))
def pad_by_inputs(
    g: Graph,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    padded = range(x.rank) if axes is None else distinct_axes(axes_of(axes), x.rank)
    fill = 0 if value is None else single(g, value, "the value")
    return _pad(g, x, padded, vector_of(g, pads, "the pads"), mode, fill)


def _pad(g: Graph, x: Tensor, axes: Sequence[int], pads: Sequence[Dim], mode: str, fill: Operand) -> Tensor:
    require(x.rank > 0, "it pads a scalar")
    require(mode in ("constant", "edge", "reflect", "wrap"), f"the mode {mode!r} is unknown")
    require(len(pads) == 2 * len(axes), f"it has {len(pads)} pads for {len(axes)} axes")
    lows: list[Dim] = [0] * x.rank
    highs: list[Dim] = [0] * x.rank
    for axis, low, high in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        x, lows[axis], highs[axis] = _crop(g, x, axis, bounded(g, low), bounded(g, high))
    if mode == "constant":
        return g.pad(x, lows, highs, fill)
    is_empty = dims.equal(x.size, 0)
    padded = [axis for axis in reversed(range(x.rank)) if (lows[axis], highs[axis]) != (0, 0)]
    channels = x.shape[1] if padded and min(padded) > 1 else 0
    if isinstance(channels, int) and channels >= _MANY_CHANNELS:
        # These are a network's features, which will lie with their channels last.
        places = {axis: _sources(g, x.shape[axis], lows[axis], highs[axis], mode, is_empty) for axis in padded}
        return windows.take_pixels(g, x, places)
    for axis in padded:
        x = _extend(g, x, axis, lows[axis], highs[axis], mode, is_empty)
    return x


def _crop(g: Graph, x: Tensor, axis: int, low: Dim, high: Dim) -> tuple[Tensor, Dim, Dim]:
    """Cuts off what negative pads ask for. Returns the rest, and what is left to add before and after it."""
    size = x.shape[axis]
    total = low + size + high
    g.check(dims.at_most(0, total), "pads {} and {} leave less than nothing of size {}", low, high, size)
    before, after = (0 if expect_nonnegative(g, pad) else dims.maximum(-pad, 0) for pad in (low, high))
    kept = size - before - after
    if expect_nonnegative(g, kept):
        return g.slice(x, axis, before, kept), low + before, high + after
    kept, low = dims.maximum(kept, 0), dims.clamp(low, 0, total)
    return g.slice(x, axis, before, kept), low, total - kept - low


def _extend(g: Graph, x: Tensor, axis: int, low: Dim, high: Dim, mode: str, is_empty: Dim) -> Tensor:
    """Pads one axis with its own elements."""
    size = x.shape[axis]
    if expect(g, _is_one_piece(size, dims.maximum(low, high), mode)):
        if mode == "edge":
            before = g.broadcast(g.slice(x, axis, 0, 1), replaced(x.shape, axis, low))
            after = g.broadcast(g.slice(x, axis, size - 1, 1), replaced(x.shape, axis, high))
        elif mode == "reflect":
            before, after = g.slice(x, axis, low, low, -1), g.slice(x, axis, size - 2, high, -1)
        else:
            before, after = g.slice(x, axis, size - low, low), g.slice(x, axis, 0, high)
        return g.concat([before, x, after], axis)
    return common.take(g, x, _sources(g, size, low, high, mode, is_empty), axis)


def _is_one_piece(size: Dim, amount: Dim, mode: str) -> Dim:
    return {"edge": dims.less(0, size), "reflect": dims.less(amount, size), "wrap": dims.at_most(amount, size)}[mode]


def _sources(g: Graph, size: Dim, low: Dim, high: Dim, mode: str, is_empty: Dim) -> Tensor:
    """Where each element of a padded axis comes from."""
    widest = dims.maximum(low, high)
    within_reach = dims.any_of(_is_one_piece(size, widest, mode), is_empty) if mode == "reflect" else 1
    possible = dims.any_of(dims.equal(widest, 0), dims.all_of(dims.less(0, size), within_reach))
    g.check(possible, f"cannot pad size {{}} by {{}} and {{}} in {mode} mode", size, low, high)
    index = g.iota(low + size + high) - low  # `take` clamps it, which is all that the edge mode needs
    if mode == "reflect":
        index = g.minimum(abs(index), 2 * (size - 1) - index)
    elif mode == "wrap":
        index = g.apply(ops.REM, index + low * size, size)
    return index


@lowers("CenterCropPad", versions=(18,))
def center_crop_pad(g: Graph, x: Tensor, shape: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    changed, sizes = distinct_axes(axes or range(x.rank), x.rank), vector_of(g, shape, "the shape")
    require(len(sizes) == len(changed), f"it has {len(sizes)} sizes for {len(changed)} axes")
    for axis, size in zip(changed, sizes, strict=True):
        kept, none = dims.minimum(size, x.shape[axis]), (0,) * x.rank
        low = (size - kept) // 2
        x = g.slice(x, axis, (x.shape[axis] - kept) // 2, kept)
        x = g.pad(x, replaced(none, axis, low), replaced(none, axis, size - kept - low))
    return x


@lowers("Trilu", versions=(1,), domain=MICROSOFT)
@lowers("Trilu", versions=(14,))
def trilu(g: Graph, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require(x.rank >= 2, f"its input has rank {x.rank}; it must be at least 2")
    diagonal = g.iota(x.shape[-1], 1, 2) - g.iota(x.shape[-2], 0, 2)
    limit = 0 if k is None else single(g, k, "k")
    return g.where(diagonal >= limit if upper else diagonal <= limit, x, 0)
