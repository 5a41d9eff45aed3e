"""ONNX Runtime's EPContext nodes, each of which stands for a partition of a compiled model.

The partitions of a model share one archive. It lies in a side file that each node names, or in the first node.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ortkiln.artifacts.archive import Buffer, OpenArchive, identify, pack
from ortkiln.artifacts.side_files import map_side_file, write_side_file
from ortkiln.declarations import option_name
from ortkiln.errors import ArtifactError, Error, TooLarge
from ortkiln.graph.source import SourceGraph, SourceNode
from ortkiln.native import Pointer, ffi, shim
from ortkiln.planner.plan import fits_context_node
from ortkiln.provider.api import api, get
from ortkiln.provider.attributes import read_context
from ortkiln.provider.kernel import PartitionKernel, Ports
from ortkiln.provider.reader import Offer, read_model_path
from ortkiln.provider.settings import OPTION_PREFIX
from ortkiln.store.compiled_model import CompiledModel, write_archive
from ortkiln.variants.partition import Partition
from ortkiln.variants.settings import Settings

SOURCE = "ortkiln"  # the attribute `source`, by which providers know their own nodes
# With this entry, ONNX Runtime tells providers that the model lies in that folder, and hides where it really is.
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_NODE_NAMES = (
    "ortkiln puts ep.context_node_name_prefix only in the attribute partition_name: ONNX Runtime itself names a "
    "plugin's nodes. They may be renamed afterwards, as by onnx.compose.add_prefix"
)
_MOST_EMBEDDED = 2**31 - 2**20  # protobuf's limit, less room for the graph

_editor = ffi.cast("OrtModelEditorApi*", api.GetModelEditorApi())


def is_context(node: SourceNode) -> bool:
    return (node.domain, node.op_type, node.attributes.get("source")) == ("com.microsoft", "EPContext", SOURCE)


def captured_constants(graph: SourceGraph, claimed: Set[int]) -> list[str]:
    """Those that the bodies of other providers' nodes read. ONNX Runtime writes only constants that a node lists.

    An input counts, as it may have a default.
    """
    read = dict.fromkeys(name for node in graph.nodes if node.id not in claimed for name in node.implicit_inputs)
    types = {name: graph.values[name].type for name in graph.inputs}
    types |= {name: tensor.type for name, tensor in graph.constants.items()}
    return [name for name in read if (type := types.get(name)) and fits_context_node(type)]


class Claim(NamedTuple):
    """A partition that is about to become a kernel."""

    partition: Partition
    settings: Settings  # a compiled model brings some options of its own
    ports: Ports
    replace_code: Callable[[str], Partition] | None = None  # compiles a stored partition again, for this reason


class Contexts:
    """Writes and reads the EPContext nodes of one session."""

    def __init__(self, entries: Mapping[str, str], detached: Mapping[str, memoryview]) -> None:
        self._detached = detached  # archives that the caller took out of the nodes, by the attribute `notes`
        self._embeds = entries.get("ep.context_embed_mode") == "1"
        self._named_path = entries.get("ep.context_file_path", "")
        self._name_prefix = entries.get("ep.context_node_name_prefix", "")
        self._weights_folder = entries.get(_WEIGHTS_FOLDER, "")
        self._chosen = {option_name(key.lower().removeprefix(OPTION_PREFIX)) for key in entries}
        self._opened: dict[str, CompiledModel] = {}  # by the attribute `notes`, which identifies an archive

    def write(self, graph: Pointer, kernels: Mapping[str, PartitionKernel], captured: Sequence[str]) -> list[Pointer]:
        """A new OrtNode for each kernel, by its fused node's name. The first also lists the `captured_constants`."""
        settings, model = next(iter(kernels.values())).settings, self._named_path or read_model_path(graph)
        if prefix := self._name_prefix:
            settings.warn(_NODE_NAMES)
        with _blaming("cannot write the compiled model"):
            if any(each.settings.options.kept != settings.options.kept for each in kernels.values()):
                raise ArtifactError("its parts were compiled with different options; set them in this session")
            archive = write_archive({prefix + name: each.partition for name, each in kernels.items()}, settings)
            chunks = pack(archive)
            # From bytes to bytes there is no place for a side file.
            embeds = self._embeds or not model or self._would_lose_side_file(Path(model), chunks)
            content = _embed(chunks) if embeds else write_side_file(Path(model), chunks)
        identity, nodes = settings.backend.identity, list[Pointer]()
        targets = ",".join(each["target"] for each in archive.content["code"]["targets"])
        for name, kernel in kernels.items():
            is_main = not (embeds and nodes)
            attributes: dict[str, int | str | bytes] = {
                "source": SOURCE,
                "embed_mode": int(embeds),
                "main_context": int(is_main),
                "ep_cache_context": content if is_main else b"",
                "partition_name": prefix + name,
                "notes": identify(chunks[0]),
                "hardware_architecture": f"{identity['backend']} {targets}",
                "ep_sdk_version": identity["runtime"],
            }
            inputs = [*kernel.ports.inputs, *(() if nodes else captured)]
            nodes.append(_create_node(name, inputs, kernel.ports.outputs, attributes))
        return nodes

    def read(self, graph: Pointer, offer: Offer, node: SourceNode, settings: Settings) -> Claim:
        subject = f"cannot load the compiled model of node {node.label!r}"
        identifier, name = node.attributes.get("notes", ""), node.attributes.get("partition_name", "")
        with _blaming(subject), _distrusting():
            if identifier not in self._opened:
                data, is_mapped = self._find(graph, offer, identifier)
                archive = OpenArchive(data, is_mapped=is_mapped)
                if identify(data) != identifier:
                    raise ArtifactError("it was altered: its archive or side file is that of another model")
                self._opened[identifier] = CompiledModel(archive, settings, self._chosen)
            model = self._opened[identifier]
            source = model.graph(name)
            ports = Ports(node.inputs[: len(source.inputs)], node.outputs)
            if _types(offer.graph, *ports) != _types(source, source.inputs, source.outputs):
                raise ArtifactError("it was altered: the node's inputs and outputs are not those of its partition")

            @_blaming(subject)
            @_distrusting()
            def replace_code(reason: str) -> Partition:
                return model.replace_code(source, reason)

            return Claim(model.partition(name, source), model.settings, ports, replace_code)

    def forget(self) -> None:
        self._opened, self._detached = {}, {}

    def _would_lose_side_file(self, model: Path, chunks: Sequence[Buffer]) -> bool:
        """Whether a session with the same weights folder would not find one, and the archive can do without."""
        is_elsewhere = bool(self._weights_folder) and Path(self._weights_folder).resolve() != model.parent.resolve()
        return is_elsewhere and sum(map(len, chunks)) <= _MOST_EMBEDDED

    def _map_side_file(self, graph: Pointer, name: str) -> Buffer:
        reported, advice = read_model_path(graph), "set the session entry 'ep.context_file_path' to the model's path"
        if not (reported or self._named_path):
            raise ArtifactError(f"it has a side file, and the model has no path; {advice}")
        if not self._weights_folder:
            return map_side_file(Path(reported or self._named_path), name)
        if self._named_path and not os.path.lexists(Path(self._weights_folder, name)):
            return map_side_file(Path(self._named_path), name)
        try:
            return map_side_file(Path(reported or self._named_path), name)
        except ArtifactError as error:
            raise ArtifactError(f"{error}. A weights folder hides where the model lies; {advice}") from None

    def _find(self, graph: Pointer, offer: Offer, identifier: str) -> tuple[Buffer, bool]:
        """The archive, and whether it is a mapped file."""
        if identifier in self._detached:
            return self._detached[identifier], False
        for node in filter(is_context, offer.graph.nodes):
            if node.attributes.get("notes", "") == identifier and node.attributes.get("main_context", 1):
                content = read_context(offer.handles[node.id])
                if node.attributes.get("embed_mode", 1):
                    return content, False
                return self._map_side_file(graph, os.fsdecode(bytes(content))), True
        raise ArtifactError("the node that holds its archive is missing")


