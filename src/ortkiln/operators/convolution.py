"""Convolutions, as contractions of windows with the channels last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import Declined, Operand, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common, windows
from ortkiln.operators.rule import MICROSOFT, Family
from ortkiln.operators.windows import Sweep

lowers = Family()


def convolve(
    g: Graph,
    x: Tensor,
    w: Tensor,
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    contract: Callable[..., Tensor] | None = None,
    bias: Tensor | None = None,
    fill: Operand = 0,
) -> Tensor:
    """ONNX's Conv for any type, with the channels first. Padding is `fill`.

    `contract` stands in for `g.contract`. A depthwise convolution has no contraction, and sums in the type of `x`.
    """
    w = checked_filters(g, x, w, group, kernel_shape)
    x = g.with_shape(x, replaced(x.shape, 1, w.shape[1] * group))
    sweeps = plan_sweeps(g, x, w, strides, dilations, pads, auto_pad)
    x = windows.channels_last(g, x)
    return windows.channels_first(g, _correlate(g, x, w, bias, group, sweeps, contract, fill))


def checked_filters(g: Graph, x: Tensor, w: Tensor, group: int, kernel_shape: Sequence[int] | None) -> Tensor:
    """The weights, with the sizes that the attributes promise."""
    rank = windows.spatial_rank(x)
    require(w.rank == x.rank, f"its weights have rank {w.rank}; they must have the input's rank {x.rank}")
    require(group > 0, f"group is {group}; it must be positive")
    kernel = windows.per_axis("kernel_shape", kernel_shape, rank, 1) if kernel_shape else w.shape[2:]
    g.check(dims.equal(w.shape[0] % group, 0), "{} filters do not form {} groups", w.shape[0], group)
    return g.with_shape(w, (w.shape[0] // group * group, w.shape[1], *kernel))


def plan_sweeps(
    g: Graph,
    x: Tensor,
    w: Tensor,
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
) -> list[Sweep]:
    rank = x.rank - 2
    strides, dilations = (
        windows.per_axis("strides", strides, rank, 1),
        windows.per_axis("dilations", dilations, rank, 1),
    )
    lows, highs = windows.explicit_pads(pads, auto_pad, rank)
    sweeps = []
    axes = zip(x.shape[2:], w.shape[2:], strides, dilations, lows, highs, strict=True)
    for size, kernel, stride, dilation, low, high in axes:
        if auto_pad in windows.SAME:
            require(dilation == 1, f"it has dilations {dilations}; with auto_pad {auto_pad} they must be 1")
            total = windows.same_padding(size, kernel, stride)
            low = _same_low(total, kernel, stride, auto_pad)
            high = total - low
        room = low + size + high - windows.extent(kernel, dilation)
        g.check(dims.at_most(0, room), "a kernel of shape {} does not fit an input of shape {}", w.shape, x.shape)
        sweeps.append(Sweep(kernel, stride, dilation, low, dims.maximum(room // stride + 1, 0), high))
    return sweeps


def _same_low(total: Dim, kernel: Dim, stride: int, auto_pad: str) -> Dim:
    """The padding before an axis. Where strides leave much room, the CPU provider starts the windows further in."""
    odd_first = int(auto_pad == "SAME_LOWER")
    low = dims.maximum(total + odd_first, 0) // 2
    if dims.is_nonnegative(kernel - stride + 2):
        return low
    return low - dims.maximum(-total - 1 - odd_first, 0) // 2


def _correlate(
    g: Graph,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    group: int,
    sweeps: Sequence[Sweep],
    contract: Callable[..., Tensor] | None = None,
    fill: Operand = 0,
) -> Tensor:
    """`[n, spatial..., c]` with ONNX's `[m, c / group, taps...]`, giving `[n, windows..., m]`."""
    if group > 1 and w.shape[1] == 1:
        return _depthwise(g, x, w, bias, group, sweeps)
    if group > 1:
        x = g.reshape(x, (*x.shape[:-1], group, w.shape[1]))
    return weigh(g, windows.slide(g, x, sweeps, fill), w, bias, group, contract)


