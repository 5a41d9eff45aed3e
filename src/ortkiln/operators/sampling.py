"""Operators that read an image at positions which come from data."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import F32, I64, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common, convolution, interpolation, windows
from ortkiln.operators.interpolation import Tap, add_up
from ortkiln.operators.rule import MICROSOFT, Family, Node

lowers = Family()

_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic", "nearest": "nearest"}
_FARTHEST = 2.0**62  # a coordinate beyond this has no int64 neighbours


def _linear_taps(g: Graph, coordinate: Tensor) -> list[Tap]:
    whole = g.apply(ops.FLOOR, coordinate)
    place = g.cast(whole, I64)
    return [Tap(place, whole + 1 - coordinate), Tap(place + 1, coordinate - whole)]


def _corners(taps: Sequence[Sequence[Tap]], read: Callable[[list[Tensor]], Tensor]) -> Iterator[Tensor]:
    """The weighted value at each combination of the axes' taps."""
    for corner in itertools.product(*taps):
        yield functools.reduce(operator.mul, [tap.weight for tap in corner]) * read([tap.place for tap in corner])


def _read(g: Graph, x: Tensor, batch: Tensor, places: Sequence[Tensor], channel: Tensor, *, zeros: bool) -> Tensor:
    """Elements of an image with its channels last. Outside it are `zeros`, or else the nearest elements."""
    values = g.gather(x, [batch, *places, channel])
    if not zeros:
        return values
    inside = [(place >= 0) & (place < size) for place, size in zip(places, x.shape[1:-1], strict=True)]
    return g.where(functools.reduce(operator.and_, inside), values, 0)


@lowers("GridSample", versions=(16,))
@lowers("GridSample", versions=(1,), domain=MICROSOFT)
def grid_sample_16(
    g: Graph, x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "bilinear", padding_mode: str = "zeros"
) -> Tensor:
    require(mode in _GRID_MODES, f"mode {mode!r} is not supported")
    require(x.rank == 4, f"its input has rank {x.rank}; before opset 20 it must have rank 4")
    return grid_sample(g, x, grid, align_corners=align_corners, mode=_GRID_MODES[mode], padding_mode=padding_mode)


