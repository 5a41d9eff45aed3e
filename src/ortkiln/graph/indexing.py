"""Where an element of a view lies in its operand."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from ortkiln.graph import dims, ops
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim, Shape


def keeps_order(tensor: Tensor) -> bool:
    """Whether this is a view of all its operand's elements, in the same order."""
    return tensor.op is ops.RESHAPE or (tensor.op is ops.SLICE and tensor.get(ops.SliceAttrs).whole)


def is_update(node: Tensor) -> bool:
    return node.op is ops.SCATTER and node.get(ops.ScatterAttrs).update


def underlying(tensor: Tensor) -> Tensor:
    """The tensor beneath such views, whose memory can serve for both."""
    while keeps_order(tensor):
        tensor = tensor.args[0]
    return tensor


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    return dims.total(position * stride for position, stride in zip(index, dims.strides(shape), strict=True))


def unravel(flat: Dim, shape: Sequence[Dim]) -> Shape:
    """The inverse of `ravel`, spelled so that the divisions cancel wherever neighbouring axes are raveled again."""
    index: list[Dim] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes):
        rest = 0 if axis == axes[0] else flat // shape[axis]
        index[axis], flat = flat - rest * shape[axis], rest
    return tuple(index)


@lru_cache(1024)
def reshape_groups(source: Shape, target: Shape) -> Sequence[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    ends: dict[Dim, int] = {}
    size: Dim = 1
    for axis, dim in enumerate(source):
        size = size * dim
        ends[size] = axis + 1
    cuts, size = [(0, 0)], 1
    for axis, dim in enumerate(target):
        size = size * dim
        if dim != 1 and cuts[-1][0] < ends.get(size, 0) < len(source):
            cuts.append((ends[size], axis + 1))
    cuts.append((len(source), len(target)))
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in pairwise(cuts)]


def beneath_views(tensor: Tensor) -> Tensor:
    while tensor.op.is_view:
        tensor = tensor.args[0]
    return tensor


def broadcast_index(index: Sequence[Dim], shape: Shape) -> Shape:
    """The element that an operand of this shape gives to an elementwise operator."""
    return tuple(0 if size == 1 else at for size, at in zip(shape, index[len(index) - len(shape) :], strict=True))


def source_index(view: Tensor, index: Shape) -> Shape:
    source = view.args[0].shape
    if view.op is ops.RESHAPE:
        result: list[Dim] = []
        for before, after in reshape_groups(source, view.shape):
            flat = ravel(index[after.start : after.stop], view.shape[after.start : after.stop])
            result += unravel(flat, source[before.start : before.stop])
        return tuple(result)
    if view.op is ops.TRANSPOSE:
        return tuple(index[view.get(ops.TransposeAttrs).perm.index(axis)] for axis in range(view.rank))
    if view.op is ops.BROADCAST:
        sizes = zip(index, source, view.shape, strict=True)
        return tuple(at if own == size else at * (1 - dims.equal(own, 1)) for at, own, size in sizes)
    if view.op is ops.SLICE:
        starts, steps, _ = view.get(ops.SliceAttrs)
        return tuple(start + at * step for at, start, step in zip(index, starts, steps, strict=True))
    result = list(index[: len(source)])
    for axis, step, dilation, tap in zip(*view.get(ops.WindowAttrs), index[len(source) :], strict=True):
        result[axis] = result[axis] * step + tap * dilation
    return tuple(result)


def offset_beneath_views(tensor: Tensor, index: Sequence[Dim]) -> Dim:
    """Where an element lies in `beneath_views(tensor)`."""
    while tensor.op.is_view:
        tensor, index = tensor.args[0], source_index(tensor, tuple(index))
    return ravel(index, tensor.shape)
