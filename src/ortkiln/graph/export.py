"""Writes a source graph as an ONNX model. Importing `onnx` is slow, so import this module only where it is needed."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from ortkiln.artifacts.archive import digest
from ortkiln.errors import ModelError
from ortkiln.graph.source import SourceGraph, SourceNode, TensorData, ValueInfo

# The first version in which an initializer need not be an input.
_MIN_IR_VERSION = 4
_SMALL_CONSTANT = 4096  # bytes; shapes, axes and scales stay in the model, where ONNX Runtime's inference reads them


def detach_weights(graph: SourceGraph) -> tuple[SourceGraph, dict[str, TensorData]]:
    """The graph without its large constants and those of its bodies, and these by the new names that it reads."""
    # No model holds the digest of its own names, and a compiled model is written the same each time.
    prefix, names = digest([ascii(list(_names(graph))).encode()]).hex(), dict[Hashable, str]()
    weights: dict[str, TensorData] = {}

    def name_of(tensor: TensorData) -> str:
        name = names.setdefault((tensor.array.ctypes.data, tensor.type, tensor.shape), f"{prefix}_{len(names)}")
        weights[name] = tensor
        return name

    def detach(graph: SourceGraph) -> SourceGraph:
        large = {name: tensor for name, tensor in graph.constants.items() if tensor.array.nbytes > _SMALL_CONSTANT}
        read = (name for node in graph.nodes for name in node.inputs)
        renamed = {name: name_of(large[name]) for name in read if name in large}
        nodes = tuple(
            replace(node.map_bodies(detach), inputs=tuple(renamed.get(name, name) for name in node.inputs))
            for node in graph.nodes
        )
        kept = {name: tensor for name, tensor in graph.constants.items() if name not in large or name in graph.outputs}
        return replace(graph, nodes=nodes, constants=kept)

    detached = detach(graph)
    declared = {name: ValueInfo(tensor.type, tensor.shape) for name, tensor in weights.items()}
    return replace(detached, values={**graph.values, **declared}), weights


def _names(graph: SourceGraph) -> Iterator[str]:
    yield from sorted(graph.values)
    for node in graph.nodes:
        for body in node.bodies:
            yield from _names(body)


def to_model(graph: SourceGraph, external: Mapping[str, TensorData] | None = None) -> onnx.ModelProto:
    """A model that computes `graph`. It only declares the `external` initializers, which its session must be given.

    Declared shapes can be wrong, so it has none, except on the inputs and outputs of bodies: Loop and Scan need those.
    """
    opsets = [helper.make_opsetid(domain, version) for domain, version in graph.used_opsets().items()]
    ir_version = max(_MIN_IR_VERSION, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    model = onnx.ModelProto(ir_version=ir_version, opset_import=opsets, producer_name="ortkiln")
    _write_graph(model.graph, "main", graph, outer=None)
    for name, tensor in (external or {}).items():
        declared = model.graph.initializer.add(name=exported_name(name), data_type=tensor.type, dims=tensor.shape)
        declared.data_location = onnx.TensorProto.EXTERNAL
        declared.external_data.add(key="location", value=declared.name)
    return model


def exported_name(name: str) -> str:
    """The name that a value or node has in the model: bytes that are not UTF-8 are escaped, as protobuf demands.

    So is what only looks like an escape, or two names could become one.
    """
    return _raw(name).replace(rb"\x", rb"\x5cx").decode("utf-8", "backslashreplace")


def _raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _write_graph(proto: onnx.GraphProto, name: str, graph: SourceGraph, outer: Mapping[str, TensorData] | None) -> None:
    """`outer` has the constants of the enclosing graph, or is None for the main graph."""
    proto.name = name
    for declarations, names in ((proto.input, graph.inputs), (proto.output, graph.outputs)):
        for value in names:
            declaration, info = declarations.add(name=exported_name(value)), graph.values[value]
            if info.type:
                dims = None if outer is None else _dims(info)
                declaration.type.CopyFrom(helper.make_tensor_type_proto(info.type, dims))
    for value, tensor in graph.constants.items():
        if not (outer and value in outer and _is_same(outer[value], tensor)):
            _write_tensor(proto.initializer.add(name=exported_name(value)), tensor)
    for node in graph.nodes:
        _write_node(proto.node.add(), node, graph.constants)


def _dims(info: ValueInfo) -> list[int | None] | None:
    return None if info.shape is None else [size if isinstance(size, int) else None for size in info.shape]


def _is_same(a: TensorData, b: TensorData) -> bool:
    return (a.type, a.shape) == (b.type, b.shape) and a.array.tobytes() == b.array.tobytes()


def _write_tensor(proto: onnx.TensorProto, tensor: TensorData) -> None:
    proto.data_type = tensor.type
    proto.dims.extend(tensor.shape)
    proto.raw_data = tensor.array.tobytes()


def _write_node(proto: onnx.NodeProto, node: SourceNode, constants: Mapping[str, TensorData]) -> None:
    proto.name, proto.domain, proto.op_type = exported_name(node.name), node.domain, node.op_type
    proto.input.extend(map(exported_name, node.inputs))
    proto.output.extend(map(exported_name, node.outputs))
    for name, value in node.attributes.items():
        if value is None:
            raise ModelError(f"attribute {name!r} of node {node.label!r} is of a kind that cannot be read")
        if isinstance(value, SourceGraph):
            _write_graph(proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g, name, value, constants)
        elif isinstance(value, TensorData):
            _write_tensor(proto.attribute.add(name=name, type=onnx.AttributeProto.TENSOR).t, value)
        elif isinstance(value, list | tuple) and not value:
            proto.attribute.add(name=name, type=_list_type(node, name))
        else:
            proto.attribute.append(helper.make_attribute(name, _with_raw_text(value)))


def _with_raw_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_with_raw_text(item) for item in value]
    return _raw(value) if isinstance(value, str) else value


def _list_type(node: SourceNode, name: str) -> Any:
    """The type of an empty list, which only the operator's schema knows."""
    if onnx.defs.has(node.op_type, node.version, node.domain):
        kind: Any = onnx.defs.get_schema(node.op_type, node.version, node.domain).attributes[name].type
        return int(kind)
    return onnx.AttributeProto.INTS
