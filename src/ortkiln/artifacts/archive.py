"""The container of compiled models and of cache entries: JSON and raw buffers, versioned and checksummed.

docs/reference/format.md specifies the layout.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import xxhash

from ortkiln.errors import ArtifactError
from ortkiln.pages import read_once

FORMAT_VERSION = 1

Buffer: TypeAlias = bytes | memoryview

_MAGIC = b"ORTKILN\0"
_PREAMBLE = struct.Struct("<8sQQ16s")  # the magic, the version, the total length, the checksum of all that follows
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64


class Archive(NamedTuple):
    content: Any
    buffers: Sequence[Buffer]


def digest(chunks: Iterable[Buffer]) -> bytes:
    """Tells contents apart at the speed of memory. It is no defence against someone who can write them."""
    state = xxhash.xxh3_128()
    for chunk in chunks:
        state.update(chunk)
    return state.digest()


def digest_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return digest(iter(lambda: file.read(2**20), b""))


def identify(data: Buffer) -> str:
    """A short name for an archive's contents, from its first bytes or first piece."""
    checksum: bytes = _PREAMBLE.unpack_from(data)[3]
    return checksum[:8].hex()


def encode_index(archive: Archive) -> bytes:
    """An archive that was packed and unpacked gives the same bytes again."""
    index = {"content": archive.content, "buffers": [len(buffer) for buffer in archive.buffers]}
    return json.dumps(index, separators=(",", ":"), default=lambda numpy_scalar: numpy_scalar.item()).encode()


def pack(archive: Archive) -> list[Buffer]:
    """The archive's bytes, in pieces that share the memory of its buffers."""
    text = encode_index(archive)
    chunks: list[Buffer] = [_LENGTH.pack(len(text)), text]
    length = _PREAMBLE.size + _LENGTH.size + len(text)
    for buffer in archive.buffers:
        chunks += [bytes(gap := -length % _ALIGNMENT), buffer]
        length += gap + len(buffer)
    return [_PREAMBLE.pack(_MAGIC, FORMAT_VERSION, length, digest(chunks)), *chunks]


def unpack(data: Buffer) -> Archive:
    """The buffers are views of `data`."""
    view = memoryview(data)
    if not _MAGIC.startswith(bytes(view[: len(_MAGIC)])):
        raise ArtifactError("it was not written by ortkiln, or its first bytes are damaged")
    if len(view) < _PREAMBLE.size:
        raise ArtifactError(f"it is truncated: only {len(view)} bytes are left")
    _, version, length, checksum = _PREAMBLE.unpack_from(view)
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"its format, version {version}, is newer than this ortkiln's ({FORMAT_VERSION}); upgrade ortkiln"
        )
    if len(view) < length:
        raise ArtifactError(f"it is truncated: {len(view)} of {length} bytes are left")
    if version < 1 or len(view) > length or digest(read_once(view[_PREAMBLE.size :])) != checksum:
        raise ArtifactError("it is damaged or was altered: its checksum does not match")
    try:
        return _split(view)
    except (ValueError, TypeError, KeyError, RecursionError, struct.error) as error:
        raise ArtifactError(f"it is damaged: its index cannot be read ({error})") from None


def _split(view: memoryview) -> Archive:
    start = _PREAMBLE.size + _LENGTH.size
    end = start + _LENGTH.unpack_from(view, _PREAMBLE.size)[0]
    index, buffers = json.loads(bytes(view[start:end])), []
    for length in index["buffers"]:
        start = end + -end % _ALIGNMENT
        end = start + length
        if not start <= end <= len(view):
            raise ValueError("a buffer lies outside it")
        buffers.append(view[start:end])
    return Archive(index["content"], buffers)
