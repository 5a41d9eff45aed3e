"""Reads or replaces a few fields of a model in protobuf's wire format, and skips the rest.

`onnx` is slow to import, and would read gigabytes of weights to find a few names.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path

# Field numbers of onnx.proto.
_FIELDS = {
    "model": {"graph": 7, "metadata_props": 14, "functions": 25},
    "graph": {"node": 1, "initializer": 5, "input": 11, "output": 12},
    "functions": {"node": 7},
    "node": {"op_type": 4, "attribute": 5},
    "attribute": {"name": 1, "i": 3, "s": 4, "t": 5, "g": 6},
    "initializer": {"external_data": 13, "data_location": 14},
    "metadata_props": {"key": 1, "value": 2},
    "input": {"name": 1, "type": 2},
    "type": {"tensor_type": 1},
    "tensor_type": {"shape": 2},
    "shape": {"dim": 1},
    "s": {},
    "dim": {"dim_value": 1, "dim_param": 2},
}
_SAME_KIND = {"g": "graph", "t": "initializer", "output": "input", "external_data": "metadata_props"}


class Message:
    """A part of a model, named after the field that holds it. Reading raises ValueError if it is not protobuf."""

    def __init__(self, data: memoryview, kind: str = "model") -> None:
        self.data, self._numbers = data, _FIELDS[_SAME_KIND.get(kind, kind)]

    def all(self, field: str, *deeper: str) -> Iterator[Message]:
        """The messages at the end of a path of fields."""
        for value in self._values(field):
            if isinstance(value, memoryview):
                yield from Message(value, field).all(*deeper) if deeper else [Message(value, field)]

    def text(self, field: str) -> str:
        return next((str(value, errors="replace") for value in self._values(field) if not isinstance(value, int)), "")

    def integer(self, field: str) -> int | None:
        return next((value for value in self._values(field) if isinstance(value, int)), None)

    def replacing(self, field: str, change: Callable[[Message], bytes | memoryview]) -> bytes:
        """The message's bytes, with what `change` gives for each message in a field."""
        pieces: list[bytes | memoryview] = []
        copied = 0
        for value, start, end in self._entries(field):
            if isinstance(value, memoryview):
                content = change(Message(value, field))
                pieces += [self.data[copied:start], _spell_varint(len(content)), content]
                copied = end
        return b"".join([*pieces, self.data[copied:]])

    def _values(self, field: str) -> Iterator[memoryview | int]:
        return (value for value, _, _ in self._entries(field))

    def _entries(self, field: str) -> Iterator[tuple[memoryview | int, int, int]]:
        """Each value, with the positions after its tag and after its end."""
        data, wanted, end = self.data, self._numbers[field], 0
        while end < len(data):
            tag, start = _varint(data, end)
            number, wire_type = divmod(tag, 8)
            if not number or wire_type not in (0, 1, 2, 5):
                raise ValueError("not a protobuf message")
            if wire_type in (1, 5):
                end = start + (8 if wire_type == 1 else 4)
                continue
            value, content = _varint(data, start)
            end = content + value if wire_type == 2 else content
            if end > len(data):
                raise ValueError("a truncated protobuf message")
            if number == wanted:
                yield data[content:end] if wire_type == 2 else value - (value >> 63 << 64), start, end


def open_model(source: Path | bytes) -> Message:
    if isinstance(source, bytes):
        return Message(memoryview(source))
    with source.open("rb") as file:
        return Message(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))


def context_attributes(node: Message) -> dict[str, Message] | None:
    """None unless it is an EPContext node."""
    if node.text("op_type") != "EPContext":
        return None
    return {attribute.text("name"): attribute for attribute in node.all("attribute")}


def named_files(model: Message) -> set[str]:
    """The files that a model needs beside it: its external data, and the side files of its EPContext nodes."""
    names, tensors = set(), list(model.all("graph", "initializer"))
    nodes = [*model.all("graph", "node"), *model.all("functions", "node")]
    for node in nodes:  # It grows by the nodes of bodies.
        nodes += node.all("attribute", "g", "node")
        tensors += [*node.all("attribute", "t"), *node.all("attribute", "g", "initializer")]
        attributes = context_attributes(node) or {}
        if {"embed_mode", "ep_cache_context"} <= attributes.keys() and not attributes["embed_mode"].integer("i"):
            names.add(attributes["ep_cache_context"].text("s"))
    entries = (entry for tensor in tensors if tensor.integer("data_location") for entry in tensor.all("external_data"))
    return names.union(entry.text("value") for entry in entries if entry.text("key") == "location") - {""}


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("not a protobuf message")


def _spell_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _spell_varint(value >> 7)
