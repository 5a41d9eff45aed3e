"""Groups claimed nodes into as few partitions as the other nodes allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.source import SourceGraph, SourceNode, ValueInfo


def group_nodes(graph: SourceGraph, claimed: Set[int], free: Set[int]) -> list[list[SourceNode]]:
    """Groups by stage: the most times that a path to a node leaves the claimed nodes and comes back.

    No path leaves such a group and enters it again, and no two groups wait for each other. The `free` nodes only
    compute shapes. They wait for their first user, in whose partition their results can stay symbolic.
    """
    producers = {name: node for node in graph.nodes for name in node.outputs if name}
    users: dict[int, list[int]] = defaultdict(list)
    stages: dict[int, int] = {}
    for node in graph.nodes:
        ours = node.id in claimed
        stage = 0 if ours else -1
        for name in node.reads():
            if producer := producers.get(name):
                users[producer.id].append(node.id)
                stage = max(stage, stages[producer.id] + (ours and producer.id not in claimed))
        stages[node.id] = stage
    for node in reversed(graph.nodes):
        if node.id in free and users[node.id]:
            stages[node.id] = min(stages[user] for user in users[node.id])
    groups = defaultdict(list)
    for node in graph.nodes:
        if node.id in claimed:
            groups[stages[node.id]].append(node)
    return [groups[stage] for stage in sorted(groups)]


class Extractor:
    """Cuts groups of nodes out of a graph."""

    def __init__(self, graph: SourceGraph, shapes: Mapping[str, Shape], names: Mapping[Dim, str] | None = None) -> None:
        self._graph, self._shapes, self._names = graph, shapes, names or {}
        self._readers: dict[str, set[int]] = defaultdict(set, {name: {-1} for name in graph.outputs})
        for node in graph.nodes:
            for name in node.reads():
                self._readers[name].add(node.id)

    def extract(self, nodes: Sequence[SourceNode]) -> SourceGraph:
        """The nodes as a graph whose inputs have the inferred shapes, which say more than the declared ones."""
        graph, inside = self._graph, {node.id for node in nodes}
        made = dict.fromkeys(name for node in nodes for name in node.outputs if name)
        read = dict.fromkeys(name for node in nodes for name in node.reads() if name not in made)
        inputs = tuple(name for name in read if name not in graph.constants)
        values = {name: graph.values[name] for name in (*read, *made) if name in graph.values}
        for name in inputs:
            if name in self._shapes:
                values[name] = ValueInfo(values[name].type, tuple(map(self._declare, self._shapes[name])))
        outputs = tuple(name for name in made if not self._readers[name] <= inside)
        constants = {name: graph.constants[name] for name in read if name in graph.constants}
        return SourceGraph(tuple(nodes), inputs, outputs, values, constants, graph.opsets)

    def _declare(self, size: Dim) -> int | str:
        """A size keeps the model's name for it, which `dim_specs` may use. No name from C has a null character."""
        return size if isinstance(size, int) else self._names.get(size, f"\0{size!r}")
