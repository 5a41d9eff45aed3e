"""Copies of a program's inputs, in memory that has no name and that a trial inherits."""

from __future__ import annotations

import os
import pickle
import struct
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

_LENGTH = struct.Struct("Q")
_GLANCE = 64  # elements
BLANK = " blank"


def size_class(feeds: Mapping[str, Any]) -> str:
    """Equal for inputs that one trial speaks for: those whose sizes lie between the same powers of 4.

    Programs warm up on zeros or ones, on which agreeing proves little, so those are a class apart.
    """
    values = [value for _, value in sorted(feeds.items())]
    counts = [getattr(value, "size", None) or (len(value) if isinstance(value, list | dict) else 0) for value in values]
    glances = [value.flat[:: value.size // _GLANCE + 1] for value in values if getattr(value, "ndim", 0)]
    is_blank = all((glance == glance[:1]).all() for glance in glances)
    return " ".join(str((count.bit_length() + 1) // 2) for count in counts) + (BLANK if is_blank else "")


class MemoryLog:
    """Records that one process appends while another reads them. Writing never waits for the reader."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = os.memfd_create("ortkiln") if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)

    def append(self, record: bytes) -> None:
        with open(self.descriptor, "ab", closefd=False) as file:
            file.writelines([_LENGTH.pack(len(record)), record])

    def __iter__(self) -> Iterator[Any]:
        """Unpickles those that are complete."""
        start = 0
        while len(header := os.pread(self.descriptor, _LENGTH.size, start)) == _LENGTH.size:
            [length] = _LENGTH.unpack(header)
            if len(record := os.pread(self.descriptor, length, start + _LENGTH.size)) < length:
                return
            yield pickle.loads(record)
            start += _LENGTH.size + length
