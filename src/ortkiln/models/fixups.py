"""Makes up for what ONNX Runtime cannot write into a compiled model."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from ortkiln.models.model import Model, nested_graphs
from ortkiln.models.wire import open_model

if TYPE_CHECKING:
    import onnx

_MOST_INLINE_BYTES = 127  # ONNX Runtime moves a larger tensor out of the graph, and leaves its address there
_FIRST_IR_WITH_OVERRIDES = 4
_IR_VERSION_TAG = 0x08


def with_external_weights(model: Model, folder: Path) -> Model:
    """A copy in `folder`. ONNX Runtime can write a body's own weights only if it has read them from a file."""
    import onnx

    proto, copy = model.with_weights(), folder / "source.onnx"
    for graph in nested_graphs(proto.graph):
        attributes = (attribute for node in graph.node if node.op_type == "Constant" for attribute in node.attribute)
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))):
            if not tensor.HasField("raw_data") and tensor.data_type != tensor.STRING:
                tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
            if len(tensor.raw_data) > _MOST_INLINE_BYTES:
                onnx.external_data_helper.set_external_data(tensor, "source.data")
    onnx.save(proto, copy)
    return Model(copy)


def restore_overridable_inputs(source: Model, compiled: Path) -> None:
    """ONNX Runtime writes an input that has a default as a constant, which no feed and no LoRA adapter can set."""
    if not _input_names(source.source) - _input_names(compiled) or source.proto.ir_version < _FIRST_IR_WITH_OVERRIDES:
        return
    import onnx

    proto = onnx.load(compiled, format="protobuf", load_external_data=False)
    graph, original = proto.graph, source.proto.graph
    required = {value.name: value for value in graph.input}
    restored = {value.name for value in original.input} - required.keys()
    if unread := restored - {tensor.name for tensor in graph.initializer}:
        graph.initializer.extend(tensor for tensor in source.with_weights().graph.initializer if tensor.name in unread)
        restored &= {tensor.name for tensor in graph.initializer}
    _forget_inferred_shapes(graph, original)
    inputs = [required.get(value.name, value) for value in original.input if value.name in {*required, *restored}]
    others = [value for value in graph.value_info if value.name not in restored]
    for field, values in (("input", inputs), ("value_info", others)):
        graph.ClearField(field)
        getattr(graph, field).extend(values)
    onnx.save(proto, compiled, format="protobuf")


def restore_ir_version(source: Model, compiled: Path) -> None:
    """ONNX Runtime writes its own newest, which an older release refuses. It lists no initializer as an input."""
    version = max(source.proto.ir_version, _FIRST_IR_WITH_OVERRIDES)
    with compiled.open("r+b") as file:
        tag, written = file.read(2)  # Protobuf writes fields in the order of their numbers, and this is the first.
        if tag == _IR_VERSION_TAG and version < written < 0x80:
            file.seek(1)
            file.write(bytes([version]))


def _input_names(model: Path | bytes) -> set[str]:
    return {value.text("name") for value in open_model(model).all("graph", "input")}


def _forget_inferred_shapes(graph: onnx.GraphProto, original: onnx.GraphProto) -> None:
    """ONNX Runtime inferred them from the defaults. Those of EPContext nodes' results are from before that."""

    def typed_values(main: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
        bodies = list(nested_graphs(main))[1:]
        values = [*main.output, *main.value_info]
        return values + [value for body in bodies for value in (*body.input, *body.output, *body.value_info)]

    declared = defaultdict(list)
    for value in typed_values(original):
        declared[value.name].append(value.type)
    kept = {name for node in graph.node if node.op_type == "EPContext" for name in node.output}
    for value in (value for value in typed_values(graph) if value.name not in kept):
        if (types := declared[value.name]) and all(each == types[0] and each.ByteSize() for each in types):
            value.type.CopyFrom(types[0])
        elif value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
