"""Finds the nodes that only compute sizes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortkiln.models.model import nested_graphs

if TYPE_CHECKING:
    import onnx


def split_size_nodes(model: onnx.ModelProto) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """The nodes that read sizes, and otherwise only constants and the model's inputs; and the other nodes."""
    graphs = list(nested_graphs(model.graph))
    at_hand = {"", *(value.name for value in model.graph.input)}
    at_hand.update(tensor.name for graph in graphs for tensor in graph.initializer)
    constants = at_hand - {value.name for value in model.graph.input}
    sizes: set[str] = set()
    size_nodes, others = [], []
    for node in (node for graph in graphs for node in graph.node):
        reads_sizes = any(name in sizes for name in node.input)
        if node.op_type in ("Shape", "Size") or (reads_sizes and all(n in sizes or n in at_hand for n in node.input)):
            sizes.update(filter(None, node.output))
            size_nodes.append(node)
            continue
        others.append(node)
        if constants.issuperset(node.input):
            constants.update(node.output)
            at_hand.update(node.output)
    return size_nodes, others
