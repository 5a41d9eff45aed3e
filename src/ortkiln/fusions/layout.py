"""Moves transposes and reshapes below the operators that read them.

Transposes then meet and cancel, so a network of convolutions stays channels-last from end to end. And elementwise
steps come to stand next to the contraction that they follow, into which they can be fused.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.indexing import keeps_order, reshape_groups, underlying
from ortkiln.graph.op import Op
from ortkiln.graph.rewriting import Uses

T = TypeVar("T")

_MANY_CHANNELS = 8


def _inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def _permuted(items: Sequence[T], perm: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[axis] for axis in perm)


def _with_rank(g: Graph, x: Tensor, rank: int) -> Tensor:
    return g.reshape(x, (1,) * (rank - x.rank) + x.shape)


def _transposed(g: Graph, x: Tensor, perm: Sequence[int]) -> Tensor:
    """Moving only axes of size 1 is a reshape, which needs no memory of its own."""
    if x.size == 1:
        return g.reshape(x, ())
    x = _with_rank(g, x, len(perm))
    if underlying(x).op is ops.IOTA and x.size in x.shape:  # Transposed, it would fold into a table of indices.
        return g.reshape(x, _permuted(x.shape, perm))
    result = g.transpose(x, perm)
    if result.op is ops.TRANSPOSE and _moves_nothing(result):
        return g.reshape(result.args[0], result.shape)
    return result


def _moves_nothing(transpose: Tensor) -> bool:
    real = [
        axis for axis, size in zip(transpose.get(ops.TransposeAttrs).perm, transpose.shape, strict=True) if size != 1
    ]
    return real == sorted(real)


def _is_movable(x: Tensor) -> bool:
    """Whether this is a transpose to sink. That of sliding windows stays: it keeps their channels last."""
    if x.op is not ops.TRANSPOSE or x.is_constant:
        return False
    source = x.args[0]
    while source.op is ops.SLICE:
        source = source.args[0]
    return source.op is not ops.WINDOW


class ViewSinker:
    def __init__(self) -> None:
        self._products: set[Tensor] = set()  # contractions, and the elementwise steps after them
        self._normalized: set[Tensor] = set()  # likewise for group normalizations

    def __call__(self, g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        if node.is_constant or not node.args or node.size == 0:
            return None
        x = node.args[0]
        if node.op in (ops.CONTRACT, fused.BLOCK_DENSE):
            self._products.add(node)
        elif node.op.is_elementwise:
            grouped = self._on_groups(g, node)
            return self._elementwise(g, node.op, node.args, node) if grouped is None else grouped
        elif node.op is fused.NORMALIZE:
            return self._normalize_groups(g, node)
        elif node.op is ops.TRANSPOSE:
            return g.reshape(_transposed(g, x, node.get(ops.TransposeAttrs).perm), node.shape)
        elif node.op is fused.SOFTMAX and keeps_order(x) and x.args[0].shape[-1:] == x.shape[-1:]:
            return _view_like(g, x, g.node(fused.SOFTMAX, x.args, x.args[0].shape, x.dtype))
        elif node.op is ops.RESHAPE and x.op is ops.RESHAPE:
            return g.node(ops.RESHAPE, x.args, node.shape, x.dtype) if x.args[0].shape != node.shape else x.args[0]
        elif node.op is ops.CONCAT:
            return _concat(g, node)
        elif _is_movable(x):
            return _reshape(g, node) if node.op is ops.RESHAPE else _by_axes(g, node)
        return None

    def _normalize_groups(self, g: Graph, node: Tensor) -> Tensor | None:
        """Rows that are groups of an image's channels are normalized where they lie."""
        [rows], (epsilon, center) = node.args, node.get(fused.NormalizeAttrs)
        image = _image_in_rows(rows)
        if image is None or not center:
            return None
        attrs = fused.GroupAttrs(dims.static(dims.product(rows.shape[1:-1])), epsilon)
        return self._as_rows(g, g.node(fused.GROUP_NORMALIZE, [image], image.shape, node.dtype, attrs), node)

    def _on_groups(self, g: Graph, node: Tensor) -> Tensor | None:
        """PyTorch gives each group a gain and a bias before it restores the image's shape."""
        moving = [arg for arg in node.args if not arg.is_constant]
        image = _image_in_rows(moving[0]) if len(moving) == 1 and moving[0].shape == node.shape else None
        if image is None or image not in self._normalized or node.rank != 3:
            return None
        groups, channels, args = node.shape[1], image.shape[-1], []
        for arg in node.args:
            if not arg.is_constant:
                args.append(image)
            elif arg.size == 1:
                args.append(g.reshape(arg, ()))
            elif arg.shape in ((groups, 1), (1, groups, 1)):
                args.append(g.reshape(g.broadcast(arg, (1, groups, channels // groups)), [channels]))
            else:
                return None
        return self._as_rows(g, g.node(node.op, args, image.shape, node.dtype), node)

    def _as_rows(self, g: Graph, image: Tensor, like: Tensor) -> Tensor:
        self._normalized.add(image)
        return g.reshape(g.move_axis(image, -1, 1), like.shape)

    def _elementwise(self, g: Graph, op: Op, args: Sequence[Tensor], like: Tensor, *, moved: bool = False) -> Tensor:
        """The operator on `args`, which has the shape `like.shape` and the type `like.dtype`."""
        full = [arg for arg in args if arg.shape == like.shape and not arg.is_constant]
        products = [arg for arg in full if self._is_product(arg)]
        view = next((arg for arg in products or full if _is_movable(arg) or products), None)
        # Moving one transpose transposes the other operands, and moving those in turn would never end.
        if any(arg in self._products for arg in products) or (moved and not products) or like.size == 1:
            view = None
        inner: list[Tensor | None] = [None]
        if view is not None and view.op is ops.TRANSPOSE:
            inner = [_transposed(g, arg, _inverse(view.get(ops.TransposeAttrs).perm)) for arg in args]
        elif view is not None:
            inner = [_before_reshape(g, arg, view) for arg in args]
        operands = [arg for arg in inner if arg is not None]
        if view is not None and len(operands) == len(args):
            source = g.leaf(op, view.args[0].shape, like.dtype)
            return _view_like(g, view, self._elementwise(g, op, operands, source, moved=True))
        result = g.node(op, args, like.shape, like.dtype)
        if products:
            self._products.add(result)
        return result

    def _is_product(self, x: Tensor) -> bool:
        while x.op is ops.TRANSPOSE or keeps_order(x):
            if x.op is ops.RESHAPE and x.args[0].op is ops.TRANSPOSE:
                return False  # this takes a copy, which all its users should share
            x = x.args[0]
        return x in self._products


def _image_in_rows(rows: Tensor) -> Tensor | None:
    """The image, with its channels last, if `rows` is `[n, groups, rest]` or `[n, rest]` of it with them first."""
    view = rows.args[0] if rows.op is ops.RESHAPE else rows
    if not _is_movable(view) or rows.rank not in (2, 3) or view.rank < 3 or view.shape[0] != rows.shape[0]:
        return None
    groups, channels = dims.product(rows.shape[1:-1]), view.shape[1]
    is_channels_first = view.get(ops.TransposeAttrs).perm == (0, view.rank - 1, *range(1, view.rank - 1))
    divides = isinstance(groups, int) and isinstance(channels, int) and channels % groups == 0
    return view.args[0] if is_channels_first and divides else None


def _view_like(g: Graph, view: Tensor, x: Tensor) -> Tensor:
    if view.op is ops.TRANSPOSE:
        return g.transpose(x, view.get(ops.TransposeAttrs).perm)
    return g.node(view.op, [x], view.shape, x.dtype, view.attrs)


def _before_reshape(g: Graph, operand: Tensor, view: Tensor) -> Tensor | None:
    """An operand of an elementwise operator on `view`, for the same operator on what `view` reshapes."""
    shape = view.args[0].shape
    if operand.size == 1:
        return g.reshape(operand, ())
    if keeps_order(operand) and operand.args[0].shape == shape and operand.shape == view.shape:
        return operand.args[0]
    operand = _with_rank(g, operand, view.rank)
    if view.op is ops.SLICE:
        narrow = [1 if own == 1 else size for own, size in zip(operand.shape, shape, strict=True)]
        return g.node(ops.SLICE, [operand], narrow, operand.dtype, view.attrs)
    spread, narrow = list(operand.shape), list(shape)
    groups = reshape_groups(shape, view.shape)
    for before, after in groups:
        if all(operand.shape[axis] == 1 for axis in after):
            narrow[before.start : before.stop] = [1] * len(before)
        else:
            spread[after.start : after.stop] = view.shape[after.start : after.stop]
    last = groups[-1][1]
    if tuple(spread[last.start :]) != operand.shape[last.start :]:
        return None  # finding its elements would take a division in every lane
    operand = g.broadcast(operand, spread)
    source = underlying(operand) if operand.op is ops.RESHAPE else operand
    return source if source.shape == tuple(narrow) else g.node(ops.RESHAPE, [source], narrow, operand.dtype)


def _reshape(g: Graph, node: Tensor) -> Tensor | None:
    """Possible where the axes that it merges were neighbours before the transpose too."""
    [transposed] = node.args
    perm, groups = transposed.get(ops.TransposeAttrs).perm, reshape_groups(transposed.shape, node.shape)
    if transposed.size != node.size:
        return None
    real = [axis for axis, size in enumerate(transposed.args[0].shape) if size != 1]
    runs = []
    for before, after in groups:
        places = [real.index(perm[axis]) for axis in before if transposed.shape[axis] != 1]
        if not places:
            places = [-1]
        if places != list(range(places[0], places[0] + len(places))):
            return _shuffled_pixels(g, node)
        runs.append((places[0], after))
    order = [axis for _, after in sorted(runs, key=lambda run: run[0]) for axis in after]
    order.sort(key=lambda axis: axis > 0 or node.shape[0] != 1)  # A batch of 1 stays first, as a larger one would.
    return g.transpose(g.reshape(transposed.args[0], _permuted(node.shape, order)), _inverse(order))


def _shuffled_pixels(g: Graph, node: Tensor) -> Tensor | None:
    """DepthToSpace takes a copy, which keeps the channels last if they fill a vector: a convolution will follow."""
    [blocks] = node.args
    if (
        blocks.rank != 6
        or blocks.get(ops.TransposeAttrs).perm[1] < 3
        or not isinstance(channels := blocks.shape[1], int)
    ):
        return None
    batch, _, *sizes = blocks.shape
    pixels = sizes[0] * sizes[1], sizes[2] * sizes[3]
    if channels < _MANY_CHANNELS or node.shape != (batch, channels, *pixels):
        return None
    return g.move_axis(g.reshape(g.move_axis(blocks, 1, -1), (batch, *pixels, channels)), -1, 1)


def _concat(g: Graph, node: Tensor) -> Tensor | None:
    moving = [part for part in node.args if not part.is_constant]
    perms = {part.get(ops.TransposeAttrs).perm if part.op is ops.TRANSPOSE else None for part in moving}
    if len(perms) != 1 or (perm := perms.pop()) is None:
        return None
    parts = [g.transpose(part, _inverse(perm)) for part in node.args]
    shape = _permuted(node.shape, _inverse(perm))
    attrs = ops.ConcatAttrs(perm[node.get(ops.ConcatAttrs).axis])
    return g.transpose(g.node(ops.CONCAT, parts, shape, node.dtype, attrs), perm)


def _by_axes(g: Graph, node: Tensor) -> Tensor | None:
    """For operators that treat each axis by itself."""
    transposed, *rest = node.args
    perm, attrs = transposed.get(ops.TransposeAttrs).perm, node.attrs
    back = _inverse(perm)
    if isinstance(attrs, ops.SliceAttrs):
        attrs = attrs._replace(starts=_permuted(attrs.starts, back), steps=_permuted(attrs.steps, back))
    elif isinstance(attrs, ops.PadAttrs):
        attrs = ops.PadAttrs(_permuted(attrs.lows, back))
    elif isinstance(attrs, ops.ReduceAttrs):
        attrs = attrs._replace(axes=tuple(sorted(perm[axis] for axis in attrs.axes)))
    elif node.op is ops.GATHER and node.rank == transposed.rank:
        rest = [_transposed(g, index, back) for index in _permuted(rest, back)]
    else:
        return None
    result = g.node(node.op, [*transposed.args, *rest], _permuted(node.shape, back), node.dtype, attrs)
    return g.transpose(result, perm)
