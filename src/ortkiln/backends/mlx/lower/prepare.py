"""The order of the rewrites, and those that need no module of their own."""

from __future__ import annotations

from functools import partial

from ortkiln.backends.mlx.lower.attention import lower_attention
from ortkiln.backends.mlx.lower.formulas import gather_formulas
from ortkiln.backends.mlx.lower.indexing import lower_gather, lower_scatter
from ortkiln.backends.mlx.lower.products import lower_block_dense, lower_contract, lower_depthwise
from ortkiln.fusions.rows import fuse_rows
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, F64, Tensor
from ortkiln.graph.fused import PORTABLE, finish
from ortkiln.graph.means import pivot
from ortkiln.graph.rewriting import Uses, prune, rewrite

# On a CPU, MLX adds floats one after the other, so that the error of a sum grows with its length.
_LONGEST_CPU_ROW = 8192


def prepare(g: Graph, precision: str, *, on_gpu: bool) -> None:
    rewrite(g, _expand)
    rewrite(g, fuse_rows)  # finds the softmax of an attention that was spelled out
    rewrite(g, partial(_lower, precision=precision, on_gpu=on_gpu))
    rewrite(g, _absorb_vector)
    if not on_gpu:
        rewrite(g, _widen)
    gather_formulas(g)
    prune(g)


def _expand(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    """MLX's products take no formula, and its fast forms serve only some operands."""
    if node.op not in ("dense", "block_dense", "attention"):
        return None
    lower = {"block_dense": lower_block_dense, "attention": lower_attention}.get(node.op)
    fast = lower(g, node) if lower else None
    return PORTABLE[node.op](g, node) if fast is None else fast


def _lower(g: Graph, node: Tensor, uses: Uses, *, precision: str, on_gpu: bool) -> Tensor | None:
    if node.is_constant:
        return None
    match node.op:
        case "contract":
            return lower_contract(g, node, precision)
        case "reduce":
            return lower_depthwise(g, node)
        case "gather":
            return lower_gather(g, node)
        case "scatter":
            return lower_scatter(g, node)
        case "softmax" | "normalize":
            return _lower_row(g, node, on_gpu=on_gpu)
    return None


def _lower_row(g: Graph, node: Tensor, *, on_gpu: bool) -> Tensor | None:
    x = node.args[0]
    is_short = isinstance(length := x.shape[-1], int) and length <= _LONGEST_CPU_ROW
    if x.dtype != F32 or not (on_gpu or is_short):
        return PORTABLE[node.op](g, node)
    if node.op == "softmax":
        return None
    attrs = {name: node.attrs[name] for name in ("epsilon", "center")}
    if attrs["center"]:
        x = x - pivot(g, x, [x.rank - 1])  # MLX's own mean of a constant row is not exact
    return finish(g, node, g.node("normalize", [x], x.shape, F32, **attrs))


def _absorb_vector(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    """Makes a gain or a bias the next operand of the normalization or the product that it follows."""
    if node.op not in ("add", "mul") or node.dtype != F32:
        return None
    for x, vector in (node.args, node.args[::-1]):
        is_vector = vector.rank > 0 and vector.shape[-1:] == node.shape[-1:] == (vector.size,)
        if is_vector and x.shape == node.shape and uses[x] == 1 and _next_step(x) == node.op:
            g.origin = x.origin
            return g.node(x.op, [*x.args, g.reshape(vector, [vector.size])], x.shape, F32, **x.attrs)
    return None


def _next_step(x: Tensor) -> str | None:
    if x.op == "normalize" and len(x.args) == 1:
        return "mul"
    if x.op == "normalize" and len(x.args) == 2 and x.attrs["center"]:
        return "add"
    return "add" if x.op == "matmul" and len(x.args) == 2 and x.args[1].dtype == F32 else None


def _widen(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    """Sums lose digits in float32 on a CPU, as `erf` does near 0, and `exp` overflows too early."""
    is_sum = node.op == "reduce" and node.attrs["kind"] == "add"
    if node.dtype != F32 or node.is_constant or not (is_sum or node.op in ("exp", "erf")):
        return None
    return g.cast(g.node(node.op, [g.cast(node.args[0], F64)], node.shape, F64, **node.attrs), F32)