def weigh(
    g: Graph, taps: Tensor, w: Tensor, bias: Tensor | None, group: int, contract: Callable[..., Tensor] | None = None
) -> Tensor:
    """`[n, windows..., taps..., group, c] -> [n, windows..., m]`. A single group has no axis."""
    rank, filters = w.rank - 2, w.shape[0]
    contract = contract or g.contract
    if bias is not None:
        bias = g.with_shape(bias, [filters])
    if group == 1:
        matrix, depth = g.transpose(w, [*range(2, w.rank), 1, 0]), rank + 1
        if all(size == 1 for size in w.shape[2:]):
            taps = g.reshape(taps, (*taps.shape[: rank + 1], taps.shape[-1]))
            matrix, depth = g.reshape(matrix, matrix.shape[-2:]), 1
        y = contract(taps, matrix, depth=depth)
        return y if bias is None else y + bias
    w = g.reshape(w, (group, filters // group, *w.shape[1:]))
    matrices = g.transpose(w, [0, *range(3, w.rank), 2, 1])
    y = contract(g.move_axis(taps, -2, 0), matrices, batch=1, depth=rank + 1)
    if bias is not None:
        y = y + g.reshape(bias, (group, *[1] * (rank + 1), filters // group))
    return g.reshape(g.move_axis(y, 0, -2), (*y.shape[1:-1], filters))


def _depthwise(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None, group: int, sweeps: Sequence[Sweep]) -> Tensor:
    rank, filters = len(sweeps), w.shape[0]
    repeated = g.broadcast(common.unsqueeze(g, x, -1), (*x.shape, filters // group))
    taps = windows.slide(g, g.reshape(repeated, (*x.shape[:-1], filters)), sweeps)
    weights = g.move_axis(g.reshape(w, (filters, *w.shape[2:])), 0, -1)
    y = g.reduce(ops.ADD, taps * weights, range(rank + 1, 2 * rank + 1), keepdims=False)
    return y if bias is None else y + g.with_shape(bias, [filters])


@lowers("Conv", versions=(1, 11, 22))
def conv(
    g: Graph,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    geometry: dict[str, Any] = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    return convolve(g, x, w, bias=bias, group=group, kernel_shape=kernel_shape, **geometry)


@lowers("FusedConv", versions=(1,), domain=MICROSOFT)
def fused_conv(
    g: Graph,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    geometry: dict[str, Any] = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    y = windows.channels_last(g, convolve(g, x, w, bias=bias, group=group, kernel_shape=kernel_shape, **geometry))
    if addend is not None:
        require(addend.rank == y.rank, f"its addend has rank {addend.rank}; it must have the output's rank {y.rank}")
        y = y + g.with_shape(windows.channels_last(g, addend), y.shape)
    return windows.channels_first(g, _activate(g, y, activation, activation_params))


def _activate(g: Graph, y: Tensor, activation: str, parameters: Sequence[float]) -> Tensor:
    match activation, *parameters:
        case ("",):
            return y
        case ("Relu",):
            return g.maximum(y, 0)
        case ("Tanh",):
            return g.apply(ops.TANH, y)
        case ("Sigmoid",):
            return common.sigmoid(g, y)
        case ("LeakyRelu", float(slope)):
            return g.where(y < 0, y * slope, y)
        case ("Clip", float(low), float(high)):
            return g.minimum(g.maximum(y, low), high)
        case ("HardSigmoid", float(slope), float(offset)):
            return g.maximum(g.minimum(y * slope + offset, 1), 0)
    raise Declined(f"activation {activation!r} with parameters {list(parameters)} is not supported")


@lowers("ConvTranspose", versions=(1, 11, 22))
def conv_transpose(
    g: Graph,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    w = checked_filters(g, x, w, group, kernel_shape)
    x = windows.channels_last(g, g.with_shape(x, replaced(x.shape, 1, w.shape[0])))
    rank = x.rank - 2
    strides, dilations = (
        windows.per_axis("strides", strides, rank, 1),
        windows.per_axis("dilations", dilations, rank, 1),
    )
    extras = windows.per_axis("output_padding", output_padding, rank, 0)
    lows, highs = windows.explicit_pads(pads, auto_pad, rank)
    if output_shape:
        spatial = output_shape[2:] if len(output_shape) == x.rank else output_shape
        output_shape = windows.per_axis("output_shape", spatial, rank, 1)

    spreads = []
    for axis, (stride, dilation, extra) in enumerate(zip(strides, dilations, extras, strict=True)):
        require(extra < stride, f"output_padding is {extras}; it must be below the strides {strides}")
        size, kernel = x.shape[axis + 1], common.static(w.shape[axis + 2], "the kernel's size")
        require(kernel > 0, "its kernel is empty")
        full = (size - 1) * stride + windows.extent(kernel, dilation) + extra
        low, length = lows[axis], full - lows[axis] - highs[axis]
        if output_shape or auto_pad in windows.SAME:
            length = output_shape[axis] if output_shape else dims.minimum(size * stride, full)
            g.check(dims.less(length, full - extra + stride), "an axis of size {} cannot grow to {}", size, length)
            low = dims.maximum(full - length + (auto_pad != "SAME_UPPER"), 0) // 2
        g.check(dims.less(0, length), "an axis of size {} leaves no output", size)
        if stride > 1 and dilation > 1:
            x, stride = _insert_zeros(g, x, axis + 1, stride), 1
        spreads.append(_Spread(kernel, stride, dilation, low, dims.maximum(length, 0)))
    if bias is not None:
        bias = g.with_shape(bias, [w.shape[1] * group])
    return windows.channels_first(g, _subpixel(g, x, w, bias, group, spreads))


class _Spread(NamedTuple):
    """One axis of a transposed convolution. Its stride or its dilation is 1."""

    kernel: int
    stride: int
    dilation: int
    low: Dim  # cropped from the start
    length: Dim

    def phases(self) -> list[range]:
        """The output positions modulo the stride, in runs that the same number of taps reach."""
        uneven = self.kernel % self.stride
        return [run for run in (range(uneven), range(uneven, self.stride)) if run]

    def sweep(self, size: Dim, run: range) -> Sweep:
        """The windows of the input that give these phases, one window for each `stride` outputs."""
        taps = len(range(run.start, self.kernel, self.stride))
        first, end = self.low // self.stride, dims.ceil_div(self.low + self.length, self.stride)
        return Sweep(taps, 1, self.dilation, (taps - 1) * self.dilation - first, end - first, end - size)


def _insert_zeros(g: Graph, x: Tensor, axis: int, stride: int) -> Tensor:
    zeros = (0,) * (x.rank + 1)
    spaced = g.pad(common.unsqueeze(g, x, axis + 1), zeros, replaced(zeros, axis + 1, stride - 1))
    return g.reshape(spaced, replaced(x.shape, axis, x.shape[axis] * stride))


def _subpixel(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None, group: int, spreads: Sequence[_Spread]) -> Tensor:
    """A transposed convolution as ordinary ones whose output channels are the phases, which are then interleaved."""
    rank = len(spreads)

    def join(chosen: Sequence[range]) -> Tensor:
        if len(chosen) == rank:
            return _phases(g, x, w, bias, group, spreads, chosen)
        return g.concat([join([*chosen, run]) for run in spreads[len(chosen)].phases()], rank + 2 + len(chosen))

    y = join([])
    pairs = [(1 + axis, rank + 2 + axis) for axis in range(rank)]
    sizes = [y.shape[coarse] * y.shape[phase] for coarse, phase in pairs]
    y = g.transpose(y, [0, *(axis for pair in pairs for axis in pair), rank + 1, y.rank - 1])
    y = g.reshape(y, (x.shape[0], *sizes, group * w.shape[1]))
    for axis, spread in enumerate(spreads, 1):
        y = g.slice(y, axis, spread.low % spread.stride, spread.length)
    return y


def _phases(
    g: Graph, x: Tensor, w: Tensor, bias: Tensor | None, group: int, spreads: Sequence[_Spread], runs: Sequence[range]
) -> Tensor:
    """`[n, windows..., group, phases..., m / group]` for one run of phases on each axis."""
    rank, depth, width = len(runs), w.shape[0] // group, w.shape[1]
    sweeps = [spread.sweep(size, run) for spread, size, run in zip(spreads, x.shape[1:-1], runs, strict=True)]
    channels = (group, *map(len, runs), width)
    shape = (x.shape[0], *(sweep.count for sweep in sweeps), *channels)
    if bias is not None:
        bias = g.broadcast(g.reshape(bias, (group, *[1] * rank, width)), channels)
    if any(sweep.kernel == 0 for sweep in sweeps):
        return g.full(shape, 0 if bias is None else bias, x.dtype)

    w = g.reshape(w, (group, depth, *w.shape[1:]))
    axes = range(3, w.rank)
    for axis, run, spread in zip(axes, runs, spreads, strict=True):
        w = g.slice(w, axis, run.start, spread.kernel - run.start)
    w = g.window(w, axes, [len(run) for run in runs], [spread.stride for spread in spreads], [1] * rank)
    for axis, sweep in zip(axes, sweeps, strict=True):
        w = g.slice(w, axis, sweep.kernel - 1, sweep.kernel, -1)
    w = g.transpose(w, [0, *range(rank + 3, w.rank), 2, 1, *axes])
    filters = dims.product(channels)
    w = g.reshape(w, (filters, *w.shape[rank + 2 :]))
    return g.reshape(_correlate(g, x, w, None if bias is None else g.reshape(bias, [filters]), group, sweeps), shape)
