"""The CPU's table of kernels, and the fitting of a graph to it."""

from __future__ import annotations

from collections.abc import Container
from functools import partial
from typing import NamedTuple

from ortkiln.backends.codegen.expressions import MULTIPLY_ADD
from ortkiln.backends.cpu.chains import chain_convolutions
from ortkiln.backends.cpu.kernels import (
    attention,
    attention_masks,
    attention_query,
    block_dense,
    byte_depthwise,
    chain,
    dense,
    depthwise,
    groups,
    loops,
    paired_dense,
    peak,
    recurrent,
    rows,
    sorting,
    span,
    winograd,
)
from ortkiln.backends.cpu.kernels.exactness import sensitive_nodes
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.operands import choose_dot, convert_attention, convert_operands
from ortkiln.backends.cpu.requantizing import shorten_requantizing
from ortkiln.backends.cpu.winograd_filters import by_winograd, suits_winograd
from ortkiln.fusions.epilogues import extend_epilogues
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.fused import has_fused_type
from ortkiln.graph.recurrence import RECURRENCE
from ortkiln.graph.rewriting import prune
from ortkiln.options import Options
from ortkiln.steps.kernels import (
    Kernels,
    KernelSpec,
    broadcasts_extra,
    by_operator,
    expand_fused,
    pack_operands,
    read_in_order,
    read_with_strides,
)
from ortkiln.targets import Dot, InstructionSet, Target

_BYTE_PRODUCTS = (paired_dense.PAIRED_DENSE, byte_depthwise.BYTE_DEPTHWISE)
_MOST_TAPS = 49
_FEW_CLASSES = 6
_LONG_ROW, _LONG_FOLD = 64, 16384  # elements


class CpuTuning(NamedTuple):
    isa: InstructionSet | None
    bfloat16: bool
    winograd: bool
    sensitive: Container[Tensor] = ()  # the convolutions that must be summed directly


def prepare(g: Graph, target: Target, options: Options) -> None:
    """Afterwards there is no `contract`, and each fused operator has a kernel and its operands' layout for it."""
    tuning = CpuTuning(target.isa, options.precision == "bf16", options.winograd)
    expand_fused(g, KERNELS, tuning)
    if target.isa:
        shorten_requantizing(g)
    if any(isinstance(node.attrs, ops.ContractAttrs) and node.attrs.depth == 3 for node in g.main.walk()):
        tuning = tuning._replace(sensitive=sensitive_nodes(g))
    if target.isa:
        chain_convolutions(g, target.isa, partial(_stays_dense, tuning=tuning))
    pack_operands(g, KERNELS, tuning)
    # So that whatever makes a product's operand writes it in the narrow type.
    extend_epilogues(
        g,
        (
            fused.DENSE,
            fused.NORMALIZE,
            depthwise.DEPTHWISE,
            depthwise.GROUPED,
            winograd.FROM_WINOGRAD,
            winograd.WINOGRAD,
            *_BYTE_PRODUCTS,
        ),
    )
    prune(g)


def _is_tuned(node: Tensor, tuning: CpuTuning) -> bool:
    return bool(tuning.isa) and has_fused_type(node) and all(x.size != 0 for x in (node, *node.args))


def _takes_winograd(node: Tensor, tuning: CpuTuning) -> bool:
    return tuning.winograd and node not in tuning.sensitive and suits_winograd(node)


def _stays_dense(node: Tensor, tuning: CpuTuning) -> bool:
    """Whether a product has a quicker way than a chain's."""
    assert tuning.isa
    if node.op is not fused.DENSE:
        return False
    return _takes_winograd(node, tuning) or choose_dot(node, tuning.isa, bfloat16=tuning.bfloat16) is not Dot.FLOAT


def _pack_contract(g: Graph, node: Tensor, tuning: CpuTuning) -> Tensor:
    if not _is_tuned(node, tuning):
        return _sum_of_products(g, node)
    if _is_better_swapped(node):
        return _swap_operands(g, node, tuning)
    tuning = tuning._replace(winograd=tuning.winograd and node not in tuning.sensitive)
    return _pack_dense(g, g.node(fused.DENSE, node.args, node.shape, node.dtype, node.attrs), tuning)


def _is_better_swapped(node: Tensor) -> bool:
    """A few queries against many vectors that come at run time. Packing those would take longer than the product."""
    (a, b), attrs = node.args[:2], node.get(ops.ContractAttrs)
    if attrs.depth != 1 or b.dtype != F32 or b.is_constant or b.op is not ops.TRANSPOSE:
        return False
    rows, depth, columns = map(dims.estimate, (dims.product(a.shape[attrs.batch : -1]), *b.shape[-2:]))
    return b.get(ops.TransposeAttrs).perm[-2] == b.rank - 1 and 2 * rows <= depth and 16 * rows <= columns


