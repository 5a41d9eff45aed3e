"""Finds and reads the model that a caller names."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ortkiln.errors import ModelError, OptionError
from ortkiln.forks import cached_property

if TYPE_CHECKING:
    import onnx

ModelLike: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

_HUB = "hf://"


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
            return onnx.load_from_string(self.source.read_bytes() if isinstance(self.source, Path) else self.source)
        except DecodeError as error:
            raise ModelError(f"cannot load {self}: it is not an ONNX model") from error

    def input_sizes(self) -> list[tuple[str, int | str]]:
        """Each dimension of an input, with the input's name. A dynamic one is its own name, which may be empty."""
        return [
            (value.name, dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param)
            for value in self.proto.graph.input
            for dim in value.type.tensor_type.shape.dim
        ]

    def require_dims(self, names: Iterable[str]) -> None:
        """ONNX Runtime ignores the override of a dimension that the model lacks."""
        for name in names:
            known = dict.fromkeys(size for _, size in self.input_sizes() if size and isinstance(size, str))
            if name not in known:
                listed = ", ".join(map(repr, known)) or "none"
                raise OptionError(f"the model has no dynamic dimension {name!r}; its names are {listed}")

    def files(self) -> list[Path]:
        """The model's file and those of its external data."""
        if isinstance(self.source, bytes):
            return []
        return [self.source, *{self.source.parent / location.value for _, location in _external_data(self.proto)}]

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
    if isinstance(model, bytes):
        return Model(model)
    if isinstance(model, str) and model.startswith(_HUB):
        return _download(model)
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        if not path.is_file():
            raise ModelError(f"cannot load {path}: {'it is a folder' if path.is_dir() else 'no such file'}")
        return Model(path)

    import onnx

    if not isinstance(model, onnx.ModelProto):
        raise ModelError(f"a model is a path, an hf:// address, bytes or a ModelProto, not {type(model).__name__}")
    return Model(model.SerializeToString())


def nested_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and all the subgraphs inside it."""
    yield graph
    for node in graph.node:
        yield from subgraphs(node)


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


def _download(address: str) -> Model:
    parts = address.removeprefix(_HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"cannot load {address}: expected hf://OWNER/REPO/FILE")
    owner, name, file = parts
    repo = f"{owner}/{name}"
    model = Model(_download_file(repo, file))
    for location in sorted({location.value for _, location in _external_data(model.proto)}):
        _download_file(repo, posixpath.join(posixpath.dirname(file), location))
    return model


def _download_file(repo: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, file))
    except Exception as error:  # The client's errors, and those of its HTTP library, share no base.
        raise ModelError(f"cannot download {_HUB}{repo}/{file}: {' '.join(str(error).split())}") from error
