"""Decides which nodes we take, and compiles them before they are claimed."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from ortkiln.errors import CompileError
from ortkiln.graph import dims
from ortkiln.graph.core import VIEWS, Tensor
from ortkiln.graph.source import SourceGraph, SourceNode
from ortkiln.operators.tracer import INTERNAL_ERROR, Trace, trace
from ortkiln.planner.partitioning import Cutter, group_nodes
from ortkiln.planner.report import Decline, PartitionReport, report_progress
from ortkiln.planner.settings import Settings
from ortkiln.planner.variant import Variant
from ortkiln.targets import find_target

__all__ = ["GraphPlan", "Partition", "Settings", "plan_graph"]

# Entering a partition costs about as much as this many elementwise results.
_WORTHWHILE_WORK = 100_000
_TOO_SMALL = "it is in a group between other providers' nodes that is too small to gain from"


@dataclass(frozen=True)
class Partition:
    graph: SourceGraph
    variant: Variant
    report: PartitionReport


@dataclass(frozen=True)
class GraphPlan:
    partitions: list[Partition]
    declined: list[Decline]


def plan_graph(
    graph: SourceGraph, settings: Settings, taken: Set[int] = frozenset(), nested: bool = False
) -> GraphPlan:
    """Plans the nodes that are not `taken`. A `nested` graph is the body of a control-flow node."""
    reasons = dict.fromkeys(taken, "another provider runs it")
    if not (target := find_target(settings.options.target_cpu)).runs_here:
        reasons = {node.id: f"this processor cannot run code for {target.name}" for node in graph.nodes}
    report_progress(f"Reading {len(graph.nodes)} nodes")
    partitions = []
    groups = _find_groups(graph, reasons, hand_back=settings.allow_fallback, nested=nested)
    for number, (source, traced) in enumerate(groups, 1):
        report_progress(f"Compiling partition {number} of {len(groups)} ({len(source.nodes)} nodes)")
        try:
            partitions.append(_compile(source, traced, settings))
        except CompileError as error:
            settings.warn(f"ortkiln could not compile a partition of {len(source.nodes)} nodes: {error}")
            reason = f"its partition did not compile: {str(error).splitlines()[0]}"
            reasons.update({node.id: reason for node in source.nodes})
    left = (node for node in graph.nodes if node.id in reasons and node.id not in taken)
    declined = [Decline(node.label, node.op_type, reasons[node.id]) for node in left]
    for decline in declined:
        if INTERNAL_ERROR in decline.reason:
            settings.warn(f"{decline.op_type} node {decline.node!r}: {decline.reason}")
    return GraphPlan(partitions, declined)


def _find_groups(
    graph: SourceGraph, reasons: dict[int, str], *, hand_back: bool, nested: bool
) -> list[tuple[SourceGraph, Trace]]:
    """The partitions, each traced by itself. `reasons` gains the nodes that are in none."""
    whole = Cutter(graph, {}).cut(graph.nodes)
    while True:
        overall = trace(whole, refused=reasons)
        reasons.update(overall.declined)
        if not reasons and not nested:
            return [(whole, overall)] if whole.nodes else []
        claimed = {node.id for node in graph.nodes} - reasons.keys()
        free = {id_ for id_ in claimed if all(node.op in ("dims", "check") for node in overall.nodes[id_])}
        cutter, groups, small, known = Cutter(graph, overall.shapes), [], [], len(reasons)
        for nodes in group_nodes(graph, claimed, free):
            if hand_back and not _pays(nodes, overall):
                small += nodes
                continue
            source = cutter.cut(nodes)
            groups.append((source, traced := trace(source)))
            # What was known in the whole graph, such as an axis, may be mere data for a partition.
            reasons.update(traced.declined)
        if len(reasons) == known:
            reasons.update({node.id: _TOO_SMALL for node in small})
            return groups


def _pays(nodes: Sequence[SourceNode], overall: Trace) -> bool:
    def work(tensors: Iterable[Tensor]) -> int:
        return sum(
            _WORTHWHILE_WORK
            if tensor.op in ("contract", "block_dense") or tensor.bodies
            else dims.estimate(tensor.size)
            for tensor in tensors
            if tensor.op not in VIEWS and not tensor.is_constant
        )

    return sum(work(overall.nodes[node.id]) for node in nodes) >= _WORTHWHILE_WORK


def _compile(source: SourceGraph, traced: Trace, settings: Settings) -> Partition:
    start = time.perf_counter()
    variant = Variant(source, traced, settings)
    report = PartitionReport(
        nodes=tuple(node.label for node in source.nodes),
        op_types=tuple(node.op_type for node in source.nodes),
        fusions=variant.fusions,
        compile_seconds=time.perf_counter() - start,
        cached=variant.compiled.cached,
    )
    return Partition(source, variant, report)
