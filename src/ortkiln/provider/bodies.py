"""Undoes our own fusions inside control-flow bodies.

ONNX Runtime offers and fuses a body before the node that holds it, and hides the graph around that node. So we claim
what we can in each body without compiling it, and put the original nodes back when the holder is offered, to claim it
whole.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ortkiln.graph.source import SourceGraph, SourceNode, TensorData


def restore_bodies(graph: SourceGraph, originals: Mapping[str, SourceGraph]) -> SourceGraph:
    """Replaces the fused nodes in the bodies of `graph`, at any depth, by `originals[node.name]`."""
    return replace(graph, nodes=tuple(_restore_node(node, originals) for node in graph.nodes))


def _restore_node(node: SourceNode, originals: Mapping[str, SourceGraph]) -> SourceNode:
    return node.map_bodies(lambda body: _restore_body(body, originals))


def _restore_body(body: SourceGraph, originals: Mapping[str, SourceGraph]) -> SourceGraph:
    nodes: list[SourceNode] = []
    values, constants = dict(body.values), dict(body.constants)
    for node in body.nodes:
        if original := originals.get(node.name):
            nodes += [_hand_down(each, body.constants) for each in original.nodes]
            values = {**original.values, **values}
            constants = {**original.constants, **constants}
        else:
            nodes.append(_restore_node(node, originals))
    return replace(body, nodes=tuple(nodes), values=values, constants=constants)


def _hand_down(node: SourceNode, outer: Mapping[str, TensorData]) -> SourceNode:
    """Gives its bodies the outer constants that could not be read when the node was claimed."""

    def complete(body: SourceGraph) -> SourceGraph:
        local = {*body.inputs, *(name for each in body.nodes for name in each.outputs)}
        read = {name: outer[name] for name in node.implicit_inputs if name in outer and name in body.values}
        constants = {**{name: read[name] for name in read if name not in local}, **body.constants}
        return replace(body, nodes=tuple(_hand_down(each, constants) for each in body.nodes), constants=constants)

    return node.map_bodies(complete)
