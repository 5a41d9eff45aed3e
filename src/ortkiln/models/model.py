"""Finds and reads the model that a caller names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ortkiln.errors import ModelError, OptionError
from ortkiln.forks import cached_property
from ortkiln.models.hub import HUB_FORMS, HubFile, is_on_hub
from ortkiln.models.origin import Origin, read_origin
from ortkiln.models.paths import expand_user, is_unicode
from ortkiln.models.wire import named_files, open_model

if TYPE_CHECKING:
    import onnx

ModelLike: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"
RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


@dataclass(frozen=True)
class Model:
    """A model in a form that `InferenceSession` takes."""

    source: Path | bytes

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else "the model"

    @cached_property
    def proto(self) -> onnx.ModelProto:
        """The model without its external data. Importing `onnx` is slow, so ask only when the graph is needed."""
        import onnx
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

        try:
            proto = onnx.load_from_string(self.source.read_bytes() if isinstance(self.source, Path) else self.source)
        except DecodeError as error:
            raise ModelError(f"cannot load {self}: it is not an ONNX model") from error
        for value in (*proto.graph.input, *proto.graph.output):
            names: list[object] = [value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim)]
            for name in names:
                if isinstance(name, bytes):  # as protobuf gives what is not UTF-8
                    raise self.undecodable(name)
        return proto

    def undecodable(self, name: bytes) -> ModelError:
        """The error for such a name of an input, an output or one of their dimensions."""
        return ModelError(f"cannot load {self}: the name {name!r} is not UTF-8, as ONNX Runtime's Python API needs")

    @cached_property
    def origin(self) -> Origin | None:
        """None unless it is a compiled model. Here and below, what is no model is left for ONNX Runtime to refuse."""
        with suppress(OSError, ValueError):
            return read_origin(open_model(self.source))
        return None

    @cached_property
    def named_files(self) -> list[str]:
        """Its external data and side files, by their paths from its folder."""
        with suppress(OSError, ValueError):
            return sorted(named_files(open_model(self.source)))
        return []

    @cached_property
    def ranked_values(self) -> set[str]:
        """The inputs and outputs that are tensors of a declared rank."""
        with suppress(OSError, ValueError):
            model = open_model(self.source)
            values = (*model.all("graph", "input"), *model.all("graph", "output"))
            return {value.text("name") for value in values if any(value.all("type", "tensor_type", "shape"))}
        return set()

    def dynamic_sizes(self) -> list[tuple[str, str]]:
        """For each dynamic dimension of an input, the input's name and its own, which may be empty."""
        try:
            return [
                (value.text("name"), dim.text("dim_param"))
                for value in open_model(self.source).all("graph", "input")
                for dim in value.all("type", "tensor_type", "shape", "dim")
                if (size := dim.integer("dim_value")) is None or size < 0
            ]
        except ValueError as error:
            raise ModelError(f"cannot load {self}: it is not an ONNX model") from error

    def require_dims(self, names: Iterable[str]) -> None:
        """ONNX Runtime ignores the override of a dimension that the model lacks."""
        for name in names:
            known = dict.fromkeys(size for _, size in self.dynamic_sizes() if size)
            if name not in known:
                listed = ", ".join(map(repr, known)) or "none"
                raise OptionError(f"the model has no dynamic dimension {name!r}; its names are {listed}")

    def files(self) -> list[Path]:
        """The model's file and those that it names."""
        if isinstance(self.source, bytes):
            return []
        return [self.source, *(self.source.parent / name for name in self.named_files)]

    def with_weights(self) -> onnx.ModelProto:
        """A copy that holds its external data. Load a session first: ONNX Runtime vets where the data lies."""
        import onnx

        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        folder = self.source.parent if isinstance(self.source, Path) else Path()
        for tensor, location in _external_data(proto):
            # The Hub's cache holds symbolic links, which onnx refuses to follow.
            file = (folder / location.value).resolve()
            location.value = file.name
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(file.parent))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return proto


def load_model(model: ModelLike) -> Model:
    if isinstance(model, bytes | bytearray | memoryview):
        return Model(bytes(model))
    if isinstance(model, str) and is_on_hub(model):
        return _download(model)
    if isinstance(model, str | os.PathLike):
        return _find(expand_user(model))

    import onnx

    if not isinstance(model, onnx.ModelProto):
        raise ModelError(f"a model is a path, an hf:// address, bytes or a ModelProto, not {type(model).__name__}")
    try:
        return Model(model.SerializeToString())
    except Exception as error:  # Which one depends on protobuf's version.
        raise ModelError(f"cannot load the model: {error}; past 2 GB, save it with external data") from error


def nested_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and all the subgraphs inside it."""
    yield graph
    for node in graph.node:
        yield from subgraphs(node)


def is_random(model: onnx.ModelProto) -> bool:
    """Whether it has an operator that draws random numbers."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    nodes += [inner for node in nodes for graph in subgraphs(node) for inner in graph.node]
    return any(node.op_type in RANDOM_OPERATORS for node in nodes)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from nested_graphs(attribute.g)


def _external_data(proto: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, onnx.StringStringEntryProto]]:
    """Each tensor that is stored in another file, with the entry that names the file."""
    for graph in nested_graphs(proto.graph):
        for tensor in (*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)):
            if tensor.data_location == tensor.EXTERNAL:
                yield from ((tensor, entry) for entry in tensor.external_data if entry.key == "location")


def _find(path: Path) -> Model:
    if not is_unicode(path):
        raise ModelError(f"cannot load {str(path)!a}: ONNX Runtime takes only paths that are UTF-8 text")
    try:
        if not path.is_file():
            raise ModelError(f"cannot load {path}: {'it is a folder' if path.is_dir() else 'no such file'}")
        path.open("rb").close()
    except OSError as error:
        raise ModelError(f"cannot load {path}: {error.strerror}") from error
    return Model(path)


def _download(address: str) -> Model:
    if not (file := HubFile.parse(address)):
        raise ModelError(f"cannot load {address}: expected {HUB_FORMS}")
    model = Model(file.download())
    for name in model.named_files:
        file.beside(name).download()
    return model
