"""Pooling, and the operators that put windows back."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.graph.meanings import identity_of
from ortkiln.graph.op import Op
from ortkiln.operators import common, windows
from ortkiln.operators.rule import Family, Node
from ortkiln.operators.windows import Sweep

lowers = Family()

_LOWEST = float(np.finfo(F32).min)
_MOST_JOINT_TAPS = 25


class Pooling:
    """The windows of a pooling operator, over `x` with its channels last."""

    def __init__(
        self,
        g: Graph,
        x: Tensor,
        kernel_shape: Sequence[int],
        strides: Sequence[int] | None,
        dilations: Sequence[int] | None,
        pads: Sequence[int] | None,
        auto_pad: str,
        ceil_mode: int,
    ) -> None:
        self.g, self.rank = g, windows.spatial_rank(x)
        _check_filled(g, x)
        self.x, self.sizes = windows.channels_last(g, x), x.shape[2:]
        self.sweeps: list[Sweep] = []
        self.ends: list[Dim] = []  # of the declared padding, which the last window may overhang
        require(ceil_mode in (0, 1), f"ceil_mode is {ceil_mode}; it must be 0 or 1")
        for size, kernel, stride, dilation, low, high in zip(
            self.sizes,
            windows.per_axis("kernel_shape", kernel_shape, self.rank, 1),
            windows.per_axis("strides", strides, self.rank, 1),
            windows.per_axis("dilations", dilations, self.rank, 1),
            *windows.explicit_pads(pads, auto_pad, self.rank),
            strict=True,
        ):
            g.check(dims.less(dims.maximum(low, high), kernel), "its pads must be smaller than its kernel")
            if auto_pad in windows.SAME:
                total = windows.same_padding(size, kernel, stride)  # the CPU provider leaves dilation out of this
                half = total + (auto_pad == "SAME_LOWER")
                low = dims.maximum(half, 0) // 2 - (dims.maximum(-half, 0) // 2 if stride > kernel + 1 else 0)
                high = total - low
            self.ends.append(size + high)
            room = low + size + high - windows.extent(kernel, dilation)
            if ceil_mode:
                count, high = dims.ceil_div(room, stride) + 1, high + stride - 1
                if not dims.is_nonnegative(windows.extent(kernel, dilation) - high - 1):
                    count = dims.minimum(count, dims.ceil_div(low + size, stride))  # none starts in the padding
            elif stride == 1 or g.assume(dims.at_most(0, room)):
                count = room // stride + 1
            else:
                count, high = dims.truncating_div(room, stride) + 1, high + stride - 1
            g.check(dims.at_most(0, count), "a kernel of size {} does not fit an axis of size {}", kernel, size)
            if isinstance(room, int) and isinstance(count, int):
                high = self.ends[-1] - size + max((count - 1) * stride - room, 0)
            self.sweeps.append(Sweep(kernel, stride, dilation, low, dims.maximum(count, 0), high))

    def taps(self, x: Tensor, fill: float = 0) -> Tensor:
        return windows.slide(self.g, x, self.sweeps, fill)

    def fold(self, kind: Op, taps: Tensor) -> Tensor:
        return self.g.reduce(kind, taps, range(self.rank + 1, 2 * self.rank + 1), keepdims=False)

    def reduce(self, kind: Op, x: Tensor, fill: float = 0) -> Tensor:
        """Folds each window of `x`. Large ones that overlap take fewer steps along one axis after another."""
        taps = dims.estimate(dims.product(sweep.kernel for sweep in self.sweeps))
        if taps <= _MOST_JOINT_TAPS or any(sweep.stride > 1 for sweep in self.sweeps):
            return self.fold(kind, self.taps(x, fill))
        for axis, sweep in enumerate(self.sweeps):
            sweeps = [sweep if at == axis else Sweep(1, 1, 1, 0, size, 0) for at, size in enumerate(x.shape[1:-1])]
            x = self.fold(kind, windows.slide(self.g, x, sweeps, fill))
        return x

    def spread(self, y: Tensor) -> Tensor:
        """A value for each window, shaped to broadcast against the taps."""
        return common.unsqueeze(self.g, y, *range(self.rank + 1, 2 * self.rank + 1))

    def count_taps(self, *, padding: bool) -> Tensor:
        """How many taps of each window lie in the input, or with `padding`, in the padded input."""
        g, total = self.g, self.g.constant(1, self.x.dtype)
        for axis, (sweep, size, end) in enumerate(zip(self.sweeps, self.sizes, self.ends, strict=True), 1):
            first, end = (-sweep.low, end) if padding else (0, size)
            if dims.is_nonnegative(-sweep.low - first) and dims.is_nonnegative(end - size - sweep.high):
                total = total * sweep.kernel
                continue
            starts = g.iota(sweep.count, axis, self.x.rank) * sweep.stride - sweep.low
            before, until = (_taps_before(g, sweep, starts, limit) for limit in (first, end))
            total = total * g.cast(until - before, total.dtype)
        return total


def _taps_before(g: Graph, sweep: Sweep, starts: Tensor, limit: Dim) -> Tensor:
    return g.minimum((g.maximum(limit - starts, 0) + (sweep.dilation - 1)) / sweep.dilation, sweep.kernel)


def _check_filled(g: Graph, x: Tensor) -> None:
    filled = dims.all_of(*(dims.less(0, size) for size in x.shape[1:]))
    g.check(dims.any_of(filled, dims.equal(x.shape[0], 0)), "only the batch of shape {} may be empty", x.shape)


@lowers("MaxPool", versions=(1, 8, 10, 11, 12, 22))
def max_pool(
    g: Graph,
    x: Tensor,
    *,
    node: Node,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> list[Tensor]:
    pool = Pooling(g, x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    dilated = any(sweep.dilation > 1 for sweep in pool.sweeps)
    if x.dtype == F32 and len(node.source.outputs) == 1 and not dilated:
        return [windows.channels_first(g, _plain_max(g, pool))]

    least = identity_of(ops.MAX, x.dtype).item()
    numbers = g.where(g.equal(pool.x, pool.x), pool.x, least) if x.dtype.kind == "f" else pool.x
    taps = pool.taps(numbers, least)
    y = peak = pool.fold(ops.MAX, taps)
    if x.dtype.kind == "f":
        # A running maximum starts at the first tap in the input. If that is NaN it stays; later ones are passed over.
        first = _first_taps(g, pool)
        y = g.where(g.equal(first, first), peak, first)
        if dilated:
            y = g.where(pool.count_taps(padding=False) > 0, y, float(np.finfo(x.dtype).min))
    if not node.wants(1):
        return [windows.channels_first(g, y)]
    chosen = g.equal(taps, pool.spread(peak)) | pool.spread(~g.equal(y, y))
    return [windows.channels_first(g, result) for result in (y, _first_index(g, pool, chosen, storage_order))]


def _plain_max(g: Graph, pool: Pooling) -> Tensor:
    """The CPU provider's scalar kernel passes over NaN. Its vector kernels lose or keep it by position; we keep it."""
    scalar = pool.rank == 1 or pool.sweeps[-1].stride > 2
    x = g.where(pool.x > _LOWEST, pool.x, _LOWEST) if scalar else pool.x
    # Its vector kernels skip the rows of padding, and fill its columns with the lowest number.
    skips_padding = not scalar and pool.sweeps[-1].low == pool.sweeps[-1].high == 0
    return pool.reduce(ops.MAX, x, -np.inf if skips_padding else _LOWEST)


