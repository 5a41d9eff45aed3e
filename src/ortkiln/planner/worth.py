"""Which groups of nodes are worth a partition, and how many a graph may have."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import cost
from ortkiln.graph.source import SourceNode
from ortkiln.operators.tracer import Trace
from ortkiln.variants.kernel_objects import calls_extern

# ONNX Runtime sorts the whole graph again for each partition, and each distinct program takes a compiler's start.
MOST_PARTITIONS, MOST_PROGRAMS = 256, 64

TOO_SMALL = "it is in a group between other providers' nodes that is too small to gain from"
TOO_MANY = f"its graph would have more than {MOST_PARTITIONS} partitions, or more than {MOST_PROGRAMS} that differ"


def estimate_work(nodes: Sequence[SourceNode], overall: Trace) -> int:
    return sum(cost.work(overall.nodes[node.id]) for node in nodes)


def is_indispensable(nodes: Sequence[SourceNode]) -> bool:
    """No other provider runs ExternDispatch."""
    return any(map(calls_extern, nodes))