def _swap_operands(g: Graph, node: Tensor, tuning: CpuTuning) -> Tensor:
    (a, b), batch = node.args, node.get(ops.ContractAttrs).batch
    a = g.reshape(a, (*a.shape[:batch], dims.product(a.shape[batch:-1]), a.shape[-1]))
    operands, shape = [g.move_axis(x, -1, -2) for x in (b, a)], (*a.shape[:batch], b.shape[-1], a.shape[-2])
    swapped = _pack_dense(g, g.node(fused.DENSE, operands, shape, node.dtype, node.attrs), tuning)
    return g.reshape(g.move_axis(swapped, -1, -2), node.shape)


def _pack_dense(g: Graph, node: Tensor, tuning: CpuTuning) -> Tensor:
    isa = tuning.isa
    assert isa

    def pack(node: Tensor, *, bfloat16: bool) -> Tensor:
        dot = choose_dot(node, isa, bfloat16=bfloat16)
        if dot is Dot.INT16 and dot in isa.dots and node.args[1].is_constant:
            paired = paired_dense.pack(g, convert_operands(g, node, Dot.UINT8_INT8), isa)
            if paired is not None:
                return paired
        return dense.pack(g, convert_operands(g, node, dot), isa)

    if _takes_winograd(node, tuning):
        # Winograd's transforms would multiply bfloat16's rounding errors, and it gains more than bfloat16 does.
        return by_winograd(g, node, isa, partial(pack, bfloat16=False))
    return pack(node, bfloat16=tuning.bfloat16)


def _pack_block_dense(g: Graph, node: Tensor, tuning: CpuTuning) -> Tensor:
    assert tuning.isa
    return block_dense.pack(g, node, tuning.isa)


def _pack_integer_depthwise(g: Graph, node: Tensor, tuning: CpuTuning) -> Tensor:
    assert tuning.isa
    return byte_depthwise.pack(g, node, tuning.isa)


def _pack_attention(g: Graph, node: Tensor, tuning: CpuTuning) -> Tensor:
    assert tuning.isa
    return attention_masks.pack(g, convert_attention(g, node, tuning.isa, bfloat16=tuning.bfloat16), tuning.isa.lanes)


def _fits_recurrent(node: Tensor, tuning: CpuTuning) -> bool:
    return _is_tuned(node, tuning) and dims.static(node.shape[-1]) <= recurrent.MOST_HIDDEN


def _pack_recurrent(g: Graph, node: Tensor, tuning: CpuTuning) -> Tensor:
    assert tuning.isa
    return recurrent.pack(g, node, tuning.isa)


def _pack_softmax(g: Graph, node: Tensor, tuning: CpuTuning) -> Tensor | None:
    """A few classes for each pixel would leave most lanes empty, so the lanes hold pixels."""
    if node.rank < 4 or dims.bounds(node.shape[-1])[1] > _FEW_CLASSES:
        return None
    return g.move_axis(fused.softmax_along(g, g.move_axis(node.args[0], -1, 1), 1), 1, -1)


def _pack_reduce(g: Graph, node: Tensor, tuning: CpuTuning) -> Tensor | None:
    if _has_few_long_folds(node) or _pools_large_image(node):
        return _reduce_rows_first(g, node)
    return g.node(ops.FOLD, node.args, node.shape, node.dtype, node.attrs) if _folds_small_windows(node) else None


def _folds_small_windows(node: Tensor) -> bool:
    """Pooling and depthwise convolution. Spelled out, they fuse with the padding before and the steps after."""
    [x] = node.args
    taps = dims.product(x.shape[axis] for axis in node.get(ops.ReduceAttrs).axes)
    if not isinstance(taps, int) or not 0 < taps <= _MOST_TAPS:
        return False
    while x.op is not ops.WINDOW and (x.op.is_view or x.op.is_elementwise):
        x = max(x.args, key=lambda arg: dims.estimate(arg.size))
    return x.op is ops.WINDOW


def _has_few_long_folds(node: Tensor) -> bool:
    """Workers divide a reduction's results among them, so one result would occupy only one."""
    [x], axes = node.args, node.get(ops.ReduceAttrs).axes
    if node.size != 1 or x.rank - 1 not in axes:
        return False
    count, length = dims.estimate(dims.product(x.shape[:-1])), dims.estimate(x.shape[-1])
    return count > 1 and length >= _LONG_ROW and count * length >= _LONG_FOLD


def _pools_large_image(node: Tensor) -> bool:
    """Workers would divide its channels, so each would read a little of every pixel."""
    [x] = node.args
    if x.rank != 4 or node.get(ops.ReduceAttrs).axes != (1, 2):
        return False
    return not isinstance(size := dims.product(x.shape[1:]), int) or size >= 8 * _LONG_FOLD


def _reduce_rows_first(g: Graph, node: Tensor) -> Tensor:
    [x], attrs = node.args, node.get(ops.ReduceAttrs)
    last = attrs.axes[-1]
    return g.like(node, [g.node(ops.REDUCE, [x], replaced(x.shape, last, 1), node.dtype, attrs._replace(axes=(last,)))])