def _first_taps(g: Graph, pool: Pooling) -> Tensor:
    """The first element of each window that is no padding."""
    x = pool.x
    for axis, sweep in enumerate(pool.sweeps, 1):
        starts = g.iota(sweep.count) * sweep.stride - sweep.low
        x = common.take(g, x, starts + _taps_before(g, sweep, starts, 0) * sweep.dilation, axis)
    return x


def _first_index(g: Graph, pool: Pooling, chosen: Tensor, storage_order: int) -> Tensor:
    """The place in the flat input, with its channels first, of each window's first chosen tap."""
    steps, plane = dims.strides(pool.sizes), dims.product(pool.sizes)
    offsets = []
    for axis, (sweep, size, step) in enumerate(zip(pool.sweeps, pool.sizes, steps, strict=True), 1):
        position = windows.positions(g, sweep, axis, axis + pool.rank, chosen.rank)
        chosen = chosen & (position >= 0) & (position < size)
        offsets.append(position * step)
    found = index = pool.fold(ops.MIN, g.where(chosen, functools.reduce(operator.add, offsets), plane))
    if storage_order:
        column_steps = dims.strides(pool.sizes[::-1])[::-1]
        places = zip(pool.sizes, steps, column_steps, strict=True)
        index = functools.reduce(operator.add, (g.apply(ops.REM, found / a, size) * b for size, a, b in places))
        steps = column_steps
    if any(sweep.dilation > 1 for sweep in pool.sweeps):
        index = g.where(
            found < plane, index, -dims.total(steps)
        )  # a window wholly in the padding is at -1 on each axis
    batch, channels = pool.x.shape[0], pool.x.shape[-1]
    return (g.iota(batch, 0, index.rank) * channels + g.iota(channels)) * plane + index


