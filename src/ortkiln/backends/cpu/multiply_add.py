"""Finds `byte * ratio + addend` with one rounding, which core operators spell in float64, and makes it one step."""

from __future__ import annotations

from ortkiln.backends.codegen.expressions import MULTIPLY_ADD
from ortkiln.graph import fused, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import F32, F64, I8, I32, U8, Tensor
from ortkiln.graph.rewriting import Uses, rewrite


def fuse_multiply_adds(g: Graph) -> None:
    """Epilogues of integer products that may hold one are taken apart, for the back end to fuse again."""
    if any(node.dtype in (U8, I8) for node in g.main.walk()):
        rewrite(g, _spell_out_epilogue)
        rewrite(g, _fuse)


def _spell_out_epilogue(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    if node.op is not fused.DENSE or node.args[0].dtype != U8 or all(to != F64 for _, to, _ in node.epilogue.steps):
        return None
    return fused.finish(g, node, g.node(fused.DENSE, node.args[:2], node.shape, I32, node.attrs))


def _fuse(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    if node.op is not ops.CAST or node.dtype != F32 or node.is_constant or (total := node.args[0]).op is not ops.ADD:
        return None
    product, addend = total.args
    if total.dtype != F64 or product.op is not ops.MUL:
        return None
    steps, ratio = product.args
    if steps.op is not ops.CAST or steps.args[0].dtype not in (U8, I8) or not all(map(_fits_float32, (ratio, addend))):
        return None
    return g.node(MULTIPLY_ADD, [g.cast(x, F32) for x in (steps.args[0], ratio, addend)], node.shape, F32)


def _fits_float32(x: Tensor) -> bool:
    if (value := scalar_value(x)) is not None:
        return scalar_value(x.graph.constant(value, F32)) == value
    return x.op is ops.CAST and x.args[0].dtype == F32
