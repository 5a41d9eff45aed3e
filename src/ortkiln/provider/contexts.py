"""ONNX Runtime's EPContext nodes, each of which stands for a partition of a compiled model.

The partitions of a model share one archive. It lies in a side file that each node names, or in the first node.
"""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from ortkiln.artifacts.archive import Buffer, digest, pack, unpack
from ortkiln.artifacts.files import write_atomically
from ortkiln.errors import ArtifactError, Error
from ortkiln.graph.source import SourceNode
from ortkiln.planner.deployment import CompiledModel, write_archive
from ortkiln.planner.partition import Partition
from ortkiln.planner.settings import Settings
from ortkiln.provider.api import Pointer, api, ffi, get, shim
from ortkiln.provider.attributes import read_context
from ortkiln.provider.kernel import Kernel

SOURCE = "ortkiln"  # the attribute `source`, by which providers know their own nodes
_MOST_EMBEDDED = 2**31 - 2**20  # protobuf's limit, less room for the graph

_editor = ffi.cast("OrtModelEditorApi*", api.GetModelEditorApi())


def is_context(node: SourceNode) -> bool:
    return (node.domain, node.op_type, node.attributes.get("source")) == ("com.microsoft", "EPContext", SOURCE)


class Contexts:
    """Writes and reads the EPContext nodes of one session."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self._embeds = entries.get("ep.context_embed_mode") == "1"
        self._named_path = entries.get("ep.context_file_path", "")
        self._opened: dict[str, CompiledModel] = {}  # by the attribute `notes`, which identifies an archive

    def write(self, graph: Pointer, kernels: Mapping[str, Kernel]) -> list[Pointer]:
        """A new OrtNode for each kernel, by the name of its fused node."""
        settings = next(iter(kernels.values())).settings
        chunks = pack(write_archive({name: kernel.partition for name, kernel in kernels.items()}, settings))
        identifier = digest(chunks[:1]).hex()[:16]
        content = self._embed(chunks) if self._embeds else self._write_side_file(graph, identifier, chunks)
        identity, nodes = settings.backend.identity, list[Pointer]()
        for name, kernel in kernels.items():
            is_main = not (self._embeds and nodes)
            attributes: dict[str, int | str | bytes] = {
                "source": SOURCE,
                "embed_mode": int(self._embeds),
                "main_context": int(is_main),
                "ep_cache_context": content if is_main else b"",
                "partition_name": name,
                "notes": identifier,
                "hardware_architecture": f"{identity['backend']} {identity['target']}",
                "ep_sdk_version": identity["runtime"],
            }
            nodes.append(_create_node(name, *kernel.ports, attributes))
        return nodes

    def read(
        self, graph: Pointer, node: SourceNode, offered: Sequence[tuple[SourceNode, Pointer]], settings: Settings
    ) -> tuple[Partition, Settings]:
        """The partition that a node stands for, and its settings. `offered` are all such nodes of its graph."""
        identifier = node.attributes.get("notes", "")
        with _blaming(f"cannot load the compiled model of node {node.label!r}"):
            if identifier not in self._opened:
                self._opened[identifier] = CompiledModel(unpack(self._find(graph, identifier, offered)), settings)
            model = self._opened[identifier]
            partition = model.partition(node.attributes.get("partition_name", ""))
            if (len(node.inputs), len(node.outputs)) != (len(partition.graph.inputs), len(partition.graph.outputs)):
                raise ArtifactError("the node's inputs and outputs are not those of its partition")
            return partition, model.settings

    def forget(self) -> None:
        self._opened.clear()

    def _find(self, graph: Pointer, identifier: str, offered: Sequence[tuple[SourceNode, Pointer]]) -> Buffer:
        for node, handle in offered:
            if node.attributes.get("notes", "") == identifier and node.attributes.get("main_context", 1):
                content = read_context(handle)
                if node.attributes.get("embed_mode", 1):
                    return content
                return _map_side_file(self._folder(_model_path(graph) or self._named_path), os.fsdecode(bytes(content)))
        raise ArtifactError("the node that holds its archive is missing")

    @staticmethod
    def _folder(model: str) -> Path:
        if not model:
            raise ArtifactError(
                "it needs a side file, and the model has no path; set the session entry 'ep.context_file_path' to one"
            )
        return Path(model).absolute().parent

    @staticmethod
    def _embed(chunks: Sequence[Buffer]) -> bytes:
        if (size := sum(map(len, chunks))) > _MOST_EMBEDDED:
            raise ArtifactError(f"a compiled model of {size:,} bytes is too large to embed; use embed mode 0")
        return b"".join(chunks)

    def _write_side_file(self, graph: Pointer, identifier: str, chunks: Sequence[Buffer]) -> bytes:
        """Its name follows from its contents, so it never replaces a file that an older model needs."""
        model = self._named_path or _model_path(graph)
        name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', Path(model).stem)[:100]}_IREE_{identifier}.bin"
        with _blaming("cannot write the compiled model"):
            write_atomically(self._folder(model) / name, chunks)
        return name.encode()


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except (Error, OSError) as error:
        raise ArtifactError(f"{subject}: {error}") from error


def _model_path(graph: Pointer) -> str:
    path = get("char*", api.Graph_GetModelPath, graph)
    return os.fsdecode(ffi.string(ffi.cast("wchar_t*" if os.name == "nt" else "char*", path))) if path else ""


def _map_side_file(folder: Path, name: str) -> Buffer:
    """The name comes from the model, so it may lead nowhere but into the model's folder."""
    spelled = PureWindowsPath(name)  # which also reads the other systems' separator
    if "\0" in name or spelled.anchor or ".." in spelled.parts:
        raise ArtifactError(f"its side file {name!r} lies outside the model's folder")
    path = (folder / name).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise ArtifactError(f"its side file {name!r} is a link that leads outside the model's folder")
    if not path.is_file():
        raise ArtifactError(f"its side file {name!r} is missing from {folder}")
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) if path.stat().st_size else b""


def _create_node(
    name: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, int | str | bytes]
) -> Pointer:
    def raw(text: str) -> bytes:
        return text.encode("utf-8", "surrogateescape")

    made: list[Pointer] = []
    try:
        for key, value in attributes.items():
            if isinstance(value, int):
                contents = ffi.new("int64_t*", value), 1, shim.ORT_OP_ATTR_INT
            else:
                data = raw(value) if isinstance(value, str) else value
                contents = ffi.from_buffer(data), len(data), shim.ORT_OP_ATTR_STRING
            made.append(get("void*", api.CreateOpAttr, key.encode(), *contents))
        reads, writes = ([ffi.new("char[]", raw(value)) for value in values] for values in (inputs, outputs))
        ports = reads, len(reads), writes, len(writes)
        node = get("void*", _editor.CreateNode, b"EPContext", b"com.microsoft", raw(name), *ports, made, len(made))
        made = []  # The node owns them now.
        return node
    finally:
        for attribute in made:
            api.ReleaseOpAttr(attribute)
