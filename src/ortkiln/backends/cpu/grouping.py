"""Finds the float32 convolutions whose filters read one channel each, or a small group."""

from __future__ import annotations

from ortkiln.backends.cpu.kernels.depthwise import DEPTHWISE, GROUPED, DepthwiseAttrs
from ortkiln.backends.cpu.kernels.filters import Tile, is_finite, pack_filters
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.convolution import zero_padded
from ortkiln.graph.core import F32, Tensor

_MOST_TAPS = 32  # in a row of a window, which is spelled out
_LARGEST_GROUP = 32


def separate_channels(g: Graph, node: Tensor, lanes: int) -> Tensor | None:
    """Either kind ends in a reshape, which is the node that this replaces."""
    if node.dtype != F32 or node.is_constant or node.size == 0:
        return None
    return _as_grouped(g, node, lanes) if node.args[0].op is ops.TRANSPOSE else _as_depthwise(g, node)


def _as_depthwise(g: Graph, node: Tensor) -> Tensor | None:
    [total] = node.args
    if total.op is not ops.REDUCE or total.get(ops.ReduceAttrs).kind is not ops.ADD or total.args[0].op is not ops.MUL:
        return None
    taps, weights = total.args[0].args
    if not weights.is_constant or weights.size == 1 or not (found := zero_padded(taps)):
        return None
    image, rows, columns = found
    leading = taps.shape[: image.rank - 1]
    if (
        total.shape != (*leading, *[1] * (image.rank - 2), image.shape[-1])
        or weights.shape != taps.shape[len(leading) :]
    ):
        return None
    if columns.taps > _MOST_TAPS or dims.bounds(leading[-1])[1] < 2 or not is_finite(weights):
        return None
    weights = g.reshape(weights, (rows.taps, columns.taps, weights.shape[-1]))
    result = g.node(DEPTHWISE, [image, weights], (*leading, image.shape[-1]), F32, DepthwiseAttrs(rows, columns))
    return g.reshape(result, node.shape)


def _as_grouped(g: Graph, node: Tensor, lanes: int) -> Tensor | None:
    """As a product for each group, it would fill few lanes, and take two copies to put the groups side by side."""
    [joined] = node.args
    [product], rank = joined.args, joined.rank
    if product.op is not fused.DENSE or joined.get(ops.TransposeAttrs).perm != (*range(1, rank - 1), 0, rank - 1):
        return None
    taps, filters = product.args[:2]
    if taps.dtype != F32 or not filters.is_constant or product.get(ops.ContractAttrs)[:2] != (1, rank - 2):
        return None
    groups, *_, group, count = map(dims.static, filters.shape)
    fits = count == group <= _LARGEST_GROUP and 0 in (lanes % group, group % lanes) and groups * group >= lanes
    if not fits or not (found := zero_padded(taps, grouped=True)) or (found[2].taps * group) > 4 * _MOST_TAPS:
        return None
    by_filter = (groups, *[1] * (rank - 2), group)
    if not is_finite(filters) or any(extra.size != 1 and extra.shape != by_filter for extra in product.extras):
        return None
    (image, rows, columns), channels = found, groups * group
    weights = g.reshape(g.move_axis(filters, 0, -2), (rows.taps * columns.taps, group, channels))
    operands = [g.reshape(image, (*image.shape[:-2], channels)), pack_filters(g, weights, Tile(1), lanes)]
    operands += [g.reshape(extra, () if extra.size == 1 else [channels]) for extra in product.extras]
    shape, attrs = (*joined.shape[:-2], channels), DepthwiseAttrs(rows, columns, group)
    return g.reshape(g.node(GROUPED, operands, shape, F32, attrs, product.epilogue), node.shape)
