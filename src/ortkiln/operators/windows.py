"""The geometry of sliding windows, which convolution and pooling share. Tensors here have their channels last."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ortkiln.graph import dims
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import Operand, Tensor, require
from ortkiln.graph.dims import Dim

SAME = ("SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Sweep:
    """The windows along one axis. Tap `k` of window `i` is at `i * stride + k * dilation - low`."""

    kernel: Dim
    stride: int
    dilation: int
    low: Dim  # negative if the first window starts inside the axis
    count: Dim
    high: Dim  # padding after the axis, at least as much as the last window needs


def spatial_rank(x: Tensor) -> int:
    require(3 <= x.rank <= 5, f"its input has rank {x.rank}; it must have 1 to 3 spatial axes")
    return x.rank - 2


def channels_last(g: Graph, x: Tensor) -> Tensor:
    return g.move_axis(x, 1, -1)


def channels_first(g: Graph, x: Tensor) -> Tensor:
    return g.move_axis(x, -1, 1)


def take_pixels(g: Graph, x: Tensor, places: Mapping[int, Tensor]) -> Tensor:
    """`numpy.take` on several axes in one pass, with a vector of int64 indices for each, which are clamped."""
    indices = [
        g.reshape(places[axis], replaced((1,) * x.rank, axis, places[axis].size))
        if axis in places
        else g.iota(size, axis, x.rank)
        for axis, size in enumerate(x.shape)
    ]
    return g.gather(x, indices)


def per_axis(name: str, values: Sequence[int] | None, count: int, least: int) -> list[int]:
    """An attribute with `count` values, each `least` or more. Where it is absent, each is `least`."""
    values = list(values or [least] * count)
    require(len(values) == count, f"{name} has {len(values)} values; it must have {count}")
    require(min(values) >= least, f"{name} is {values}; each must be at least {least}")
    return values


def explicit_pads(pads: Sequence[int] | None, auto_pad: str, rank: int) -> tuple[list[Dim], list[Dim]]:
    """The amounts before and after each axis that `pads` gives. They are zeros under any automatic padding."""
    require(auto_pad in ("", "NOTSET", "VALID", *SAME), f"auto_pad is {auto_pad!r}, which is no padding mode")
    amounts: list[Dim] = [*per_axis("pads", pads, 2 * rank, 0)]
    require(auto_pad in ("", "NOTSET") or not any(amounts), "it has both pads and auto_pad; it must have only one")
    return amounts[:rank], amounts[rank:]


def extent(size: Dim, dilation: int) -> Dim:
    """How many positions a dilated window covers."""
    return (size - 1) * dilation + 1


def same_padding(size: Dim, kernel: Dim, stride: int) -> Dim:
    """The total padding with which `ceil(size / stride)` windows just fit. It is negative if room is left."""
    return (dims.ceil_div(size, stride) - 1) * stride + kernel - size


def slide(g: Graph, x: Tensor, sweeps: Sequence[Sweep], fill: Operand = 0) -> Tensor:
    """`[n, spatial..., channels...] -> [n, windows..., taps..., channels...]`."""
    rank = len(sweeps)
    axes, channels = range(1, rank + 1), x.shape[rank + 1 :]
    lows = [0, *(dims.maximum(sweep.low, 0) for sweep in sweeps), *[0] * len(channels)]
    highs = [0, *(dims.maximum(sweep.high, 0) for sweep in sweeps), *[0] * len(channels)]
    x = g.pad(x, lows, highs, fill)
    for axis, sweep in zip(axes, sweeps, strict=True):
        skipped = dims.maximum(-sweep.low, 0)
        x = g.slice(x, axis, skipped, x.shape[axis] - skipped)
    kernel = [sweep.kernel for sweep in sweeps]
    if all(size == 1 for size in kernel):
        for axis, sweep in zip(axes, sweeps, strict=True):
            x = g.slice(x, axis, 0, sweep.count, sweep.stride)
        return g.reshape(x, (*x.shape[: rank + 1], *kernel, *channels))
    x = g.window(x, axes, kernel, [sweep.stride for sweep in sweeps], [sweep.dilation for sweep in sweeps])
    for axis, sweep in zip(axes, sweeps, strict=True):
        x = g.slice(x, axis, 0, sweep.count)
    first_tap = x.rank - rank
    return g.transpose(x, [0, *axes, *range(first_tap, x.rank), *range(rank + 1, first_tap)])


def positions(g: Graph, sweep: Sweep, window_axis: int, tap_axis: int, rank: int) -> Tensor:
    """Where each tap of each window lies on the unpadded axis."""
    starts = g.iota(sweep.count, window_axis, rank) * sweep.stride - sweep.low
    return starts + g.iota(sweep.kernel, tap_axis, rank) * sweep.dilation
