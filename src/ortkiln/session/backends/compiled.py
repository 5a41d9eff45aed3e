"""Tells which back end a compiled model was made for.

Every session asks, so this walks protobuf's wire format and skips the weights: `onnx` would be slow to import, and
would read gigabytes to find two strings.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ortkiln.session.backends.names import is_library, name_of_provider

_KEY = "ortkiln.backend"  # in the model's metadata, since not every provider leaves EPContext nodes
# Field numbers of onnx.proto.
_GRAPH, _METADATA, _NODE, _OP_TYPE, _ATTRIBUTE, _NAME, _STRING, _VALUE = 7, 14, 1, 4, 5, 1, 4, 2


@dataclass(frozen=True)
class Origin:
    backend: str | None  # None if its EPContext nodes do not say
    whole: bool  # whether every node is an EPContext node


def record_backend(path: Path, backend: str) -> None:
    import onnx

    with path.open("ab") as file:  # Protobuf merges messages that follow one another.
        file.write(onnx.ModelProto(metadata_props=[{"key": _KEY, "value": backend}]).SerializeToString())


def read_origin(source: Path | bytes) -> Origin | None:
    """None for a model that is not compiled, and for whatever is no model."""
    try:
        if isinstance(source, bytes):
            return _read_origin(memoryview(source))
        with source.open("rb") as file:
            return _read_origin(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    except (OSError, ValueError, IndexError):
        return None


def _read_origin(model: memoryview) -> Origin | None:
    nodes = [node for graph in _fields(model, _GRAPH) for node in _fields(graph, _NODE)]
    contexts = [node for node in nodes if _text(node, _OP_TYPE) == "EPContext"]
    recorded = [_text(entry, _VALUE) for entry in _fields(model, _METADATA) if _text(entry, _NAME) == _KEY]
    if not (contexts or recorded):
        return None
    backend = recorded[-1] if recorded else _made_for(contexts[0])
    # A model must never choose a library to load.
    return Origin(backend if backend and not is_library(backend) else None, len(contexts) == len(nodes))


def _made_for(context: memoryview) -> str:
    attributes = {_text(attribute, _NAME): attribute for attribute in _fields(context, _ATTRIBUTE)}
    source, hardware = (_text(attributes.get(key, context[:0]), _STRING) for key in ("source", "hardware_architecture"))
    return hardware.partition(" ")[0] if source == "ortkiln" else name_of_provider(source)


def _text(message: memoryview, number: int) -> str:
    return str(next(_fields(message, number), b""), errors="replace")


def _fields(message: memoryview, number: int) -> Iterator[memoryview]:
    """The contents of each string or message that has this field number."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        if (kind := tag & 7) in (0, 2) and tag >> 3:
            size, position = _varint(message, position)
            if kind == 2:
                if tag >> 3 == number:
                    yield message[position : position + size]
                position += size
        elif kind in (1, 5):
            position += 8 if kind == 1 else 4
        else:
            raise ValueError("not a protobuf message")


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        byte = message[position + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("not a protobuf message")
