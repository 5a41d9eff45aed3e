"""Which groups of nodes are worth a partition, and how many a graph may have."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ortkiln.graph import dims
from ortkiln.graph.core import VIEWS, Tensor
from ortkiln.graph.source import SourceNode
from ortkiln.operators.tracer import Trace
from ortkiln.variants.kernel_objects import calls_extern

# ONNX Runtime sorts the whole graph again for each partition, and each distinct program takes a compiler's start.
MOST_PARTITIONS, MOST_PROGRAMS = 256, 64
# Entering a partition costs about as much as this many elementwise results.
WORTHWHILE_WORK = 100_000

TOO_SMALL = "it is in a group between other providers' nodes that is too small to gain from"
TOO_MANY = f"its graph would have more than {MOST_PARTITIONS} partitions, or more than {MOST_PROGRAMS} that differ"


def estimate_work(nodes: Sequence[SourceNode], overall: Trace) -> int:
    return sum(_work(overall.nodes[node.id]) for node in nodes)


def _work(tensors: Iterable[Tensor]) -> int:
    return sum(
        WORTHWHILE_WORK + sum(dims.estimate(each.size) for each in (tensor, *tensor.args))
        if tensor.op in ("contract", "block_dense", "extern") or tensor.bodies
        else dims.estimate(tensor.size)
        for tensor in tensors
        if tensor.op not in VIEWS and not tensor.is_constant
    )


def is_indispensable(nodes: Sequence[SourceNode]) -> bool:
    """No other provider runs ExternDispatch."""
    return any(map(calls_extern, nodes))