def _embed(chunks: Sequence[Buffer]) -> bytes:
    if (size := sum(map(len, chunks))) > _MOST_EMBEDDED:
        raise TooLarge(f"at {size:,} bytes it is too large to embed; use embed mode 0, and name the output's path")
    return b"".join(chunks)


def _types(graph: SourceGraph, *sides: Sequence[str]) -> list[list[int | None]]:
    """Code trusts the types of its tensors: given narrower ones, it would run off their ends."""
    return [[graph.values[name].type if name in graph.values else None for name in names] for names in sides]


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except (Error, OSError) as error:
        raise (type(error) if isinstance(error, ArtifactError) else ArtifactError)(f"{subject}: {error}") from error


@contextmanager
def _distrusting() -> Iterator[None]:
    """A checksum proves only that the contents are those that someone wrote."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ArtifactError(f"its contents are not valid ({error!r})") from error


def _create_node(
    name: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, int | str | bytes]
) -> Pointer:
    def raw(text: str) -> bytes:
        return text.encode("utf-8", "surrogateescape")

    made = ffi.new("void*[]", len(attributes))
    try:
        for index, (key, value) in enumerate(attributes.items()):
            if isinstance(value, int):
                contents = ffi.new("int64_t*", value), 1, shim.ORT_OP_ATTR_INT
            else:
                data = raw(value) if isinstance(value, str) else value
                contents = ffi.from_buffer(data), len(data), shim.ORT_OP_ATTR_STRING
            made[index] = get("void*", api.CreateOpAttr, key.encode(), *contents)
        reads, writes = ([ffi.new("char[]", raw(value)) for value in values] for values in (inputs, outputs))
        ports = reads, len(reads), writes, len(writes)
        return get("void*", _editor.CreateNode, b"EPContext", b"com.microsoft", raw(name), *ports, made, len(made))
    finally:
        # CreateNode is documented to copy them, but releases each and clears its slot. This is right either way.
        for attribute in filter(None, made):
            api.ReleaseOpAttr(attribute)
