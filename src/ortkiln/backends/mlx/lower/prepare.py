"""The order of the rewrites, and those that need no module of their own."""

from __future__ import annotations

from typing import NamedTuple

from ortkiln.backends.mlx.lower import mlx_ops
from ortkiln.backends.mlx.lower.attention import lower_attention
from ortkiln.backends.mlx.lower.formulas import gather_formulas
from ortkiln.backends.mlx.lower.indexing import lower_gather, lower_scatter
from ortkiln.backends.mlx.lower.products import lower_block_dense, lower_contract, lower_depthwise
from ortkiln.fusions.rows import fuse_rows
from ortkiln.graph import fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, F64, Tensor
from ortkiln.graph.fused import finish
from ortkiln.graph.means import pivot
from ortkiln.graph.op import Op
from ortkiln.graph.rewriting import Uses, prune, rewrite
from ortkiln.steps.kernels import Kernels, KernelSpec, by_operator, expand_fused, pack_operands

# On a CPU, MLX adds floats one after the other, so that the error of a sum grows with its length.
_LONGEST_CPU_ROW = 8192


class MlxTuning(NamedTuple):
    precision: str
    on_gpu: bool


def prepare(g: Graph, precision: str, *, on_gpu: bool) -> None:
    tuning = MlxTuning(precision, on_gpu)
    expand_fused(g, _KERNELS, tuning)
    rewrite(g, fuse_rows)  # finds the softmax of an attention that was spelled out
    expand_fused(g, _KERNELS, tuning)
    pack_operands(g, _KERNELS, tuning)
    rewrite(g, _absorb_vector)
    if not on_gpu:
        rewrite(g, _widen)
    gather_formulas(g)
    prune(g)


def _accepts_row(node: Tensor, tuning: MlxTuning) -> bool:
    is_short = isinstance(length := node.shape[-1], int) and length <= _LONGEST_CPU_ROW
    return node.args[0].dtype == F32 and (tuning.on_gpu or is_short)


def _lower_normalize(g: Graph, node: Tensor, tuning: MlxTuning) -> Tensor:
    x = node.args[0]
    if node.get(fused.NormalizeAttrs).center:
        x = x - pivot(g, x, [x.rank - 1])  # MLX's own mean of a constant row is not exact
    return finish(g, node, g.node(mlx_ops.NORM, [x], x.shape, F32, node.attrs))


# MLX's products take no epilogue, so `dense` is not here. `operations.py` stands in for generators.
_KERNELS: Kernels[MlxTuning, None] = by_operator(
    KernelSpec(fused.BLOCK_DENSE, expand=lower_block_dense),
    KernelSpec(fused.ATTENTION, expand=lower_attention),
    KernelSpec(fused.SOFTMAX, accepts=_accepts_row),
    KernelSpec(fused.NORMALIZE, accepts=_accepts_row, pack=_lower_normalize),
    KernelSpec(ops.CONTRACT, pack=lambda g, node, tuning: lower_contract(g, node, tuning.precision)),
    KernelSpec(ops.REDUCE, pack=lambda g, node, tuning: lower_depthwise(g, node)),
    KernelSpec(ops.GATHER, pack=lambda g, node, tuning: lower_gather(g, node)),
    KernelSpec(ops.SCATTER, pack=lambda g, node, tuning: lower_scatter(g, node)),
)


def _absorb_vector(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    """Makes a gain or a bias the next operand of the normalization or the product that it follows."""
    if node.op not in (ops.ADD, ops.MUL) or node.dtype != F32:
        return None
    for x, vector in (node.args, node.args[::-1]):
        is_vector = vector.rank > 0 and vector.shape[-1:] == node.shape[-1:] == (vector.size,)
        if is_vector and x.shape == node.shape and uses[x] == 1 and _next_step(x) is node.op:
            g.origin = x.origin
            return g.node(x.op, [*x.args, g.reshape(vector, [vector.size])], x.shape, F32, x.attrs)
    return None


def _next_step(x: Tensor) -> Op | None:
    if x.op is mlx_ops.NORM and len(x.args) == 1:
        return ops.MUL
    if x.op is mlx_ops.NORM and len(x.args) == 2 and x.get(fused.NormalizeAttrs).center:
        return ops.ADD
    return ops.ADD if x.op is mlx_ops.MATMUL and len(x.args) == 2 and x.args[1].dtype == F32 else None


def _widen(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    """Sums lose digits in float32 on a CPU, as `erf` does near 0, and `exp` overflows too early."""
    is_sum = node.op is ops.REDUCE and node.get(ops.ReduceAttrs).kind is ops.ADD
    if node.dtype != F32 or node.is_constant or not (is_sum or node.op in (ops.EXP, ops.SIGMOID, ops.ERF)):
        return None
    return g.cast(g.node(node.op, [g.cast(node.args[0], F64)], node.shape, F64, node.attrs), F32)