def _sum_of_products(g: Graph, node: Tensor) -> Tensor:
    (a, b), (batch, depth, *_) = node.args, node.get(ops.ContractAttrs)
    outer = a.rank - batch - depth
    a, b = g.cast(a, node.dtype), g.cast(b, node.dtype)
    products = g.reshape(a, (*a.shape, 1)) * g.reshape(b, b.shape[:batch] + (1,) * outer + b.shape[batch:])
    return g.reduce(ops.ADD, products, range(a.rank - depth, a.rank), keepdims=False)


KERNELS: Kernels[CpuTuning, CpuKernel] = by_operator(
    *(KernelSpec(op, [loops.materialize]) for op in ops.BY_NAME.values() if op.is_fusible),
    KernelSpec(MULTIPLY_ADD, [loops.materialize]),
    KernelSpec(ops.VERIFY, [loops.verify]),
    KernelSpec(ops.REDUCE, [loops.reduce], pack=_pack_reduce),
    KernelSpec(ops.SCAN, [loops.scan]),
    KernelSpec(ops.SCATTER, [loops.start_scatter, loops.scatter]),
    KernelSpec(ops.ARGSORT, [sorting.argsort], stores=lambda node: read_with_strides(*node.args)),
    KernelSpec(peak.MULTIPLY, [peak.multiply], stores=lambda node: node.args),
    KernelSpec(ops.CONTRACT, pack=_pack_contract),
    KernelSpec(fused.SOFTMAX, [rows.softmax], accepts=_is_tuned, pack=_pack_softmax),
    KernelSpec(fused.NORMALIZE, [rows.normalize], accepts=_is_tuned, rereads=broadcasts_extra),
    KernelSpec(fused.GROUP_NORMALIZE, accepts=_is_tuned, pack=lambda g, node, tuning: groups.pack(g, node)),
    KernelSpec(groups.BLOCK_MOMENTS, [groups.block_moments]),
    KernelSpec(groups.GROUP_STATISTICS, [groups.group_statistics]),
    KernelSpec(
        fused.DENSE,
        [dense.dense],
        accepts=lambda node, tuning: _is_tuned(node, tuning) and not _is_better_swapped(node),
        pack=_pack_dense,
        stores=lambda node: [*read_with_strides(node.args[0]), node.args[1]],
        rereads=broadcasts_extra,
    ),
    KernelSpec(
        paired_dense.PAIRED_DENSE,
        [paired_dense.paired_dense],
        stores=lambda node: [*read_with_strides(node.args[0]), *node.args[1:6]],
        rereads=broadcasts_extra,
    ),
    KernelSpec(
        fused.INTEGER_DEPTHWISE,
        accepts=lambda node, tuning: byte_depthwise.accepts(node, tuning.isa),
        pack=_pack_integer_depthwise,
    ),
    KernelSpec(
        byte_depthwise.BYTE_DEPTHWISE,
        [byte_depthwise.byte_depthwise],
        stores=byte_depthwise.stores,
        rereads=broadcasts_extra,
    ),
    KernelSpec(fused.SPAN, [span.span], accepts=_is_tuned, pack=lambda g, node, tuning: span.pack(g, node)),
    *(
        KernelSpec(op, [depthwise.depthwise], stores=depthwise.stores, rereads=depthwise.rereads)
        for op in (depthwise.DEPTHWISE, depthwise.GROUPED)
    ),
    KernelSpec(chain.CHAIN, [chain.chain], stores=chain.stores, rereads=chain.rereads),
    KernelSpec(winograd.WINOGRAD, [winograd.winograd], stores=lambda node: node.args[:1], rereads=winograd.rereads),
    KernelSpec(winograd.TO_WINOGRAD, [winograd.to_winograd], rereads=lambda node, position: True),
    KernelSpec(winograd.FROM_WINOGRAD, [winograd.from_winograd], rereads=lambda node, position: position > 0),
    KernelSpec(block_dense.QUANTIZE_BLOCKS, [block_dense.quantize_blocks]),
    KernelSpec(
        fused.BLOCK_DENSE,
        [block_dense.block_dense],
        accepts=_is_tuned,
        pack=_pack_block_dense,
        stores=lambda node: read_in_order(*node.args[:4]),
        rereads=broadcasts_extra,
    ),
    KernelSpec(
        RECURRENCE,
        [recurrent.recurrent],
        accepts=_fits_recurrent,
        pack=_pack_recurrent,
        stores=recurrent.stores,
        rereads=lambda node, position: position > 0,
        rounds=recurrent.rounds,
    ),
    KernelSpec(
        attention_query.ATTEND_SEGMENTS,
        [attention_query.attend_segments],
        stores=attention_masks.stores,
        rereads=lambda node, position: True,
    ),
    KernelSpec(
        fused.ATTENTION,
        [attention.attention],
        accepts=_is_tuned,
        pack=_pack_attention,
        stores=attention_masks.stores,
        rereads=lambda node, position: position > 0,
    ),
)
