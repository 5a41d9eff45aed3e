"""Tells the nodes that are declined for their own sake from those that they drag along."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ortkiln.graph.source import SourceGraph, SourceNode
from ortkiln.plans import Decline, TooSmall, in_body, unknown_rank


def with_causes(graph: SourceGraph, declined: Mapping[SourceNode, Decline]) -> list[Decline]:
    """The declines, each with the root cause that it follows from, if there is one."""
    dragged: dict[SourceNode, list[SourceNode]] = defaultdict(list)
    for leader, follower in _links(graph, declined, None, {}):
        dragged[leader].append(follower)
    followers = {node for nodes in dragged.values() for node in nodes}
    roots: dict[SourceNode, SourceNode] = {}
    # Nodes that drag only each other along come last, so that the first of them becomes their root.
    for root in sorted(declined, key=lambda node: (isinstance(declined[node], TooSmall), node in followers)):
        pending = [root]
        while pending:
            if (node := pending.pop()) not in roots:
                roots[node] = root
                pending += dragged[node]
    return [each if roots[node] is node else replace(each, cause=roots[node].label) for node, each in declined.items()]


def _links(
    graph: SourceGraph,
    declined: Mapping[SourceNode, Decline],
    holder: SourceNode | None,
    outer: Mapping[str, SourceNode],
) -> Iterator[tuple[SourceNode, SourceNode]]:
    """Pairs of a declined node and one that is declined because of it."""
    nodes = [node for node in graph.nodes if node in declined]
    producers = {name: node for node in nodes for name in node.outputs}
    if holder:
        producers = {**outer, **dict.fromkeys(graph.inputs, holder), **producers}
    for node in nodes:
        decline = declined[node]
        for name in node.reads():
            if producer := producers.get(name):
                if isinstance(decline, TooSmall) or decline.reason.endswith(unknown_rank(name)):
                    yield producer, node
                if isinstance(declined[producer], TooSmall):
                    yield node, producer
        if holder and isinstance(decline, TooSmall):
            yield holder, node
        if holder and declined[holder].reason == in_body(node.op_type, node.label, decline.reason):
            yield node, holder
        for body in node.bodies:
            yield from _links(body, declined, node, producers)
