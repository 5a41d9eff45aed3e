"""Fourier transforms and window functions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, F64, Declined, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.graph.source import ElementType
from ortkiln.operators import common, fourier
from ortkiln.operators.rule import Family

lowers = Family()


def _scalar_size(g: Graph, tensor: Tensor, what: str) -> Dim:
    require(tensor.size == 1, f"{what} must be a single value")
    return g.sizes(tensor)[0]


def _check_signal(g: Graph, x: Tensor, length: Dim) -> None:
    require(x.shape[-1] in (1, 2), "its signal's last axis must have the static size 1 (real) or 2 (complex)")
    inside = dims.all_of(dims.less(0, length), dims.at_most(length, fourier.LONGEST))
    g.check(inside, f"a transform has length {{}}; it must be from 1 to {fourier.LONGEST}", length)


@lowers("DFT", versions=(17,))
def dft_17(
    g: Graph, x: Tensor, dft_length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    require(x.rank > 2, f"its input has rank {x.rank}; it must have a batch, a signal and a last axis of parts")
    axis = common.normalize_axis(axis, x.rank)
    require(axis < x.rank - 1, f"axis {axis} holds the real and imaginary parts; it must be a signal axis")
    to_real = inverse and onesided
    require(not onesided or x.shape[-1] == (2 if inverse else 1), "onesided needs a real signal or a complex spectrum")
    samples = x.shape[axis]
    if dft_length is None:
        length = 2 * (samples - 1) if to_real else samples
    else:
        length = _scalar_size(g, dft_length, "dft_length")
    _check_signal(g, x, length)

    half = length // 2 + 1
    if to_real:
        require(g.assume(dims.equal(samples, half)), "its spectrum must have dft_length / 2 + 1 bins")
    x = g.move_axis(g.slice(x, axis, 0, dims.minimum(samples, length)), axis, -1)
    if to_real:
        # Each bin also stands for its mirror image, unless it is its own.
        bins = g.iota(x.shape[-1])
        x = g.where(g.equal(bins, 0) | g.equal(bins * 2, length), x, x * 2)
    y = fourier.transform(g, x, length, half if onesided and not inverse else length, 1 if inverse else -1)
    if to_real:
        y = g.slice(y, y.rank - 2, 0, 1)
    return g.move_axis(y / length if inverse else y, -1, axis)


@lowers("DFT", versions=(20,))
def dft(
    g: Graph,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    axes = [-2] if axis is None else common.constant_ints(axis, "its axis")
    require(len(axes) == 1, f"it has axes {axes}; it must have one")
    return dft_17(g, x, dft_length, axis=axes[0], inverse=inverse, onesided=onesided)


@lowers("STFT", versions=(17,))
def stft(
    g: Graph,
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    require(x.rank in (2, 3), f"its signal has rank {x.rank}; it must have rank 2 or 3")
    x = common.unsqueeze(g, x, 2) if x.rank == 2 else x
    length = None if frame_length is None else _scalar_size(g, frame_length, "frame_length")
    if window is not None:
        require(window.rank == 1, f"its window has rank {window.rank}; it must be a vector")
        message = "frame_length {} must equal the window's size {}"
        length = window.size if length is None else g.same_size(length, window.size, message)
    if length is None:
        raise Declined("it has neither a window nor a frame_length")
    _check_signal(g, x, length)
    g.check(dims.at_most(length, x.shape[1]), "a frame of {} samples does not fit a signal of {}", length, x.shape[1])
    frames = g.window(x, [1], [length], [_scalar_size(g, frame_step, "frame_step")], [1])
    if window is not None:
        frames = frames * g.with_shape(window, [length])
    return g.move_axis(fourier.transform(g, frames, length, length // 2 + 1 if onesided else length, -1), 3, 2)


def _cosine_window(g: Graph, size: Tensor, coefficients: Sequence[float], datatype: int, periodic: int) -> Tensor:
    dtype = {int(ElementType.FLOAT): F32, int(ElementType.DOUBLE): F64}.get(datatype)
    if dtype is None:
        raise Declined(f"output_datatype is {datatype}; it must be float32 or float64")
    count = _scalar_size(g, size, "its size")
    angle = g.cast(g.iota(count), F64) * (2 * math.pi / g.tensor(count if periodic else count - 1, F64))
    mean, first, second = (float(F32.type(coefficient)) for coefficient in coefficients)
    y = mean - first * g.apply(ops.COS, angle)
    return g.cast(y + second * g.apply(ops.COS, 2 * angle) if second else y, dtype)


@lowers("HannWindow", versions=(17,))
def hann_window(g: Graph, size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_window(g, size, (0.5, 0.5, 0), output_datatype, periodic)


@lowers("HammingWindow", versions=(17,))
def hamming_window(g: Graph, size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    mean = F32.type(25) / F32.type(46)
    return _cosine_window(g, size, (mean, 1 - mean, 0), output_datatype, periodic)


@lowers("BlackmanWindow", versions=(17,))
def blackman_window(g: Graph, size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    second = F32.type(0.08)
    return _cosine_window(g, size, (0.5 - second, 0.5, second), output_datatype, periodic)