@lowers("GridSample", versions=(20, 22))
def grid_sample(
    g: Graph, x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    require(x.rank in (4, 5), f"its input has rank {x.rank}; it must have rank 4 or 5")
    require(mode in ("nearest", "linear") or (mode, x.rank) == ("cubic", 4), f"rank {x.rank} has no mode {mode!r}")
    require(padding_mode in ("zeros", "border", "reflection"), f"padding_mode {padding_mode!r} is not supported")
    require(grid.dtype == x.dtype, f"its grid is {grid.dtype}; it must be {x.dtype} like its input")
    rank = x.rank - 2
    grid = g.with_shape(grid, (x.shape[0], *grid.shape[1 : rank + 1], rank))
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = g.slice(grid, rank + 1, rank - 1 - axis, 1) + 1
        coordinate = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        coordinate = g.where(abs(coordinate) <= _FARTHEST, coordinate, 0 if align_corners else -0.5)
        taps.append(_grid_taps(g, coordinate, mode))
        if padding_mode == "reflection":
            taps[-1] = [Tap(_reflect(g, tap.place, size, bool(align_corners)), tap.weight) for tap in taps[-1]]
    x = windows.channels_last(g, x)
    batch, channel = g.iota(x.shape[0], 0, x.rank), g.iota(x.shape[-1])
    y = add_up(_corners(taps, lambda places: _read(g, x, batch, places, channel, zeros=padding_mode == "zeros")))
    return windows.channels_first(g, y)


def _grid_taps(g: Graph, coordinate: Tensor, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [Tap(g.cast(g.apply(ops.ROUND, coordinate), I64), g.constant(1, coordinate.dtype))]
    if mode == "linear":
        return _linear_taps(g, coordinate)
    whole = g.apply(ops.FLOOR, coordinate)
    weights = interpolation.cubic_weights(coordinate - whole, -0.75)
    return [Tap(g.cast(whole, I64) + offset, weight) for offset, weight in enumerate(weights, -1)]


def _reflect(g: Graph, place: Tensor, size: Dim, align_corners: bool) -> Tensor:
    """Mirrors at the centres of the outer elements, or without `align_corners`, at their outer edges."""
    repeated = 0 if align_corners else 1
    period = 2 * (size - 1 + repeated)
    folded = g.apply(ops.REM, g.where(place < 0, -repeated - place, place), period)
    return g.minimum(folded, period - repeated - folded)


@lowers("AffineGrid", versions=(20,))
def affine_grid(g: Graph, theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    shape = g.sizes(size)
    require(len(shape) in (4, 5), f"size has {len(shape)} values; it must have 4 or 5")
    require(theta.dtype == F32, f"theta is {theta.dtype}; it must be float32")
    rank = len(shape) - 2
    theta = g.with_shape(theta, (shape[0], rank, rank + 1))
    *slopes, shift = (g.reshape(g.slice(theta, 2, i, 1), (shape[0], *[1] * rank, rank)) for i in range(rank + 1))
    terms = []
    for axis, slope in zip(range(rank, 0, -1), slopes, strict=True):
        count = shape[axis + 1]
        g.check(dims.less(0, count), "size {} must be positive", count)
        steps = g.cast(g.iota(count, axis, rank + 2), theta.dtype) * 2 - (count - 1)
        if align_corners:
            terms.append(slope * g.where(g.tensor(count, I64) > 1, steps / (count - 1), 1))
        else:
            terms.append(slope * (steps / count))
    return add_up([*terms, shift])


@lowers("RoiAlign", versions=(10, 16, 22))
def roi_align(
    g: Graph,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    node: Node,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    require(x.rank == 4, f"its input has rank {x.rank}; it must have rank 4")
    require(mode in ("avg", "max"), f"mode {mode!r} is not supported")
    require(sampling_ratio >= 0, f"sampling_ratio is {sampling_ratio}; it must not be negative")
    require(min(output_height, output_width) > 0, "its output height and width must be positive")
    half_pixel = node.version >= 16 and coordinate_transformation_mode == "half_pixel"
    count = batch_indices.size
    batch_indices, rois = g.with_shape(batch_indices, [count]), g.with_shape(rois, (count, 4))
    g.verify((batch_indices < 0) | (batch_indices >= x.shape[0]), "a batch index is out of range")

    # The axes are: region, bin row, bin column, sample row, sample column, channel.
    corners = g.reshape(rois * spatial_scale - (0.5 if half_pixel else 0), (count, 1, 1, 1, 1, 4))
    taps, used, samples = [], [], []
    for axis, bins in enumerate((output_height, output_width)):
        start, end = (g.slice(corners, 5, corner - axis, 1) for corner in (1, 3))
        step = (end - start if half_pixel else g.maximum(end - start, 1)) / bins
        per_bin, most = _samples_per_bin(g, step, sampling_ratio)
        sample = g.cast(g.iota(most, 3 + axis, 6), x.dtype)
        coordinate = start + g.cast(g.iota(bins, 1 + axis, 6), x.dtype) * step + (sample + 0.5) * step / per_bin
        taps.append(_region_taps(g, coordinate, x.shape[2 + axis]))
        used.append(sample < per_bin)
        samples.append(per_bin)

    x = windows.channels_last(g, x)
    batch, channel = common.along(g, batch_indices, 0, 6), g.iota(x.shape[-1])
    terms = _corners(taps, lambda places: _read(g, x, batch, places, channel, zeros=False))
    total = samples[0] * samples[1]
    if mode == "avg":
        y = g.reduce(ops.ADD, g.where(used[0] & used[1], add_up(terms), 0), [3, 4]) / g.maximum(total, 1)
    else:
        peaks = g.where(used[0] & used[1], functools.reduce(g.maximum, terms), float("-inf"))
        y = g.where(total > 0, g.reduce(ops.MAX, peaks, [3, 4]), 0)
    return windows.channels_first(g, g.reshape(y, (count, output_height, output_width, x.shape[-1])))


def _samples_per_bin(g: Graph, step: Tensor, sampling_ratio: int) -> tuple[Tensor, Dim]:
    """How many samples each region takes along an axis of a bin, and a size that holds them all."""
    if sampling_ratio:
        return g.constant(sampling_ratio, step.dtype), sampling_ratio
    per_bin = g.maximum(g.apply(ops.CEIL, step), 0)
    countable = per_bin < 2**31
    g.verify(~countable, "a region is too large or not finite")
    largest = g.reduce(ops.MAX, g.cast(g.where(countable, per_bin, 0), I64), [0])
    return per_bin, g.sizes(g.maximum(largest, 1), 1, 2**31)[0]


def _region_taps(g: Graph, coordinate: Tensor, size: Dim) -> list[Tap]:
    """A sample up to one element outside the image moves to its border. One further out counts as zero."""
    near = (coordinate >= -1) & (coordinate <= size)
    taps = _linear_taps(g, g.where(near, g.minimum(g.maximum(coordinate, 0), size - 1), 0))
    return [Tap(tap.place, g.where(near, tap.weight, 0)) for tap in taps]


@lowers("DeformConv", versions=(19, 22))
def deform_conv(
    g: Graph,
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    require(x.rank == 4, f"its input has rank {x.rank}; it must have rank 4")
    require(offset_group > 0, f"offset_group is {offset_group}; it must be positive")
    w = convolution.checked_filters(g, x, w, group, kernel_shape)
    batch, channels, kernel = x.shape[0], w.shape[1] * group, w.shape[2:]
    g.check(dims.equal(channels % offset_group, 0), "{} channels do not form {} groups", channels, offset_group)
    x = g.with_shape(x, replaced(x.shape, 1, channels))
    sweeps = convolution.plan_sweeps(g, x, w, strides, dilations, pads, "NOTSET")
    counts = [sweep.count for sweep in sweeps]

    def per_tap(values: Tensor, width: int) -> Tensor:
        """`[n, windows..., taps..., offset group, width]`."""
        values = g.with_shape(values, (batch, offset_group * dims.product(kernel) * width, *counts))
        return g.transpose(g.reshape(values, (batch, offset_group, *kernel, width, *counts)), [0, 5, 6, 2, 3, 1, 4])

    taps = []
    for axis, (sweep, size) in enumerate(zip(sweeps, x.shape[2:], strict=True)):
        regular = g.cast(windows.positions(g, sweep, 1 + axis, 3 + axis, 7), x.dtype)
        coordinate = regular + g.slice(per_tap(offset, 2), 6, axis, 1)
        taps.append(_linear_taps(g, g.where((coordinate > -1) & (coordinate < size), coordinate, -2)))
    x, width = windows.channels_last(g, x), channels // offset_group
    channel = g.reshape(g.iota(channels), (offset_group, width))
    sampled = add_up(_corners(taps, lambda places: _read(g, x, g.iota(batch, 0, 7), places, channel, zeros=True)))
    if mask is not None:
        sampled = sampled * per_tap(mask, 1)
    sampled = g.reshape(sampled, (batch, *counts, *kernel, *([group] if group > 1 else []), w.shape[1]))
    return windows.channels_first(g, convolution.weigh(g, sampled, w, bias, group))
