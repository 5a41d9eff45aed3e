"""Reads the graph that ONNX Runtime offers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from ortkiln.graph.source import DeclaredShape, SourceGraph, SourceNode, TensorData, ValueInfo
from ortkiln.native import Pointer, ffi, shim
from ortkiln.provider.api import ApiError, api, check, decode, decode_path, get, get_list, get_text
from ortkiln.provider.attributes import read_attributes
from ortkiln.provider.external_data import map_external
from ortkiln.provider.tensors import element_type, read_constant


@dataclass(frozen=True)
class Offer:
    """A graph in which the provider may claim nodes."""

    graph: SourceGraph  # For a control-flow body, the outer values that it reads follow its own inputs.
    holder: str  # for a body, the operator that holds it
    handles: dict[int, Pointer]  # by node id; valid until the callback returns
    owners: dict[SourceNode, str]  # the providers of nodes that have one, in bodies too
    lacks_constants: bool = False  # whether some could not be read, and count as inputs


def read_offer(handle: Pointer) -> Offer:
    owners: dict[SourceNode, str] = {}
    reader = _GraphReader(handle, _read_opsets(handle), owners)
    graph = reader.read()
    captured = tuple(name for name in reader.outer if name not in graph.constants)
    graph = replace(graph, inputs=graph.inputs + captured)
    return Offer(graph, _read_holder(handle), reader.handles, owners, reader.lacks_constants)


def read_outline(handle: Pointer) -> Offer:
    """Only what names the nodes and their providers, to account for a graph that cannot be read or planned."""
    owners: dict[SourceNode, str] = {}

    def outline(graph: Pointer) -> SourceGraph:
        nodes = []
        for each in get_list(api.Graph_GetNumNodes, api.Graph_GetNodes, graph):
            nodes.append(
                SourceNode(
                    id=get("size_t", api.Node_GetId, each),
                    name=get_text(api.Node_GetName, each),
                    domain="",
                    op_type=get_text(api.Node_GetOperatorType, each),
                    version=0,
                    inputs=(),
                    outputs=tuple(read_signature(each)[1]),
                    attributes={name: outline(body) for name, body in _list_bodies(each).items()},
                )
            )
            if owner := get_text(api.Node_GetEpName, each):
                owners[nodes[-1]] = owner
        return SourceGraph(tuple(nodes), (), (), {}, {}, {})

    return Offer(outline(handle), _read_holder(handle), {}, owners)


def read_model_path(graph: Pointer) -> str:
    return decode_path(get("char*", api.Graph_GetModelPath, graph))


def read_node_ids(graph: Pointer) -> list[int]:
    return [get("size_t", api.Node_GetId, node) for node in get_list(api.Graph_GetNumNodes, api.Graph_GetNodes, graph)]


def read_signature(node: Pointer) -> tuple[list[str], list[str]]:
    """The names of a fused node's inputs and outputs."""
    inputs = get_list(api.Node_GetNumInputs, api.Node_GetInputs, node)
    outputs = get_list(api.Node_GetNumOutputs, api.Node_GetOutputs, node)
    return [_read_name(value) for value in inputs], [_read_name(value) for value in outputs]


