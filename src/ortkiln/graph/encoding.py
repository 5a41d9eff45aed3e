"""Source graphs, sizes and constant expressions in JSON's types, with their arrays in a list of buffers beside it.

Compiled models hold source graphs for good: docs/reference/format.md specifies the encoding, which may only grow.
Sizes and constant expressions are part of the stored code, and may change with its version.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortkiln.artifacts.archive import Buffer, digest
from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Atom, Dim
from ortkiln.graph.evaluate import in_order
from ortkiln.graph.op import Op, keywords
from ortkiln.graph.source import Array, ElementType, SourceGraph, SourceNode, TensorData, ValueInfo
from ortkiln.pages import read_once

Json: TypeAlias = Any


class Encoder:
    """Equal bytes are stored once: ONNX Runtime's folding copies weights, as when a tied embedding is reshaped."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.atoms: list[Json] = []
        self.digests: dict[bytes, int] = {}  # of the arrays, with their positions in `buffers`
        self._known: dict[tuple[int, int], tuple[int, Array]] = {}  # by address and length; the array keeps them valid
        self._atom_numbers: dict[Atom, int] = {}

    def buffer(self, data: Buffer) -> int:
        self.buffers.append(data)
        return len(self.buffers) - 1

    def array(self, array: Array) -> int:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        memory = data.ctypes.data, data.nbytes
        if memory not in self._known:
            if (contents := digest(read_once(data.data))) not in self.digests:
                self.digests[contents] = self.buffer(data.data)
            self._known[memory] = self.digests[contents], data
        return self._known[memory][0]

    def tensor(self, tensor: TensorData) -> Json:
        return [int(tensor.type), tensor.shape, self.array(tensor.array)]

    def graph(self, graph: SourceGraph) -> Json:
        return {
            "nodes": [self._node(node) for node in graph.nodes],
            "inputs": graph.inputs,
            "outputs": graph.outputs,
            "values": {name: [value.type, value.shape] for name, value in graph.values.items()},
            "constants": {name: self.tensor(tensor) for name, tensor in graph.constants.items()},
            "opsets": graph.used_opsets(),
        }

    def _node(self, node: SourceNode) -> Json:
        attributes = {name: self._attribute(value) for name, value in node.attributes.items()}
        head = [node.id, node.name, node.domain, node.op_type, node.version]
        return [*head, node.inputs, node.outputs, attributes, node.implicit_inputs]

    def _attribute(self, value: Any) -> Json:
        if isinstance(value, TensorData):
            return {"tensor": self.tensor(value)}
        return {"graph": self.graph(value)} if isinstance(value, SourceGraph) else value

    def dim(self, dim: Dim) -> Json:
        """A number, or terms that are each a coefficient and positions in `atoms`."""
        if isinstance(dim, int):
            return dim
        for atom in dims.inside_out([dim], self._atom_numbers.__contains__):
            name = str(atom) if atom.kind == "symbol" else ""
            self.atoms.append([atom.kind, self.shape(atom.args), atom.low, atom.high, name])
            self._atom_numbers[atom] = len(self.atoms) - 1
        return [[factor, *(self._atom_numbers[atom] for atom in monomial)] for monomial, factor in dim.terms.items()]

    def shape(self, shape: Iterable[Dim]) -> Json:
        return [self.dim(size) for size in shape]

    def constants(self, constants: Sequence[Tensor]) -> Json:
        numbers = {tensor: number for number, tensor in enumerate(in_order(constants))}
        steps = [
            [t.op.name, t.dtype.name, t.shape, [numbers[arg] for arg in t.args], _encode_attrs(t)]
            if t.content is None
            else [ops.CONSTANT.name, t.dtype.name, t.shape, self.array(t.content), {}]
            for t in numbers
        ]
        return {"steps": steps, "results": [numbers[tensor] for tensor in constants]}


class Decoder:
    """The inverse. Its arrays are read-only views of the buffers."""

    def __init__(self, buffers: Sequence[Buffer], atoms: Json = ()) -> None:
        self.buffers = buffers
        self._atoms: list[Atom] = []
        for kind, args, low, high, name in atoms:
            self._atoms.append(Atom(kind, self.shape(args), low, high, name))

    def array(self, number: int, dtype: Any, shape: Sequence[int]) -> Array:
        array = np.frombuffer(self.buffers[number], dtype).reshape(shape)
        array.flags.writeable = False
        return array

    def tensor(self, encoded: Json) -> TensorData:
        number, shape, buffer = encoded
        type, shape = ElementType(number), tuple(shape)
        return TensorData(type, shape, self.array(buffer, type.storage, type.stored_shape(shape)))

    def graph(self, encoded: Json) -> SourceGraph:
        return SourceGraph(
            nodes=tuple(map(self._node, encoded["nodes"])),
            inputs=tuple(encoded["inputs"]),
            outputs=tuple(encoded["outputs"]),
            values={
                name: ValueInfo(ElementType(type) if type else None, None if shape is None else tuple(shape))
                for name, (type, shape) in encoded["values"].items()
            },
            constants={name: self.tensor(tensor) for name, tensor in encoded["constants"].items()},
            opsets=encoded["opsets"],
        )

    def _node(self, encoded: Json) -> SourceNode:
        id, name, domain, op_type, version, inputs, outputs, attributes, implicit = encoded
        values = {key: self._attribute(value) for key, value in attributes.items()}
        return SourceNode(id, name, domain, op_type, version, tuple(inputs), tuple(outputs), values, tuple(implicit))

    def _attribute(self, encoded: Json) -> Any:
        if not isinstance(encoded, dict):
            return encoded
        return self.tensor(encoded["tensor"]) if "tensor" in encoded else self.graph(encoded["graph"])

    def dim(self, encoded: Json) -> Dim:
        if isinstance(encoded, int):
            return encoded
        return dims.Poly({tuple(self._atoms[number] for number in monomial): factor for factor, *monomial in encoded})

    def shape(self, encoded: Json) -> dims.Shape:
        return tuple(map(self.dim, encoded))

    def constants(self, encoded: Json) -> list[Tensor]:
        g, tensors = Graph(), list[Tensor]()
        for name, dtype, shape, source, attrs in encoded["steps"]:
            tensor = g.leaf(ops.BY_NAME[name], shape, np.dtype(dtype))
            if tensor.op is ops.CONSTANT:
                tensor.content = self.array(source, tensor.dtype, shape)
            else:
                tensor.args, tensor.is_constant = tuple(tensors[number] for number in source), True
                tensor.attrs = tensor.op.attrs(**{key: _decode_attribute(value) for key, value in attrs.items()})
            tensors.append(tensor)
        return [tensors[number] for number in encoded["results"]]


def _encode_attrs(node: Tensor) -> Json:
    return {key: value.name if isinstance(value, Op) else value for key, value in keywords(node.attrs).items()}


def _decode_attribute(value: Json) -> Any:
    """The only text is the name of a reduction's operator."""
    if isinstance(value, str):
        return ops.BY_NAME[value]
    return tuple(value) if isinstance(value, list) else value
