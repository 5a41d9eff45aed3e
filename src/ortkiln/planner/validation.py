"""Checks a graph that an untrusted compiled model carries. It reaches the rules without ONNX Runtime's checks."""

from __future__ import annotations

import inspect
from contextlib import suppress

from ortkiln.errors import ArtifactError
from ortkiln.graph.core import Declined
from ortkiln.graph.source import ElementType, SourceGraph, SourceNode, TensorData
from ortkiln.operators.registry import find_rule


def validate_graph(graph: SourceGraph, outer: SourceGraph | None = None) -> None:
    """Raises unless each value has one type, and no text stands where a number is taken."""
    for name, value in graph.values.items():
        if not all(size is None or isinstance(size, str) or _is_size(size) for size in value.shape or ()):
            raise ArtifactError(f"it was altered: the shape of {name!r} is not valid")
    for name, tensor in graph.constants.items():
        declared = graph.values[name].type if name in graph.values else None
        if declared not in (None, tensor.type) or not _is_tensor(tensor):
            raise ArtifactError(f"it was altered: the constant {name!r} is not as it is declared")
    defined = {*graph.inputs, *graph.constants, *(name for node in graph.nodes for name in node.outputs)}
    for name in graph.values.keys() - defined:
        if outer and name in outer.values and len({graph.values[name].type, outer.values[name].type} - {None}) > 1:
            raise ArtifactError(f"it was altered: a body declares another type for {name!r}")
    for node in graph.nodes:
        for name, attribute in node.attributes.items():
            if isinstance(attribute, SourceGraph):
                validate_graph(attribute, graph)
            elif not _is_attribute(node, name, attribute):
                raise ArtifactError(f"it was altered: attribute {name!r} of node {node.label!r} is of the wrong kind")


def _is_size(size: object) -> bool:
    return type(size) is int and 0 <= size < 2**63


def _is_tensor(tensor: TensorData) -> bool:
    return tensor.type != ElementType.STRING and all(map(_is_size, tensor.shape))


def _is_attribute(node: SourceNode, name: str, value: object) -> bool:
    if isinstance(value, TensorData):
        return _is_tensor(value)
    items = value if isinstance(value, list) else [value]
    if value is None or all(isinstance(item, int | float) for item in items):
        return True
    with suppress(Declined):  # A node that no rule takes goes to ONNX Runtime, which checks it.
        if parameter := inspect.signature(find_rule(node).function).parameters.get(name):
            return not any(number in str(parameter.annotation) for number in ("int", "float"))
    return True
