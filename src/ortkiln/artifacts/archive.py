"""The container of compiled models and of cache entries: JSON and raw buffers, versioned and checksummed.

docs/reference/format.md specifies the layout. The plugin library reads it, in native/loader.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from ortkiln.errors import ArtifactError
from ortkiln.native import address_of, ffi, shim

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
    index = {"content": archive.content, "buffers": [len(buffer) for buffer in archive.buffers]}
    text = json.dumps(index, separators=(",", ":"), default=lambda numpy_scalar: numpy_scalar.item()).encode()
    return text.ljust(shim.KILN_LEAST_ARCHIVE_BYTES - _PREAMBLE.size - _LENGTH.size)


def pack(archive: Archive) -> list[Buffer]:
    """The archive's bytes, in pieces that share the memory of its buffers."""
    text = encode_index(archive)
    chunks: list[Buffer] = [_LENGTH.pack(len(text)), text]
    length = _PREAMBLE.size + _LENGTH.size + len(text)
    for buffer in archive.buffers:
        chunks += [bytes(gap := -length % _ALIGNMENT), buffer]
        length += gap + len(buffer)
    return [_PREAMBLE.pack(_MAGIC, shim.KILN_FORMAT_VERSION, length, digest(chunks)), *chunks]


class OpenArchive:
    """An archive that the library has checked. Its buffers are views of `data`, which may be a mapped file's."""

    def __init__(self, data: Buffer, *, is_mapped: bool = False) -> None:
        self._data = np.frombuffer(data, np.uint8)
        self._copy = np.empty(0, np.uint8)
        self.handle = ffi.gc(ffi.new("KilnArchive*"), shim.kiln_close_archive)
        if problem := shim.kiln_open_archive(self.handle, ffi.from_buffer(self._data), len(self._data), is_mapped):
            raise ArtifactError(ffi.string(problem).decode())
        try:
            self.content = json.loads(ffi.unpack(self.handle.index.data, self.handle.index.size))["content"]
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ArtifactError(f"it is damaged: its index cannot be read ({error})") from None
        self.buffers = self._view_buffers()

    def copy_signed(self) -> bytes | None:
        """Replaces the signed buffers by copies, since a mapped file can change later, and returns their digest."""
        if not len(self._copy) and (size := shim.kiln_signed_size(self.handle)):
            self._copy = np.empty(size, np.uint8)
            shim.kiln_copy_signed(self.handle, ffi.from_buffer(self._copy))
            self.buffers = self._view_buffers()
        return bytes(self.handle.digest) if len(self._copy) else None

    def _view_buffers(self) -> list[Buffer]:
        homes = [(array.ctypes.data, array.data.toreadonly()) for array in (self._data, self._copy)]

        def view(address: int, size: int) -> Buffer:
            return next(home[address - at :][:size] for at, home in homes if at <= address <= at + len(home) - size)

        return [view(address_of(each.data), each.size) for each in self.handle.buffers[0 : self.handle.buffer_count]]


def unpack(data: Buffer) -> Archive:
    """The buffers are views of `data`."""
    opened = OpenArchive(data)
    return Archive(opened.content, opened.buffers)
