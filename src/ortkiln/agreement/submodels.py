"""Makes runnable models out of some of a model's nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ortkiln.artifacts.archive import digest
from ortkiln.errors import InputError
from ortkiln.models.model import Model, subgraphs
from ortkiln.models.values import Values


@dataclass(frozen=True)
class Submodel:
    """A model with inputs for it. Its nodes are in topological order."""

    proto: onnx.ModelProto
    feeds: Values


class Workspace:
    """A folder that holds a model's weights once, so that each submodel is small and none meets protobuf's limit."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def admit(self, model: Model, feeds: Values) -> Submodel:
        proto = model.with_weights()
        onnx.save(proto, self.folder / "whole.onnx", save_as_external_data=True, location="weights")
        inputs = [value for value in proto.graph.input if value.name in feeds]
        return extract(proto, topological(proto.graph.node), inputs, proto.graph.output, feeds)

    def model(self, part: Submodel) -> Model:
        content = part.proto.SerializeToString()
        (path := self.folder / f"{digest([content]).hex()}.onnx").write_bytes(content)
        return Model(path)

    def detach(self, part: Submodel) -> Submodel:
        """A copy that outlives the folder."""
        return Submodel(self.model(part).with_weights(), part.feeds)


def extract(
    source: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Iterable[onnx.ValueInfoProto],
    feeds: Values,
) -> Submodel:
    """A model of `nodes`, with those of `inputs` and of the source's weights that they read."""
    outputs = list(outputs)
    needed = {name for node in nodes for name in reads(node)} | {value.name for value in outputs}
    inputs = [value for value in inputs if value.name in needed]
    needed -= {value.name for value in inputs}
    graph = onnx.helper.make_graph(
        nodes,
        source.graph.name,
        inputs,
        outputs,
        [tensor for tensor in source.graph.initializer if tensor.name in needed],
        sparse_initializer=[tensor for tensor in source.graph.sparse_initializer if tensor.values.name in needed],
    )
    proto = onnx.helper.make_model(
        graph,
        # Before version 4, every initializer had to be an input too.
        ir_version=max(source.ir_version, 4),
        opset_imports=source.opset_import,
        functions=source.functions,
    )
    return Submodel(proto, {value.name: feeds[value.name] for value in inputs})


def body_model(
    whole: Submodel, body: onnx.GraphProto, outer: Sequence[onnx.ValueInfoProto], values: Values, own: Values
) -> Submodel:
    """One run of a body, with `own` for its inputs. It gets the `outer` values as inputs too, and keeps constants."""
    source = onnx.ModelProto()
    source.CopyFrom(whole.proto)
    source.graph.initializer.extend(body.initializer)
    outputs = [value.name for value in body.output]
    nodes = ancestors([*whole.proto.graph.node, *topological(body.node)], outputs, (value.name for value in outer))
    inputs = [*outer, *(declare(name, value) for name, value in own.items())]
    return extract(source, nodes, inputs, untyped(dict.fromkeys(outputs)), values | own)


def reads(node: onnx.NodeProto) -> set[str]:
    """The values that a node needs, with the outer ones that its subgraphs read."""
    used, defined = set(node.input), {""}
    for graph in subgraphs(node):
        used.update((name for inner in graph.node for name in inner.input), (value.name for value in graph.output))
        defined.update(name for inner in graph.node for name in inner.output)
        defined.update((value.name for value in graph.input), (tensor.name for tensor in graph.initializer))
    return set(node.input) - {""} | used - defined


def ancestors(nodes: Sequence[onnx.NodeProto], names: Iterable[str], known: Iterable[str] = ()) -> list[onnx.NodeProto]:
    """The nodes, in order, that compute `names` from the `known` values."""
    known = set(known)
    wanted = set(names) - known
    found = []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            found.append(node)
            wanted |= reads(node) - known
    return found[::-1]


def computed_values(whole: Submodel) -> set[str]:
    """The values that depend on the inputs. The others are constants, which must stay so in a submodel."""
    computed = set(whole.feeds)
    for node in whole.proto.graph.node:
        if reads(node) & computed:
            computed.update(node.output)
    return computed - {""}


def untyped(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    """Outputs whose types ONNX Runtime infers."""
    return [onnx.ValueInfoProto(name=name) for name in names]


def declare(name: str, value: Any, inferred_shape: Sequence[int | str | None] = ()) -> onnx.ValueInfoProto:
    """An input for `value`. Sizes that were dynamic stay so, since they are compiled differently."""
    if not isinstance(value, np.ndarray):
        raise InputError(f"{name!r} is not a tensor")
    shape = inferred_shape if len(inferred_shape) == value.ndim else [None] * value.ndim
    sizes = [size if isinstance(dim, int) else None for dim, size in zip(shape, value.shape, strict=True)]
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), sizes)


def topological(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes in their own order if that is valid. ONNX requires it, but ONNX Runtime does not."""
    producer = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = {index: {producer[name] for name in reads(node) if name in producer} for index, node in enumerate(nodes)}
    if all(earlier < index for index, needed in needs.items() for earlier in needed):
        return list(nodes)
    return [nodes[index] for index in TopologicalSorter(needs).static_order()]
