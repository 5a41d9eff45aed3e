"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import BOOL, F32, I32, I64, Declined, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common, interpolation, resize_axes, windows
from ortkiln.operators.interpolation import Tap, add_up
from ortkiln.operators.resize_axes import ResizeAxis
from ortkiln.operators.rule import Family

lowers = Family()

_MANY_CHANNELS = 8  # enough to fill a vector
_TIE = 1e-6  # the CPU provider takes a coordinate this close to a half for a tie
_FIXED_ONE = 1 << 10  # the CPU provider's weights for 8-bit images with their channels last


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str = "asymmetric"
    rounding: str | None = None  # before opset 11 it depends on the scale
    antialias: bool = False
    exclude_outside: bool = False
    cubic_a: float = -0.75
    outside: float = 0.0
    filtered: bool = False  # through the antialiasing filter, though that does not widen


@lowers("Upsample", versions=(7,))
def upsample_7(g: Graph, x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return upsample(g, x, g.constant(scales, F32), mode=mode)


@lowers("Upsample", versions=(9,))
def upsample(g: Graph, x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    require(x.rank > 0, "it resizes a scalar")
    return _resample(g, x, resize_axes.by_scales(g, x.shape, scales, only_up=True), _Method(mode))


@lowers("Resize", versions=(10,))
def resize_10(g: Graph, x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    require(x.rank > 0, "it resizes a scalar")
    return _resample(g, x, resize_axes.by_scales(g, x.shape, scales), _Method(mode))


@lowers("Resize", versions=(11, 13, 18, 19))
def resize(
    g: Graph,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    require(x.rank > 0, "it resizes a scalar")
    require(not antialias or mode != "nearest", "antialias needs mode 'linear' or 'cubic', not 'nearest'")
    require(not exclude_outside or antialias or mode == "cubic", "exclude_outside needs mode 'cubic' or antialias")
    chosen = [common.normalize_axis(axis, x.rank) for axis in axes or range(x.rank)]
    require(len(set(chosen)) == len(chosen), f"axes {chosen} repeat")
    shape = [x.shape[axis] for axis in chosen]
    if sizes is not None and sizes.size != 0:
        g.check(dims.equal(0 if scales is None else scales.size, 0), "it has both scales and sizes")
        planned = resize_axes.by_sizes(g, shape, sizes, keep_aspect_ratio_policy)
    elif scales is not None:
        planned = resize_axes.by_scales(g, shape, scales)
    else:
        raise Declined("it has neither scales nor sizes")
    if coordinate_transformation_mode == "tf_crop_and_resize":
        if roi is None or roi.dtype != F32:
            raise Declined("tf_crop_and_resize needs a float32 roi")
        edges = resize_axes.elements(g, roi, 2 * len(chosen), "roi")
        planned = [replace(axis, crop=(edges[i], edges[i + len(chosen)])) for i, axis in enumerate(planned)]
    by_position = dict(zip(chosen, planned, strict=True))
    every = [by_position.get(position) or resize_axes.unchanged(g, size) for position, size in enumerate(x.shape)]
    method = _Method(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        bool(antialias),
        bool(exclude_outside),
        cubic_coeff_a,
        extrapolation_value,
    )
    return _resample(g, x, every, method)


def _resample(g: Graph, x: Tensor, axes: Sequence[ResizeAxis], method: _Method) -> Tensor:
    _check_scaled_axes(g, axes, method.mode)
    if x.dtype.kind != "f" and method.mode != "nearest":
        exact = method.mode == "linear" and not method.antialias and x.rank in (2, 4)
        require(exact, f"on {x.dtype} it supports only nearest, and bilinear without antialias")
    # Batch and channels nearly always stay, even where that shows only at run time.
    leading = 0 if x.rank < 4 else 1 if x.rank == 4 and axes[3].unscaled == 1 else 2
    kept = [position < leading and g.assume(axis.unscaled) for position, axis in enumerate(axes)]
    scaled = {position: axis for position, axis in enumerate(axes) if axis.unscaled != 1 and not kept[position]}
    # The CPU provider copies an input whose shape stays, whatever the scales.
    same_shape = dims.all_of(*(dims.equal(axis.size, axis.length) for axis in scaled.values()))
    if same_shape == 1:
        return x
    # Its cubic kernel for images with their channels last does that for each axis.
    separately = 1 - axes[1].unscaled if method.mode == "cubic" and x.rank == 4 and 1 in scaled else 0
    for position, axis in scaled.items():
        copied = dims.any_of(same_shape, dims.all_of(separately, dims.equal(axis.size, axis.length)))
        scaled[position] = replace(axis, scale=g.where(g.tensor(copied, BOOL), 1, axis.scale))

    if method.coordinates == "tf_crop_and_resize" and x.rank == 4 and 1 in scaled:
        plain = method.mode != "cubic" and not method.antialias
        require(plain, "tf_crop_and_resize with cubic or antialias needs an image with its channels first")
    method = replace(method, filtered=separately != 0 and g.assume(separately))
    if x.dtype.kind != "f" and method.mode == "linear":
        return _extrapolate(g, _integer_bilinear(g, x, axes, scaled, method), scaled, method)
    if x.rank < 3 or scaled.keys() & {0, 1} or dims.estimate(x.shape[1]) < _MANY_CHANNELS:
        return _each_axis(g, x, scaled, method)
    shifted = {position - 1: axis for position, axis in scaled.items()}
    return g.move_axis(_each_axis(g, g.move_axis(x, 1, -1), shifted, method), -1, 1)


def _check_scaled_axes(g: Graph, axes: Sequence[ResizeAxis], mode: str) -> None:
    """The CPU provider interpolates only images and volumes."""
    require(mode in ("nearest", "linear", "cubic"), f"mode {mode!r} is not supported")
    ranks = {"linear": (2, 3, 4, 5), "cubic": (2, 4)}.get(mode, (len(axes),))
    require(len(axes) in ranks, f"its input has rank {len(axes)}; mode {mode!r} needs one of {list(ranks)}")
    if mode != "nearest" and len(axes) > 3:
        channels = dims.any_of(axes[1].unscaled, axes[3].unscaled if len(axes) == 4 else 0)
        g.check(dims.all_of(axes[0].unscaled, channels), f"mode {mode!r} cannot scale the batch or the channels")


def _each_axis(g: Graph, x: Tensor, axes: Mapping[int, ResizeAxis], method: _Method) -> Tensor:
    if method.mode == "nearest" and x.rank - 1 not in axes:  # Whole vectors are copied, so one pass is quickest.
        sources = {at: resize_axes.source_coordinates(g, axis, method.coordinates) for at, axis in axes.items()}
        places = {at: _nearest(g, source, axes[at], method.rounding) for at, source in sources.items()}
        return _extrapolate(g, windows.take_pixels(g, x, places), axes, method)
    for position, axis in sorted(axes.items(), reverse=True):
        source = resize_axes.source_coordinates(g, axis, method.coordinates)
        if method.mode == "nearest":
            x = common.take(g, x, _nearest(g, source, axis, method.rounding), position)
        elif method.antialias or method.filtered:
            x = _filter(g, x, position, source, axis, method)
        else:
            taps = _linear_taps(g, source, axis) if method.mode == "linear" else _cubic_taps(g, source, axis, method)
            x = add_up([_weighted(g, x, position, axis, tap) for tap in taps])
    return _extrapolate(g, x, axes, method)


def _weighted(g: Graph, x: Tensor, position: int, axis: ResizeAxis, tap: Tap) -> Tensor:
    # On an axis that turns out unscaled, a neighbour's NaN must not come in with weight 0.
    place = g.where(g.equal(axis.scale, 1), g.iota(axis.length), tap.place)
    return common.take(g, x, place, position) * g.cast(common.along(g, tap.weight, position, x.rank), x.dtype)


def _extrapolate(g: Graph, y: Tensor, axes: Mapping[int, ResizeAxis], method: _Method) -> Tensor:
    if method.coordinates != "tf_crop_and_resize":
        return y
    fill = g.cast(g.constant(method.outside, F32), y.dtype)
    for position, axis in axes.items():
        source = common.along(g, resize_axes.source_coordinates(g, axis, method.coordinates), position, y.rank)
        y = g.where((source < 0) | (source > axis.size - 1), fill, y)
    return y


def _nearest(g: Graph, source: Tensor, axis: ResizeAxis, rounding: str | None) -> Tensor:
    match rounding:
        case None:
            whole = g.where(axis.scale < 1, g.apply(ops.CEIL, source), source)
        case "floor" | "ceil":
            whole = g.apply(ops.FLOOR if rounding == "floor" else ops.CEIL, source)
        case "round_prefer_ceil" | "round_prefer_floor":
            below = g.apply(ops.FLOOR, source)
            excess = source - below - 0.5
            up = excess >= -_TIE if rounding == "round_prefer_ceil" else excess > _TIE
            whole = g.where(up, below + 1, below)
        case _:
            raise Declined(f"nearest_mode {rounding!r} is not supported")
    return g.cast(whole, I64)


def _clamped(g: Graph, source: Tensor, axis: ResizeAxis) -> Tensor:
    return g.maximum(g.minimum(source, axis.size - 1), 0)


def _linear_taps(g: Graph, source: Tensor, axis: ResizeAxis, one: int = 1) -> list[Tap]:
    """With another `one` than 1, the weights are integers that add up to it."""
    source = _clamped(g, source, axis)
    before = g.cast(source, I64)
    after = g.minimum(before + 1, axis.size - 1)
    if one != 1:
        source = g.apply(ops.FLOOR, source * one)
    single = g.equal(before, after)
    return [
        Tap(place, g.where(single, one / 2, abs(source - g.cast(other * one, F32))))
        for place, other in ((before, after), (after, before))
    ]


def _cubic_taps(g: Graph, source: Tensor, axis: ResizeAxis, method: _Method) -> list[Tap]:
    whole = g.apply(ops.FLOOR, source)
    places = [g.cast(whole, I64) + offset for offset in range(-1, 3)]
    weights = interpolation.cubic_weights(source - whole, method.cubic_a)
    if method.exclude_outside:
        weights = [g.where((at >= 0) & (at < axis.size), w, 0) for at, w in zip(places, weights, strict=True)]
        total = add_up(weights)
        weights = [weight / total for weight in weights]
    return [Tap(place, weight) for place, weight in zip(places, weights, strict=True)]


def _integer_bilinear(
    g: Graph, x: Tensor, axes: Sequence[ResizeAxis], scaled: Mapping[int, ResizeAxis], method: _Method
) -> Tensor:
    """The result is truncated, so the four products are formed and added just as the CPU provider does it."""
    channels_last = x.rank == 4 and 1 in scaled
    known = not channels_last or g.assume(1 - axes[1].unscaled)
    require(known, f"on {x.dtype}, whether it scales axis 1 must be known in advance")
    rows = 1 if channels_last else x.rank - 2
    fixed = channels_last and x.dtype.itemsize == 1
    taps = []
    for position in (rows, rows + 1):
        axis = scaled.get(position) or resize_axes.unchanged(g, x.shape[position])
        source = resize_axes.source_coordinates(g, axis, method.coordinates)
        taps.append(_linear_taps(g, source, axis, _FIXED_ONE if fixed else 1))
    terms = []
    for row, column in itertools.product(*taps):
        values = common.take(g, common.take(g, x, row.place, rows), column.place, rows + 1)
        weights = [common.along(g, tap.weight, rows + i, x.rank) for i, tap in enumerate((row, column))]
        weight = g.cast(functools.reduce(operator.mul, weights), I32 if fixed else F32)
        terms.append(weight * g.cast(values, weight.dtype))
    return g.cast(add_up(terms) / (_FIXED_ONE**2 if fixed else 1), x.dtype)


def _filter(g: Graph, x: Tensor, position: int, source: Tensor, axis: ResizeAxis, method: _Method) -> Tensor:
    """Antialiasing: the kernel widens by as much as the axis shrinks."""
    radius = 1 if method.mode == "linear" else 2
    stretch = g.maximum(1 / axis.scale, 1) if method.antialias else g.constant(1, F32)
    center, support = common.unsqueeze(g, source + 0.5, 1), stretch * radius
    first, end = (g.cast(g.apply(ops.FLOOR, edge + 0.5), I64) for edge in (center - support, center + support))
    places = first + g.iota(_most_taps(axis, support, radius))
    distance = abs((g.cast(places, F32) - center + 0.5) * (1 / stretch))
    if method.mode == "linear":
        weights = g.maximum(1 - distance, 0)
    else:
        # In the CPU provider's order, which decides whether a weight near a root is 0, and so what an infinity gives.
        tail = g.where(distance < 2, (((distance - 5) * distance + 8) * distance - 4) * method.cubic_a, 0)
        weights = g.where(distance < 1, interpolation.cubic_inner(distance, method.cubic_a), tail)
    weights = g.where(places < end, weights, 0)
    if not method.exclude_outside:
        # Taps outside add their weights to the edge's. Read one by one, an infinity there would meet both signs.
        for edge, outside in ((0, places < 0), (axis.size - 1, places >= axis.size)):
            moved = g.reduce(ops.ADD, g.where(outside, weights, 0), [1])
            weights = g.where(g.equal(places, edge), weights + moved, weights)
    used = (places < end) & (places >= 0) & (places < axis.size)
    # The CPU provider leaves an axis alone if its size stays.
    stays = g.tensor(dims.equal(axis.size, axis.length), BOOL)
    places = g.where(stays, g.iota(axis.length, 0, 2), places)
    used = g.where(stays, g.equal(g.iota(places.shape[1]), 0), used)
    weights = g.where(used, g.where(stays, 1, weights), 0)
    total = g.reduce(ops.ADD, weights, [1])
    weights = g.cast(weights / g.where(g.equal(total, 0), 1, total), x.dtype)

    shape = places.shape + (1,) * (x.rank - 1 - position)
    values = g.where(g.reshape(used, shape), common.take(g, x, places, position), 0)
    return g.reduce(ops.ADD, values * g.reshape(weights, shape), [position + 1], keepdims=False)


def _most_taps(axis: ResizeAxis, support: Tensor, radius: int) -> Dim:
    known = scalar_value(support)
    if known is not None and known <= dims.MAX_SIZE:
        return 2 * math.ceil(known) + 1
    # An output size is rounded by at most a half in favour of the scale.
    return 2 * dims.maximum(dims.ceil_div(2 * radius * axis.size, dims.maximum(2 * axis.length - 1, 1)), radius) + 3
