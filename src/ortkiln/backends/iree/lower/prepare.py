"""Fits the fused operators to the kernels that a target has."""

from __future__ import annotations

from ortkiln.backends.iree.kernels import attention, dense
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.fused import PORTABLE, Formula
from ortkiln.graph.rewriting import Uses, prune, rewrite
from ortkiln.targets import Target


def prepare(g: Graph, target: Target) -> None:
    """Afterwards there is no `contract`, and each fused operator has a kernel and its operands' layout for it."""
    isa = target.isa

    def expand(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        has_kernel = isa and node.args and node.args[0].dtype == F32 and node.size != 0
        return PORTABLE[node.op](g, node) if node.op in PORTABLE and not has_kernel else None

    def pack(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        if node.op == "contract" and not node.is_constant:
            if not isa or node.dtype != F32 or node.size == 0:
                return _sum_of_products(g, node)
            node = g.node("dense", node.args, node.shape, F32, **node.attrs, formula=Formula())
        if isa and node.op == "dense":
            return dense.pack(g, node, isa)
        return attention.pack(g, node) if node.op == "attention" else None

    rewrite(g, expand)
    rewrite(g, pack)
    prune(g)


def _sum_of_products(g: Graph, node: Tensor) -> Tensor:
    (a, b), batch, depth = node.args, node.attrs["batch"], node.attrs["depth"]
    rows = a.rank - batch - depth
    products = g.reshape(a, (*a.shape, 1)) * g.reshape(b, b.shape[:batch] + (1,) * rows + b.shape[batch:])
    return g.reduce("add", products, range(a.rank - depth, a.rank), keepdims=False)
