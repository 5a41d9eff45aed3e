"""Decides which nodes we take, and compiles them before they are claimed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace

from ortkiln.errors import CompileError
from ortkiln.graph import ops
from ortkiln.graph.source import ElementType, SourceGraph, SourceNode
from ortkiln.graph.structure import describe_structure
from ortkiln.operators.phases import find_phases
from ortkiln.operators.tracer import Trace, trace
from ortkiln.planner import worth
from ortkiln.planner.partitioning import Extractor, group_nodes
from ortkiln.plans import Decline, FailedCompilation, RuleBug, TooSmall
from ortkiln.variants.kernel_objects import attach_objects
from ortkiln.variants.partition import Partition, compile_partition
from ortkiln.variants.settings import Settings

_UNWRITABLE = "which cannot enter or leave an EPContext node"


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
    declines = {n.id: Decline(n.label, n.op_type, reasons[n.id]) for n in graph.nodes if n.id in reasons}
    if (obstacle := settings.backend.obstacle) and not settings.exports:
        declines = _decline(graph.nodes, obstacle)
    complaints: list[str] = []
    warn, settings = settings.warn, replace(settings, warn=complaints.append)
    settings.progress(f"Reading {len(graph.nodes)} nodes")
    partitions = []
    groups = _find_groups(graph, declines, settings, nested=nested)
    for number, (source, traced) in enumerate(groups, 1):
        if nested:
            partitions.append(Partition(source, ()))
            continue
        settings.progress(f"Compiling partition {number} of {len(groups)} ({len(source.nodes)} nodes)")
        try:
            partitions.append(compile_partition(source, traced, settings))
        except CompileError as error:
            settings.warn(f"ortkiln could not compile a partition of {len(source.nodes)} nodes: {error}")
            reason = f"its partition did not compile: {str(error).splitlines()[0]}"
            declines.update(_decline(source.nodes, reason, FailedCompilation))
    declined = [declines[node.id] for node in graph.nodes if node.id in declines and node.id not in taken]
    for decline in declined:
        if isinstance(decline, RuleBug):
            settings.warn(f"{decline.op_type} node {decline.node!r}: {decline.reason}")
    for complaint in complaints:
        warn(complaint)
    return GraphPlan(partitions, declined, is_final=not complaints)


def _decline(nodes: Iterable[SourceNode], reason: str, kind: type[Decline] = Decline) -> dict[int, Decline]:
    return {node.id: kind(node.label, node.op_type, reason) for node in nodes}


def _declined_by(traced: Trace, nodes: Iterable[SourceNode]) -> dict[int, Decline]:
    return {
        node.id: (RuleBug if node.id in traced.bugs else Decline)(node.label, node.op_type, traced.declined[node.id])
        for node in nodes
        if node.id in traced.declined
    }


def _find_groups(
    graph: SourceGraph, declines: dict[int, Decline], settings: Settings, *, nested: bool
) -> list[tuple[SourceGraph, Trace]]:
    """The partitions, each traced by itself. `declines` gains the nodes that are in none."""
    whole = Extractor(graph, {}).extract(graph.nodes)
    while True:
        refused = {id_: decline.reason for id_, decline in declines.items()}
        overall = trace(whole, refused=refused, limits=settings.backend)
        declines.update(_declined_by(overall, (node for node in whole.nodes if node.id not in refused)))
        taken = [node for node in whole.nodes if node.id not in declines]
        declines.update(_decline(worth.find_slower(taken, overall, settings), worth.SLOWER))
        if settings.exports and not declines:
            declines.update(_find_unwritable(whole))
        if not declines and not nested:
            return [(whole, overall)] if whole.nodes else []
        claimed = {node.id for node in graph.nodes} - declines.keys()
        free = {id_ for id_ in claimed if all(node.op in (ops.DIMS, ops.CHECK) for node in overall.nodes[id_])}
        extractor, known = Extractor(graph, overall.shapes, overall.names), len(declines)
        groups, passed_over = _choose(group_nodes(graph, claimed, free), overall, extractor, settings)
        for source, traced in groups:
            # What was known in the whole graph, such as an axis, may be mere data for a partition.
            declines.update(_declined_by(traced, source.nodes))
            if settings.exports:
                declines.update(_find_unwritable(source))
        if len(declines) == known:
            declines.update(passed_over)
            return groups


def _choose(
    groups: Sequence[Sequence[SourceNode]], overall: Trace, extractor: Extractor, settings: Settings
) -> tuple[list[tuple[SourceGraph, Trace]], dict[int, Decline]]:
    """The groups with the most work that the limits allow, in their order, and why each other node is passed over."""
    work = [worth.estimate_work(nodes, overall) for nodes in groups]
    chosen: dict[int, tuple[SourceGraph, Trace]] = {}
    passed_over: dict[int, Decline] = {}
    programs: set[object] = set()
    for rank, at in enumerate(sorted(range(len(groups)), key=lambda at: -work[at])):
        nodes, may_leave = groups[at], not worth.is_indispensable(groups[at])
        if settings.allow_fallback and work[at] < worth.least_work(settings):
            passed_over |= _decline(nodes, worth.TOO_SMALL, TooSmall)
            continue
        if rank < worth.MOST_PARTITIONS or not may_leave:
            traced = trace(source := extractor.extract(nodes), limits=settings.backend)
            # Through the cache, partitions of one structure share a compilation.
            shares = settings.options.cache and len(groups) > worth.MOST_PROGRAMS
            program = describe_structure(traced.graph) if shares else at
            if program in programs or len(programs) < worth.MOST_PROGRAMS or not may_leave:
                programs.add(program)
                chosen[at] = source, traced
                continue
        passed_over |= _decline(nodes, worth.TOO_MANY)
    return [chosen[at] for at in sorted(chosen)], passed_over


def fits_context_node(type: ElementType) -> bool:
    """ONNX Runtime's definition of EPContext lacks the types that ONNX gained after bfloat16."""
    return type <= ElementType.BFLOAT16


def _find_unwritable(source: SourceGraph) -> dict[int, Decline]:
    """The nodes that keep a partition from being an EPContext node."""
    if not source.outputs:
        return _decline(source.nodes, "nothing reads its results")
    types = {name: source.values[name].type for name in (*source.inputs, *source.outputs)}
    return {
        node.id: Decline(node.label, node.op_type, f"{name!r} is {type_.name.lower()}, {_UNWRITABLE}")
        for node in source.nodes
        for name in (*node.reads(), *node.outputs)
        if (type_ := types.get(name)) and not fits_context_node(type_)
    }
