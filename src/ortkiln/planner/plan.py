"""Decides which nodes we take, and compiles them before they are claimed."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from ortkiln.errors import CompileError
from ortkiln.graph.source import ElementType, SourceGraph, SourceNode
from ortkiln.graph.structure import describe_structure
from ortkiln.operators.phases import find_phases
from ortkiln.operators.tracer import INTERNAL_ERROR, Trace, trace
from ortkiln.planner import worth
from ortkiln.planner.partitioning import Cutter, group_nodes
from ortkiln.report import Decline, FailedCompilation, report_progress
from ortkiln.variants.kernel_objects import attach_objects
from ortkiln.variants.partition import Partition, compile_partition
from ortkiln.variants.settings import Settings


@dataclass(frozen=True)
class GraphPlan:
    partitions: list[Partition]
    declined: list[Decline]
    is_final: bool = True  # false if something failed that may succeed another time


def plan_graph(
    graph: SourceGraph, settings: Settings, taken: Set[int] = frozenset(), nested: bool = False
) -> GraphPlan:
    """Plans the nodes that are not `taken`.

    A `nested` graph is the body of a control-flow node. Its partitions are not compiled: most join their holder's.
    """
    graph = attach_objects(graph, settings)
    reasons = find_phases(graph, is_body=True) if nested else {}
    reasons |= dict.fromkeys(taken, "another provider runs it")
    if (obstacle := settings.backend.obstacle) and not settings.exports:
        reasons = {node.id: obstacle for node in graph.nodes}
    complaints: list[str] = []
    warn, settings = settings.warn, replace(settings, warn=complaints.append)
    report_progress(f"Reading {len(graph.nodes)} nodes")
    partitions, failed = [], set[int]()
    groups = _find_groups(graph, reasons, settings, nested=nested)
    for number, (source, traced) in enumerate(groups, 1):
        if nested:
            partitions.append(Partition(source, ()))
            continue
        report_progress(f"Compiling partition {number} of {len(groups)} ({len(source.nodes)} nodes)")
        try:
            partitions.append(compile_partition(source, traced, settings))
        except CompileError as error:
            settings.warn(f"ortkiln could not compile a partition of {len(source.nodes)} nodes: {error}")
            reason = f"its partition did not compile: {str(error).splitlines()[0]}"
            reasons.update({node.id: reason for node in source.nodes})
            failed.update(node.id for node in source.nodes)
    left = (node for node in graph.nodes if node.id in reasons and node.id not in taken)
    declined = [
        (FailedCompilation if node.id in failed else Decline)(node.label, node.op_type, reasons[node.id])
        for node in left
    ]
    for decline in declined:
        if INTERNAL_ERROR in decline.reason:
            settings.warn(f"{decline.op_type} node {decline.node!r}: {decline.reason}")
    for complaint in complaints:
        warn(complaint)
    return GraphPlan(partitions, declined, is_final=not complaints)


def _find_groups(
    graph: SourceGraph, reasons: dict[int, str], settings: Settings, *, nested: bool
) -> list[tuple[SourceGraph, Trace]]:
    """The partitions, each traced by itself. `reasons` gains the nodes that are in none."""
    whole = Cutter(graph, {}).cut(graph.nodes)
    while True:
        overall = trace(whole, refused=reasons, limits=settings.backend)
        reasons.update(overall.declined)
        if settings.exports and not reasons:
            reasons.update(_find_unwritable(whole))
        if not reasons and not nested:
            return [(whole, overall)] if whole.nodes else []
        claimed = {node.id for node in graph.nodes} - reasons.keys()
        free = {id_ for id_ in claimed if all(node.op in ("dims", "check") for node in overall.nodes[id_])}
        cutter, known = Cutter(graph, overall.shapes, overall.names), len(reasons)
        groups, passed_over = _choose(group_nodes(graph, claimed, free), overall, cutter, settings)
        for source, traced in groups:
            # What was known in the whole graph, such as an axis, may be mere data for a partition.
            reasons.update(traced.declined)
            if settings.exports:
                reasons.update(_find_unwritable(source))
        if len(reasons) == known:
            reasons.update(passed_over)
            return groups


def _choose(
    groups: Sequence[Sequence[SourceNode]], overall: Trace, cutter: Cutter, settings: Settings
) -> tuple[list[tuple[SourceGraph, Trace]], dict[int, str]]:
    """The groups with the most work that the limits allow, in their order, and why each other node is passed over."""
    work = [worth.estimate_work(nodes, overall) for nodes in groups]
    chosen: dict[int, tuple[SourceGraph, Trace]] = {}
    passed_over: dict[int, str] = {}
    programs: set[object] = set()
    for rank, at in enumerate(sorted(range(len(groups)), key=lambda at: -work[at])):
        nodes, may_leave = groups[at], not worth.is_indispensable(groups[at])
        if settings.allow_fallback and work[at] < worth.WORTHWHILE_WORK:
            passed_over |= {node.id: worth.TOO_SMALL for node in nodes}
            continue
        if rank < worth.MOST_PARTITIONS or not may_leave:
            traced = trace(source := cutter.cut(nodes), limits=settings.backend)
            # Through the cache, partitions of one structure share a compilation.
            shares = settings.options.cache and len(groups) > worth.MOST_PROGRAMS
            program = describe_structure(traced.graph) if shares else at
            if program in programs or len(programs) < worth.MOST_PROGRAMS or not may_leave:
                programs.add(program)
                chosen[at] = source, traced
                continue
        passed_over |= {node.id: worth.TOO_MANY for node in nodes}
    return [chosen[at] for at in sorted(chosen)], passed_over


def fits_context_node(type: ElementType) -> bool:
    """ONNX Runtime's definition of EPContext lacks the types that ONNX gained after bfloat16."""
    return type <= ElementType.BFLOAT16


def _find_unwritable(source: SourceGraph) -> dict[int, str]:
    """The nodes that keep a partition from being an EPContext node."""
    if not source.outputs:
        return {node.id: "nothing reads its results" for node in source.nodes}
    types = {name: source.values[name].type for name in (*source.inputs, *source.outputs)}
    return {
        node.id: f"{name!r} is {type_.name.lower()}, which cannot enter or leave an EPContext node"
        for node in source.nodes
        for name in (*node.reads(), *node.outputs)
        if (type_ := types.get(name)) and not fits_context_node(type_)
    }
