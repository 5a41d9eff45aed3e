"""Takes the pages of mapped files out of this process's resident memory. A later read brings them back."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Contents: TypeAlias = bytes | memoryview | NDArray[Any]

_FEWEST_BYTES = 2**16  # Linux maps this much around any page that is read.
_PIECE_BYTES = 2**23
_ENTRY_BYTES = 8
# Of an entry in Linux's page map, from bit 61 on: it is a file's or shared, it is not in swap, and it is present.
_FLAGS_BIT, _MAPPED_FROM_FILE = 61, 0b101


def release_pages(buffers: Iterable[Contents]) -> None:
    """Safe for any memory that is not being written: only pages that Linux reports as a file's own are released.

    Who owns a buffer does not tell. ONNX Runtime maps weights privately, and its optimizer changes some in place.
    """
    arrays = (each if isinstance(each, np.ndarray) else np.frombuffer(each, np.uint8) for each in buffers)
    large = [array for array in arrays if array.nbytes >= _FEWEST_BYTES and array.flags.forc]
    if not large or sys.platform != "linux":
        return
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as page_map:  # A sandbox may hide it.
        for array in large:
            first, end = -(-array.ctypes.data // mmap.PAGESIZE), (array.ctypes.data + array.nbytes) // mmap.PAGESIZE
            entries = os.pread(page_map.fileno(), (end - first) * _ENTRY_BYTES, first * _ENTRY_BYTES)
            is_mapped = np.frombuffer(entries, np.uint64) >> _FLAGS_BIT == _MAPPED_FROM_FILE
            edges = np.flatnonzero(np.diff(is_mapped, prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2).tolist():
                _madvise((first + start) * mmap.PAGESIZE, (stop - start) * mmap.PAGESIZE, mmap.MADV_DONTNEED)


def read_once(buffer: bytes | memoryview) -> Iterator[memoryview]:
    """Its bytes in pieces, each of which is released when the next is taken."""
    view = memoryview(buffer)
    for start in range(0, len(view), _PIECE_BYTES):
        yield view[start : start + _PIECE_BYTES]
        # A read also maps its neighbours, up to a huge page of them.
        release_pages([view[max(start - _PIECE_BYTES, 0) : start + 2 * _PIECE_BYTES]])


if sys.platform == "linux":
    _madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )
