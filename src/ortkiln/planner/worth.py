"""Which groups of nodes are worth a partition, and how many a graph may have."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import cost, dims
from ortkiln.graph.core import F64, Tensor
from ortkiln.graph.source import SourceNode
from ortkiln.operators.tracer import Trace
from ortkiln.variants.kernel_objects import calls_extern
from ortkiln.variants.settings import Settings

# ONNX Runtime sorts the whole graph again for each partition, and each distinct program takes a compiler's start.
MOST_PARTITIONS, MOST_PROGRAMS = 256, 64

# In elementwise results, on each of which fusion saves about 0.5 ns. The CPU provider takes 0.35 µs to start a node.
_NODE_WORK = 700
# The executor is entered in 0.55 µs, so two nodes would gain. But a group must save some 5 µs a run, or even
# 100,000 runs would not repay its compilation.
_WORTHWHILE_IN_EXECUTOR = 10_000
# Our float64 products have no register tiles, so on many rows they run at a third of the CPU provider's speed.
_FEWEST_ROWS, _SMALLEST_MATRIX = 4, 64 * 64

SLOWER = "the CPU provider is faster at large products in float64"
TOO_SMALL = "it is in a group between other providers' nodes that is too small to gain from"
TOO_MANY = f"its graph would have more than {MOST_PARTITIONS} partitions, or more than {MOST_PROGRAMS} that differ"


def estimate_work(nodes: Sequence[SourceNode], overall: Trace) -> int:
    """Views count for nothing: the CPU provider may reshape in place, where a partition would copy."""
    return sum(work + _NODE_WORK for node in nodes if (work := cost.work(overall.nodes[node.id])))


def least_work(settings: Settings) -> int:
    """Of a group that gains from a partition."""
    return _WORTHWHILE_IN_EXECUTOR if getattr(settings.backend, "uses_executor", False) else cost.WORTHWHILE_WORK


def find_slower(nodes: Sequence[SourceNode], overall: Trace, settings: Settings) -> list[SourceNode]:
    """Those that we could run, but had better leave."""
    if not settings.allow_fallback or settings.exports or not getattr(settings.backend, "uses_executor", False):
        return []
    products = (node for node in nodes if node.op_type in ("MatMul", "Gemm"))
    return [node for node in products if any(map(_is_large_in_float64, overall.nodes.get(node.id, ())))]


def _is_large_in_float64(node: Tensor) -> bool:
    matrix = cost.products(node)[0] * dims.product(node.shape[-1:])
    if node.dtype != F64 or node.is_constant or not isinstance(matrix, int) or matrix < _SMALLEST_MATRIX:
        return False
    return dims.estimate(dims.product(node.shape[:-1])) >= _FEWEST_ROWS


def is_indispensable(nodes: Sequence[SourceNode]) -> bool:
    """No other provider runs ExternDispatch."""
    return any(map(calls_extern, nodes))
