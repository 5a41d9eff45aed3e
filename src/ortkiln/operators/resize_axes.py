"""Resize's output sizes and source coordinates, in the CPU provider's float32 operations and their order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import F32, F64, I64, Declined, Tensor, require
from ortkiln.graph.dims import Dim

_EXACT = 2**24  # float32 holds every integer up to this
_SIMPLE_NUMERATOR = 256  # leaves sizes up to 65,536 exact


@dataclass(frozen=True)
class ResizeAxis:
    size: Dim
    length: Dim  # in the output
    scale: Tensor  # a float32 scalar
    unscaled: Dim  # the condition that the scale is 1
    crop: tuple[Tensor, Tensor] | None = None


def unchanged(g: Graph, size: Dim) -> ResizeAxis:
    return ResizeAxis(size, size, g.constant(1, F32), 1)


def elements(g: Graph, vector: Tensor, count: int, what: str) -> list[Tensor]:
    g.check(dims.equal(vector.size, count), f"{what} has {{}} values; it must have {count}", vector.size)
    vector = g.reshape(vector, [count])
    return [g.reshape(g.slice(vector, 0, position, 1), ()) for position in range(count)]


def by_scales(g: Graph, shape: Sequence[Dim], scales: Tensor, *, only_up: bool = False) -> list[ResizeAxis]:
    each = elements(g, scales, len(shape), "scales")
    valid = ((scales >= 1) if only_up else (scales > 0)) & (scales < float("inf"))
    g.check(dims.all_of(*g.sizes(valid)), f"scales must be finite and {'at least 1' if only_up else 'positive'}")
    lengths = [_exact_length(g, size, scalar_value(scale)) for size, scale in zip(shape, each, strict=True)]
    if None in lengths:
        computed = _read_lengths(g, g.reshape(scales, [len(shape)]) * g.cast(g.from_sizes(shape), F32))
    else:
        computed = [0] * len(shape)
    rows = zip(shape, lengths, computed, each, g.sizes(g.equal(scales, 1)), strict=True)
    return [ResizeAxis(size, read if exact is None else exact, scale, unit) for size, exact, read, scale, unit in rows]


def _exact_length(g: Graph, size: Dim, scale: float | None) -> Dim | None:
    """`float32(size) * scale`, truncated, where that is known without waiting for the program."""
    if scale is None:
        return None
    if scale == 1:
        return size
    if isinstance(size, int):
        return int(min(float(F32.type(size) * F32.type(scale)), dims.MAX_SIZE))
    numerator, denominator = scale.as_integer_ratio()
    odd = numerator // (numerator & -numerator)
    if numerator <= _SIMPLE_NUMERATOR and denominator <= _EXACT and g.assume(dims.at_most(size * odd, _EXACT)):
        return size * numerator // denominator
    return None


def _read_lengths(g: Graph, lengths: Tensor) -> list[Dim]:
    whole = g.cast(g.minimum(lengths, dims.MAX_SIZE), I64)
    return g.sizes(g.maximum(whole, 0), 0, dims.MAX_SIZE)


def by_sizes(g: Graph, shape: Sequence[Dim], sizes: Tensor, policy: str) -> list[ResizeAxis]:
    lengths = g.sizes(sizes)
    require(len(lengths) == len(shape), f"sizes has {len(lengths)} values; it must have {len(shape)}")
    axes = []
    for size, length in zip(shape, lengths, strict=True):
        g.check(dims.at_most(0, length), "size {} is negative", length)
        if size == length:
            axes.append(unchanged(g, size))
            continue
        alike = dims.equal(dims.less(0, size), dims.less(0, length))
        g.check(alike, "no positive scale takes size {} to {}", size, length)
        scale = g.tensor(length, F32) / g.tensor(size, F32)
        scale = g.where(g.tensor(size, I64) > 0, scale, 1)
        axes.append(ResizeAxis(size, length, scale, dims.equal(size, length)))
    if policy == "stretch":
        return axes
    require(policy in ("not_larger", "not_smaller"), f"keep_aspect_ratio_policy {policy!r} is not supported")
    scale = functools.reduce(g.minimum if policy == "not_larger" else g.maximum, [axis.scale for axis in axes])
    scaled = scale * g.cast(g.from_sizes(shape), F32)
    whole = g.apply(ops.FLOOR, scaled)
    lengths = _read_lengths(g, g.where(scaled - whole >= 0.5, whole + 1, whole))
    [unscaled] = g.sizes(g.equal(scale, 1))
    return [ResizeAxis(size, length, scale, unscaled) for size, length in zip(shape, lengths, strict=True)]


def source_coordinates(g: Graph, axis: ResizeAxis, mode: str) -> Tensor:
    """Where each output lies in the input. A scale of 1 maps an axis to itself, whatever the mode."""
    outputs = g.cast(g.iota(axis.length), F32)
    return g.where(g.equal(axis.scale, 1), outputs, _transform(g, outputs, axis, mode))


def _transform(g: Graph, outputs: Tensor, axis: ResizeAxis, mode: str) -> Tensor:
    size, length, scale = g.tensor(axis.size, F32), g.tensor(axis.length, F32), axis.scale
    match mode:
        case "asymmetric":
            return outputs / scale
        case "half_pixel":
            return (outputs + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return g.where(length > 1, (outputs + 0.5) / scale - 0.5, 0)
        case "tf_half_pixel_for_nn":
            return (outputs + 0.5) / scale
        case "align_corners":
            return g.where(length > 1, outputs * (size - 1) / (length - 1), 0)
        case "half_pixel_symmetric":
            offset = size / 2 * (1 - length / (scale * size))
            return g.cast(g.cast(offset, F64) + (g.cast(outputs, F64) + 0.5) / g.cast(scale, F64) - 0.5, F32)
        case "tf_crop_and_resize":
            start, end = axis.crop or (g.constant(0, F32), g.constant(1, F32))
            spread = start * (size - 1) + outputs * (end - start) * (size - 1) / (length - 1)
            return g.where(length > 1, spread, (start + end) * 0.5 * (size - 1))
    raise Declined(f"coordinate_transformation_mode {mode!r} is not supported")
