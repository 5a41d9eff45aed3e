"""Takes apart convolutions whose dilation puts many of their taps in the padding, as in atrous pyramid pooling."""

from __future__ import annotations

from functools import reduce
from itertools import product
from operator import add
from typing import NamedTuple

from ortkiln.backends.cpu.kernels.filters import is_finite
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.convolution import Slide, zero_padded
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.dims import Dim

_LEAST_DILATION, _LEAST_CHANNELS, _MOST_TAPS = 6, 128, 9
_MOST_USED = 0.85  # of the products


class _Overlap(NamedTuple):
    """The results along one axis for which a tap lies in the image."""

    first: Dim
    length: Dim
    source: Dim  # the first's place in the image


def _overlaps(slide: Slide, size: Dim, count: Dim) -> list[_Overlap]:
    shifts = [tap * slide.dilation - slide.low for tap in range(slide.taps)]
    ends = [(dims.clamp(-shift, 0, count), dims.clamp(size - shift, 0, count), shift) for shift in shifts]
    return [
        _Overlap(first, dims.maximum(end - first, 0), dims.clamp(first + shift, 0, size)) for first, end, shift in ends
    ]


def split_dilated(g: Graph, node: Tensor) -> Tensor | None:
    """A product for each tap, over the pixels that it reaches, and their sum."""
    if node.op is not fused.DENSE or node.rank != 4 or node.get(ops.ContractAttrs).batch:
        return None
    taps, filters = node.args[:2]
    if taps.dtype != F32 or not filters.is_constant or filters.rank != 4 or not (found := zero_padded(taps)):
        return None
    image, *slides = found
    if any(slide.step > 1 or slide.dilation < _LEAST_DILATION for slide in slides):
        return None
    if slides[0].taps * slides[1].taps > _MOST_TAPS or dims.estimate(image.shape[-1]) < _LEAST_CHANNELS:
        return None
    rows, columns = (_overlaps(slide, image.shape[axis], node.shape[axis]) for axis, slide in enumerate(slides, 1))
    used = dims.product(dims.total(each.length for each in side) for side in (rows, columns))
    if (
        not 0
        < dims.estimate(used)
        <= _MOST_USED * dims.estimate(len(rows) * len(columns) * dims.product(node.shape[1:3]))
    ):
        return None
    if not is_finite(filters):
        return None
    terms = []
    for (i, row), (j, column) in product(enumerate(rows), enumerate(columns)):
        if row.length != 0 and column.length != 0:
            shape = (node.shape[0], row.length, column.length)
            reached = ops.SliceAttrs((0, row.source, column.source, 0), (1,) * 4)
            pixels = g.node(ops.SLICE, [image], (*shape, image.shape[-1]), F32, reached)
            weights = g.reshape(g.slice(g.slice(filters, 0, i, 1), 1, j, 1), filters.shape[2:])
            term = g.node(fused.DENSE, [pixels, weights], (*shape, node.shape[-1]), F32, ops.ContractAttrs(0, 1))
            padding = ops.PadAttrs((0, row.first, column.first, 0))
            terms.append(g.node(ops.PAD, [term, g.constant(0, F32)], node.shape, F32, padding))
    return fused.finish(g, node, reduce(add, terms))
