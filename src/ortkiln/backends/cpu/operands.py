"""Chooses the instruction for a product, and brings its operands into the types and order that this needs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ortkiln.graph import dims, fused, ops, storage
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.convolution import Convolution, as_any_convolution
from ortkiln.graph.core import F32, I8, I32, U8, Tensor
from ortkiln.graph.indexing import beneath_views, ravel, source_index
from ortkiln.graph.source import ElementType
from ortkiln.targets import Dot, InstructionSet

_LEAST_QUERIES, _LEAST_COLUMNS = 32, 256
_FEW_CHANNELS = 4


def choose_dot(node: Tensor, isa: InstructionSet, *, bfloat16: bool) -> Dot:
    a, b = node.args[:2]
    if a.dtype == F32:
        # Only weights are worth it, as they are converted once. Copying windows out takes many columns to pay.
        is_viewed = _is_in_words(a, Dot.BFLOAT16) or (a.shape[-1] != 1 and _whole_convolution(a) is not None)
        unfolds = not is_viewed and dims.estimate(a.size) > dims.estimate(beneath_views(a).size)
        pays = b.is_constant and (not unfolds or dims.estimate(b.shape[-1]) >= _LEAST_COLUMNS)
        return Dot.BFLOAT16 if bfloat16 and pays and Dot.BFLOAT16 in isa.dots else Dot.FLOAT
    return isa.byte_dot


def convert_operands(g: Graph, node: Tensor, dot: Dot) -> Tensor:
    """The same node with the attribute `dot`. Its depth is padded to whole words, which are contiguous."""
    a, b, *extras = node.args
    attrs = node.get(ops.ContractAttrs)._replace(dot=dot)
    if dot is Dot.FLOAT:
        return g.like(node, node.args, attrs)

    def convert(x: Tensor) -> Tensor:
        if dot is Dot.BFLOAT16:
            return _to_bfloat16(g, x)
        if dot is Dot.INT8 and x.dtype == U8:
            return g.bitcast(x ^ 128, I8)
        return g.cast(x, dot.left) if dot is Dot.INT16 else x

    epilogue = node.epilogue
    if dot is Dot.INT8:  # the left operand is now 128 too small
        batch = attrs.batch
        columns = g.reduce(ops.ADD, g.cast(b, I32), range(batch, b.rank - 1)) * 128
        epilogue = epilogue.after_adding(len(extras), I32)
        extras.insert(0, g.reshape(columns, (*b.shape[:batch], *[1] * (node.rank - 1 - batch), b.shape[-1])))
    missing = dims.maximum(-a.shape[-1] % dot.group, 0)
    a = _left_operand(g, a, missing, convert, None if dot is Dot.BFLOAT16 else dot)
    b = g.pad(convert(b), [0] * b.rank, [0] * (b.rank - 2) + [missing, 0])
    return g.node(fused.DENSE, [a, b, *extras], node.shape, node.dtype, attrs, epilogue)


def convert_attention(g: Graph, node: Tensor, isa: InstructionSet, *, bfloat16: bool) -> Tensor:
    """The same node with the attribute `dot`. In bfloat16, each word of the values holds those of two keys."""
    q, keys, values, *extras = node.args
    queries, head, count = *q.shape[-2:], keys.shape[-2]
    # A few queries would not pay for converting a cache of keys.
    many = queries == count or dims.bounds(queries)[0] >= _LEAST_QUERIES
    if not (bfloat16 and Dot.BFLOAT16 in isa.dots and many and head % 2 == 0):
        return node
    narrow = partial(_to_bfloat16, g)
    axis, pairs = values.rank - 2, dims.ceil_div(count, 2)
    values = g.pad(values, [0] * values.rank, [0] * axis + [dims.maximum(2 * pairs - count, 0), 0])
    shape = (*values.shape[:axis], pairs, values.shape[-1])
    halves = (ops.SliceAttrs((*[0] * axis, first, 0), (*[1] * axis, 2, 1)) for first in (0, 1))
    low, high = (g.cast(narrow(g.node(ops.SLICE, [values], shape, F32, half)), I32) for half in halves)
    operands = [q, _left_operand(g, keys, 0, narrow), low | high << 16, *extras]
    return g.like(node, operands, node.get(fused.AttentionAttrs)._replace(dot=Dot.BFLOAT16))


def nearest_bfloat16(builder: Any, x: Any) -> Any:
    """In the high half of an int32, by a `Graph` or a `Code`. Ties round away from zero, in a third of the steps."""
    return builder.where(builder.equal(x, x), builder.bitcast(x, I32) + 0x8000, -1)


def _to_bfloat16(g: Graph, x: Tensor) -> Tensor:
    if x.is_constant:
        return storage.narrow(g, x, ElementType.BFLOAT16)
    return g.cast(nearest_bfloat16(g, x) >> 16, ElementType.BFLOAT16.storage)


def _left_operand(
    g: Graph, a: Tensor, missing: dims.Dim, convert: Callable[[Tensor], Tensor], dot: Dot | None = None
) -> Tensor:
    """A convolution's windows stay a view wherever they can, if need be of a copy of the image."""
    if missing == 0 and _is_contiguous(a):
        return g.beneath_views(a, convert)
    convolution = _whole_convolution(a)
    x = convolution.image if convolution else a
    padded = g.pad(convert(x), [0] * x.rank, [0] * (x.rank - 1) + [missing])
    if dot and convolution and dims.bounds(x.shape[-1])[1] <= _FEW_CHANNELS:
        stored = _planes_of_words(g, padded, dot)
    else:
        stored = g.node(ops.CAST, [padded], padded.shape, padded.dtype)  # no view, so it is stored as it stands
    if convolution is None:
        return stored
    windows = convolution.windows
    shape = replaced(windows.shape, x.rank - 1, stored.shape[-1])
    return g.transpose(g.node(ops.WINDOW, [stored], shape, stored.dtype, windows.attrs), convolution.perm)


def _planes_of_words(g: Graph, image: Tensor, dot: Dot) -> Tensor:
    """The channels joined into int32 words. Vectors then run along pixels, as channels would not fill them."""
    parts = g.reshape(g.cast(image, I32), (*image.shape[:-1], image.shape[-1] // dot.group, dot.group))
    bits = 32 // dot.group
    parts = (g.move_axis(parts, -2, 0) & 2**bits - 1) << g.constant(range(0, 32, bits), I32)
    words = g.node(ops.FOLD, [parts], (*parts.shape[:-1], 1), I32, ops.ReduceAttrs(ops.ADD, (parts.rank - 1,)))
    return g.move_axis(g.reshape(words, words.shape[:-1]), 0, -1)


def _whole_convolution(a: Tensor) -> Convolution | None:
    """If `a` is all of a convolution's windows."""
    convolution = as_any_convolution(a)
    return convolution if convolution and convolution.used is convolution.windows else None


def _is_in_words(x: Tensor, dot: Dot) -> bool:
    return x.shape[-1] % dot.group == 0 and _is_contiguous(x)


def _is_contiguous(x: Tensor) -> bool:
    """Whether the last axis runs through neighbouring elements of the tensor beneath the views."""
    counters = [dims.symbol(f"axis{axis}") for axis in range(x.rank)]
    index: dims.Shape = tuple(counter.dim for counter in counters)
    while x.op.is_view:
        x, index = x.args[0], source_index(x, index)
    return counters[-1] not in dims.symbols_of([ravel(index, x.shape) - counters[-1].dim])
