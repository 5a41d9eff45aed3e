"""The kernel for `span`, which dynamic quantization starts with."""

from __future__ import annotations

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.rows import greater_of
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I32, Tensor
from ortkiln.steps.calls import RESULT

_PART, _MOST_PARTS = 4096, 64  # elements


def pack(g: Graph, node: Tensor) -> Tensor:
    """Workers take parts of the tensor, whose spans are then joined."""
    parts = dims.clamp(node.args[0].size // _PART, 1, _MOST_PARTS)
    spans = g.node(fused.SPAN, node.args, (parts, 2), F32)
    # As integers these keep their order, and are faster to compare.
    return g.bitcast(g.reduce(ops.MAX, g.bitcast(spans, I32), [0]), F32)


def span(k: CpuKernel, node: Tensor) -> None:
    code, [x], part, at = k.code, node.args, k.symbol(), k.symbol()
    result, parts = k.buffer(RESULT, F32), node.shape[0]
    with k.widened(4):
        length = dims.ceil_div(x.size, parts * k.lanes) * k.lanes
        element, zero = k.expressions.element(x, (at.dim + k.lane.dim,)), code.constant(0, F32, k.lanes)

        def take_in(low: Value, high: Value) -> list[Value]:
            value = code.where(k.mask, k.vector(element), zero) if k.mask else k.vector(element)
            return [code.where(value < low, value, low), greater_of(code, high, value)]

        def one_part() -> None:
            start, stop = (k.size(dims.minimum(end * length, x.size)) for end in (part.dim, part.dim + 1))
            ends = k.vector_loop(at, x.size, take_in, [zero, zero], part=(start & -k.lanes, stop))
            for side, end in enumerate(ends):
                result.store(
                    code.bitcast(k.fold_lanes(ops.MAX, code.bitcast(abs(end), I32)), F32), k.size(2 * part.dim + side)
                )

        k.loop(part, *k.share(parts, length // 8 + 30), one_part)