class _GraphReader:
    def __init__(
        self, graph: Pointer, opsets: dict[str, int], owners: dict[SourceNode, str], parent: _GraphReader | None = None
    ) -> None:
        self.handles: dict[int, Pointer] = {}
        self.outer: list[str] = []
        self.lacks_constants = False
        self._graph = graph
        self._opsets = opsets
        self._owners = owners
        self._parent = parent
        self._values: dict[str, Pointer] = {}

    def read(self) -> SourceGraph:
        inputs = self._names(get_list(api.Graph_GetNumInputs, api.Graph_GetInputs, self._graph))
        nodes = tuple(map(self._read_node, get_list(api.Graph_GetNumNodes, api.Graph_GetNodes, self._graph)))
        outputs = self._names(get_list(api.Graph_GetNumOutputs, api.Graph_GetOutputs, self._graph))

        # ONNX Runtime flags values by name, so a local value can carry the flags of an outer one that it shadows.
        local = {name for node in nodes for name in node.outputs}
        local.update(name for name in inputs if get("bool", api.ValueInfo_IsRequiredGraphInput, self._values[name]))
        free = {name: value for name, value in self._values.items() if name not in local}
        self.outer = [name for name in free if get("bool", api.ValueInfo_IsFromOuterScope, free[name])]
        fixed = [name for name in free if get("bool", api.ValueInfo_IsConstantInitializer, free[name])]
        contents = {name: self._read_constant(name) for name in fixed}

        return SourceGraph(
            nodes=nodes,
            inputs=tuple(name for name in inputs if name not in contents),
            outputs=outputs,
            values={name: _read_value_info(value) for name, value in self._values.items()},
            constants={name: tensor for name, tensor in contents.items() if tensor is not None},
            opsets=self._opsets,
        )

    def _read_constant(self, name: str) -> TensorData | None:
        value = self._values[name]
        try:
            return read_constant(get("void*", api.ValueInfo_GetInitializerValue, value))
        except ApiError:  # ONNX Runtime looks for external data only among a graph's own weights.
            if not get("bool", api.ValueInfo_IsFromOuterScope, value):
                raise
        if self._parent:
            return self._parent._read_constant(name)
        # A session's entry for the weights' folder moves the path that ONNX Runtime gives for the model.
        tensor = map_external(value, _read_value_info(value), Path(read_model_path(self._graph)))
        self.lacks_constants |= tensor is None
        return tensor

    def _names(self, values: list[Pointer]) -> tuple[str, ...]:
        names = tuple(map(_read_name, values))
        self._values.update((name, value) for name, value in zip(names, values, strict=True) if name)
        return names

    def _read_node(self, handle: Pointer) -> SourceNode:
        captured = get_list(api.Node_GetNumImplicitInputs, api.Node_GetImplicitInputs, handle)
        node = SourceNode(
            id=get("size_t", api.Node_GetId, handle),
            name=get_text(api.Node_GetName, handle),
            domain=get_text(api.Node_GetDomain, handle),
            op_type=get_text(api.Node_GetOperatorType, handle),
            version=get("int", api.Node_GetSinceVersion, handle),
            inputs=self._names(get_list(api.Node_GetNumInputs, api.Node_GetInputs, handle)),
            outputs=self._names(get_list(api.Node_GetNumOutputs, api.Node_GetOutputs, handle)),
            # ONNX Runtime's order is that of a hash table.
            implicit_inputs=self._names(sorted(captured, key=_read_name)),
            attributes=read_attributes(handle) | self._read_bodies(handle),  # which look those inputs up
        )
        self.handles[node.id] = handle
        if owner := get_text(api.Node_GetEpName, handle):
            self._owners[node] = owner
        return node

    def _read_bodies(self, node: Pointer) -> dict[str, SourceGraph]:
        bodies = _list_bodies(node)
        return {name: _GraphReader(body, self._opsets, self._owners, self).read() for name, body in bodies.items()}


def _list_bodies(node: Pointer) -> dict[str, Pointer]:
    count = get("size_t", api.Node_GetNumSubgraphs, node)
    if not count:
        return {}
    bodies, names = ffi.new("void*[]", count), ffi.new("const char*[]", count)
    check(api.Node_GetSubgraphs(node, bodies, count, names))
    return {decode(names[i]): bodies[i] for i in range(count)}


def _read_holder(graph: Pointer) -> str:
    parent = get("void*", api.Graph_GetParentNode, graph)
    return get_text(api.Node_GetOperatorType, parent) if parent else ""


def _read_name(value: Pointer) -> str:
    return get_text(api.GetValueInfoName, value) if value else ""


def _read_opsets(graph: Pointer) -> dict[str, int]:
    count = get("size_t", api.Graph_GetNumOperatorSets, graph)
    domains, versions = ffi.new("const char*[]", count), ffi.new("int64_t[]", count)
    check(api.Graph_GetOperatorSets(graph, domains, versions, count))
    return {decode(domains[i]): versions[i] for i in range(count)}


def _read_value_info(value: Pointer) -> ValueInfo:
    type_info = ffi.new("void**")
    if status := api.GetValueInfoTypeInfo(value, type_info):  # The type of a body's value can be unknown.
        api.ReleaseStatus(status)
    if not type_info[0] or get("int", api.GetOnnxTypeFromTypeInfo, type_info[0]) != shim.ONNX_TYPE_TENSOR:
        return ValueInfo(None, None)
    tensor_info = get("void*", api.CastTypeInfoToTensorInfo, type_info[0])
    return ValueInfo(element_type(get("int", api.GetTensorElementType, tensor_info)), _read_shape(tensor_info))


def _read_shape(tensor_info: Pointer) -> DeclaredShape | None:
    if not api.TensorTypeAndShape_HasShape(tensor_info):
        return None
    rank = get("size_t", api.GetDimensionsCount, tensor_info)
    sizes, names = ffi.new("int64_t[]", rank), ffi.new("const char*[]", rank)
    check(api.GetDimensions(tensor_info, sizes, rank))
    check(api.GetSymbolicDimensions(tensor_info, names, rank))
    return tuple(sizes[i] if sizes[i] >= 0 else decode(names[i]) or None for i in range(rank))