@lowers("AveragePool", versions=(7, 10, 11, 19, 22))
def average_pool(
    g: Graph,
    x: Tensor,
    *,
    node: Node,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    pool = Pooling(g, x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = pool.reduce(ops.ADD, pool.x)
    if count_include_pad and node.version < 19 and not ceil_mode:
        return windows.channels_first(g, total / dims.product(kernel_shape))
    return windows.channels_first(g, total / g.maximum(pool.count_taps(padding=bool(count_include_pad)), 1))


@lowers("LpPool", versions=(2, 11, 18, 22))
def lp_pool(
    g: Graph,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: int = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    pool = Pooling(g, x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return windows.channels_first(g, _root(g, pool.reduce(ops.ADD, _power(g, pool.x, p)), p))


def _power(g: Graph, x: Tensor, p: int) -> Tensor:
    require(p > 0, f"p is {p}; it must be positive")
    return abs(x) if p == 1 else x * x if p == 2 else g.apply(ops.POW, abs(x), p)


def _root(g: Graph, x: Tensor, p: int) -> Tensor:
    return x if p == 1 else g.apply(ops.SQRT, x) if p == 2 else g.apply(ops.POW, x, 1 / p)


def _fold_planes(g: Graph, kind: Op, x: Tensor) -> Tensor:
    rank = windows.spatial_rank(x)
    _check_filled(g, x)
    return g.reduce(kind, windows.channels_last(g, x), range(1, rank + 1))


@lowers("GlobalMaxPool", versions=(1, 22))
def global_max_pool(g: Graph, x: Tensor) -> Tensor:
    y = _fold_planes(g, ops.MAX, x)
    return windows.channels_first(g, g.maximum(y, float(np.finfo(x.dtype).min)))


@lowers("GlobalAveragePool", versions=(1, 22))
def global_average_pool(g: Graph, x: Tensor) -> Tensor:
    return windows.channels_first(g, _fold_planes(g, ops.ADD, x) / dims.product(x.shape[2:]))


@lowers("GlobalLpPool", versions=(2, 22))
def global_lp_pool(g: Graph, x: Tensor, *, p: int = 2) -> Tensor:
    return windows.channels_first(g, _root(g, _fold_planes(g, ops.ADD, _power(g, x, p)), p))


@lowers("LRN", versions=(1, 13))
def lrn(g: Graph, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    require(x.rank == 4, f"its input has rank {x.rank}; it must have rank 4")
    require(size > 0 and size % 2, f"size is {size}; it must be positive and odd")
    require(alpha > 0 and beta > 0, f"alpha is {alpha} and beta is {beta}; both must be positive")
    x = windows.channels_last(g, x)
    margin = (0, 0, 0, size // 2)
    neighbours = g.window(g.pad(x * x, margin, margin), [3], [size], [1], [1])
    total = g.reduce(ops.ADD, g.move_axis(neighbours, 4, 3), [3], keepdims=False)
    return windows.channels_first(g, x * g.apply(ops.POW, total * (alpha / size) + bias, -beta))


@lowers("MaxUnpool", versions=(9, 11, 22))
def max_unpool(
    g: Graph,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank = windows.spatial_rank(x)
    shape = list(x.shape[:2])
    for size, kernel, stride, low, high in zip(
        x.shape[2:],
        windows.per_axis("kernel_shape", kernel_shape, rank, 1),
        windows.per_axis("strides", strides, rank, 1),
        *windows.explicit_pads(pads, "NOTSET", rank),
        strict=True,
    ):
        shape.append((size - 1) * stride + kernel - low - high)
    if output_shape is not None:
        least, shape = tuple(shape), g.sizes(g.with_shape(output_shape, [x.rank]))
        enough = dims.at_most(dims.product(least), dims.product(shape))
        g.check(enough, "output_shape {} holds fewer elements than {}", tuple(shape), least)
    zeros = g.full(shape, 0, x.dtype)
    indices = g.with_shape(indices, x.shape)
    g.verify((indices < 0) | (indices >= zeros.size), "an index is out of range")
    return g.reshape(g.scatter(g.reshape(zeros, [zeros.size]), [indices], x), shape)


@lowers("Col2Im", versions=(18,))
def col2im(
    g: Graph,
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    require(x.rank == 3, f"its input has rank {x.rank}; it must have rank 3")
    sizes, block = g.sizes(image_shape), g.sizes(block_shape)
    rank = len(sizes)
    require(0 < rank == len(block), f"image_shape has {rank} sizes and block_shape {len(block)}; they must be as many")
    undilated = all(dilation == 1 for dilation in dilations or ())
    require(rank == 2 or undilated, f"it has dilations {dilations}; the CPU provider follows ONNX for them only in 2-D")
    sweeps = []
    for size, kernel, stride, dilation, low, high in zip(
        sizes,
        block,
        windows.per_axis("strides", strides, rank, 1),
        windows.per_axis("dilations", dilations, rank, 1),
        *windows.explicit_pads(pads, "NOTSET", rank),
        strict=True,
    ):
        room = low + size + high - windows.extent(kernel, dilation)
        fits = dims.all_of(dims.less(0, kernel), dims.at_most(0, room))
        g.check(fits, "blocks of shape {} do not fit an image of shape {}", tuple(block), tuple(sizes))
        sweeps.append(Sweep(kernel, stride, dilation, low, room // stride + 1, high))
    batch, channels = x.shape[0], x.shape[1] // dims.product(block)
    counts = [sweep.count for sweep in sweeps]
    x = g.with_shape(x, (batch, channels * dims.product(block), dims.product(counts)))
    x = g.reshape(x, (batch, channels, *block, *counts))
    places = [windows.positions(g, sweep, axis + rank, axis, x.rank) for axis, sweep in enumerate(sweeps, 2)]
    zeros = g.full((batch, channels, *sizes), 0, x.dtype)
    return g.scatter(zeros, [g.iota(batch, 0, x.rank), g.iota(channels, 1, x.rank), *places], x, ops.ADD)
