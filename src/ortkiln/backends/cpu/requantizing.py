"""Shortens the arithmetic between the layers of a quantized network."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.backends.codegen.expressions import MULTIPLY_ADD
from ortkiln.graph import fused, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import F32, F64, I8, I32, U8, DType, Tensor
from ortkiln.graph.integer_products import ROUNDER, unsigned
from ortkiln.graph.op import Op
from ortkiln.graph.rewriting import Uses, rewrite


def shorten_requantizing(g: Graph) -> None:
    """Epilogues that go on after rounding to bytes are taken apart, for the back end to fuse again."""
    if any(node.dtype in (U8, I8) for node in g.main.walk()):
        rewrite(g, _spell_out_epilogue)
        rewrite(g, _fuse_multiply_add)


def _spell_out_epilogue(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    """Bytes that only become floats again are never made."""
    types = [dtype for _, dtype, _ in node.epilogue.steps]
    if node.op is not fused.DENSE or node.args[0].dtype != U8 or U8 not in types or F32 not in types[types.index(U8) :]:
        return None

    def step(op: Op, dtype: DType, args: Sequence[Tensor]) -> Tensor:
        if op is ops.CAST and dtype == F32 and (real := _unrounded(g, args[0])) is not None:
            return real
        return g.node(op, args, node.shape, dtype)

    return node.epilogue.run(g.node(fused.DENSE, node.args[:2], node.shape, I32, node.attrs), node.extras, step)


def _unrounded(g: Graph, steps: Tensor) -> Tensor | None:
    """Bytes as floats, if they are the low bits of a float that was clamped to their range and had `ROUNDER` added."""
    if steps.dtype not in (U8, I8):
        return None
    x, chain = unsigned(g, steps), []
    for op in (ops.CAST, ops.ADD, ops.BITCAST, ops.ADD, ops.SELECT, ops.SELECT):
        if x.op is not op:
            return None
        chain.append(x)
        x = x.args[op is ops.SELECT]
    _, moved, _, whole, upper, lower = chain
    zero, rounder, high, low = (scalar_value(each.args[-1]) for each in (moved, whole, upper, lower))
    if zero is None or low is None or high is None or (moved.dtype, rounder) != (I32, ROUNDER):
        return None
    tests = [(each.args[0].op, *each.args[0].args) for each in (upper, lower)]
    if tests != [(ops.LESS, lower, upper.args[2]), (ops.LESS, lower.args[2], x)]:
        return None
    return whole - (ROUNDER - zero + 128 * (steps.dtype == I8)) if 0 <= low + zero <= high + zero <= 255 else None


def _fuse_multiply_add(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    """Core operators spell `a * b + c` with one rounding in float64."""
    if node.op is not ops.CAST or node.dtype != F32 or node.is_constant or (total := node.args[0]).op is not ops.ADD:
        return None
    product, addend = total.args
    if total.dtype != F64 or product.op is not ops.MUL or not all(map(_fits_float32, (*product.args, addend))):
        return None
    return g.node(MULTIPLY_ADD, [g.cast(x, F32) for x in (*product.args, addend)], node.shape, F32)


def _fits_float32(x: Tensor) -> bool:
    if (value := scalar_value(x)) is not None:
        return scalar_value(x.graph.constant(value, F32)) == value
    return x.op is ops.CAST and x.args[0].dtype == F32
