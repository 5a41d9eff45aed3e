"""The GPUs' table of kernels, and the fitting of a graph to it."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.backends.gpu.kernels import attention, block_products, loops, products, scattering, sorting
from ortkiln.backends.gpu.kernels.kernel import GpuKernel
from ortkiln.backends.gpu.targets import MOST_READS
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F16, F32, I32, I64, Tensor
from ortkiln.graph.fused import has_fused_type
from ortkiln.graph.indexing import beneath_views
from ortkiln.graph.rewriting import prune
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

# A reduction with few results is shared among more teams, as long as each gets this many terms.
_TERMS_PER_TEAM, _BUSY_TEAMS = 4096, 1024
_MOST_PARTS = 4  # of a concatenation, into which a longer one is split


def prepare(g: Graph, precision: str) -> None:
    """Afterwards every contraction is a `product`, and no node has more operands than a kernel can read."""
    expand_fused(g, KERNELS, precision)
    pack_operands(g, KERNELS, precision)
    prune(g)


def _fits(node: Tensor, precision: str) -> bool:
    return len(node.args) <= MOST_READS and has_fused_type(node)


def _with_precision(g: Graph, node: Tensor, precision: str) -> Tensor:
    assert isinstance(node.attrs, (fused.BlockDenseAttrs, attention.RunningAttrs))
    return g.like(node, node.args, node.attrs._replace(precision=precision))


def _product(g: Graph, node: Tensor, precision: str) -> Tensor:
    a, b, *extras = node.args
    if a.dtype != F32:
        precision = "exact"
    elif b.is_constant and (precision == "fp16" or _is_widened_half(b)):
        b = g.beneath_views(b, lambda weights: g.cast(weights, F16))  # half the memory, and half the reading
    attrs = node.get(ops.ContractAttrs)._replace(precision=precision)
    return g.node(products.PRODUCT, [a, b, *extras], node.shape, node.dtype, attrs, node.epilogue)


def _is_widened_half(x: Tensor) -> bool:
    x = beneath_views(x)
    return x.op is ops.CAST and x.args[0].dtype == F16


def _split_concat(g: Graph, node: Tensor, precision: str) -> Tensor | None:
    if len(node.args) <= MOST_READS:
        return None
    axis = node.get(ops.ConcatAttrs).axis
    runs = [node.args[at : at + _MOST_PARTS] for at in range(0, len(node.args), _MOST_PARTS)]
    return _joined(g, [_joined(g, run, axis) for run in runs], axis)


def _joined(g: Graph, parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = [*parts[0].shape]
    shape[axis] = dims.total(part.shape[axis] for part in parts)
    return g.node(ops.CONCAT, parts, shape, parts[0].dtype, ops.ConcatAttrs(axis=axis))


def _scatter_last(g: Graph, node: Tensor, precision: str) -> Tensor | None:
    """All updates at once put their numbers forward for their places. The greatest wins, as it would in order."""
    if node.attrs != ops.ScatterAttrs(kind=None) or not scattering.collides_often(node):
        return None
    x, updates, *indices = node.args
    numbers = g.reshape(g.cast(g.iota(updates.size), I32) + 1, updates.shape)
    winners = g.node(ops.SCATTER, [g.full(x.shape, 0, I32), numbers, *indices], x.shape, I32, ops.ScatterAttrs(ops.MAX))
    offered = g.pad(g.reshape(updates, [updates.size]), [1], [0])
    return g.where(winners > 0, g.node(ops.GATHER, [offered, g.cast(winners, I64)], x.shape, x.dtype), x)


def _reduce_in_parts(g: Graph, node: Tensor, precision: str) -> Tensor | None:
    attrs = node.get(ops.ReduceAttrs)
    terms = dims.product(node.args[0].shape[axis] for axis in attrs.axes)
    if dims.bounds(terms)[1] < 4 * _TERMS_PER_TEAM or dims.estimate(node.size) >= _BUSY_TEAMS:
        return None
    parts = dims.clamp(terms // _TERMS_PER_TEAM, 1, dims.ceil_div(_BUSY_TEAMS, dims.maximum(node.size, 1)))
    totals = g.node(ops.REDUCE, node.args, (parts, node.size), node.dtype, attrs._replace(parts=parts))
    return g.reshape(g.reduce(attrs.kind, totals, [0]), node.shape)


KERNELS: Kernels[str, GpuKernel] = by_operator(
    *(KernelSpec(op, [loops.materialize]) for op in ops.BY_NAME.values() if op.is_fusible and op is not ops.CONCAT),
    KernelSpec(ops.CONCAT, [loops.materialize], pack=_split_concat),
    KernelSpec(ops.VERIFY, [loops.verify]),
    KernelSpec(ops.REDUCE, [loops.reduce], pack=_reduce_in_parts),
    KernelSpec(ops.SCAN, [loops.scan]),
    KernelSpec(ops.SCATTER, [scattering.start, scattering.scatter], pack=_scatter_last),
    KernelSpec(
        ops.ARGSORT,
        [sorting.argsort],
        pack=lambda g, node, precision: sorting.sort_in_runs(g, node),
        stores=lambda node: read_with_strides(*node.args),
    ),
    KernelSpec(sorting.MERGE, [sorting.merge]),
    KernelSpec(ops.CONTRACT, pack=_product),
    KernelSpec(fused.DENSE, accepts=_fits, pack=_product),
    KernelSpec(products.PRODUCT, [products.thin_product, products.tiled_product]),
    KernelSpec(
        fused.BLOCK_DENSE,
        [block_products.thin_block_product, block_products.tiled_block_product],
        accepts=_fits,
        pack=_with_precision,
        stores=lambda node: read_in_order(*node.args[:4]),
        rereads=broadcasts_extra,
    ),
    KernelSpec(fused.SOFTMAX, [loops.softmax], accepts=_fits),
    KernelSpec(fused.NORMALIZE, [loops.normalize], accepts=_fits, rereads=broadcasts_extra),
    KernelSpec(fused.ATTENTION, accepts=lambda node, precision: len(node.args) < MOST_READS, expand=attention.expand),
    KernelSpec(
        attention.RUNNING_ATTENTION, [attention.thin_attention, attention.tiled_attention], pack=_with_precision
    ),
)
