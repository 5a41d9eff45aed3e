"""A run's tensors as spans of host memory: each an address and a size, the inputs first and then the outputs."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from ortkiln.graph.source import Array

Span: TypeAlias = tuple[int, int]

# All of memory from address 1 on. Slicing this is ten times as fast as making an array for a tensor.
_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(1))
_NOTHING = memoryview(bytearray())


def pack_spans(arrays: Iterable[Array]) -> bytes:
    return np.array([(array.ctypes.data, array.nbytes) for array in arrays], np.uint64).tobytes()


def unpack_spans(packed: bytes) -> list[Span]:
    numbers = memoryview(packed).cast("Q").tolist()
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def count_bytes(packed: bytes) -> int:
    return sum(memoryview(packed).cast("Q")[1::2])


def memory_at(address: int, size: int) -> memoryview:
    """It is writable, because IREE imports no other memory."""
    return _MEMORY[address - 1 : address - 1 + size] if size else _NOTHING


def find_updates(inputs: Sequence[Span], outputs: Sequence[Span], reusable: Mapping[int, int]) -> dict[int, int]:
    """The inputs that an output updates where they lie, with that output."""
    return {source: target for source, target in reusable.items() if inputs[source] == outputs[target]}


def find_unusable(inputs: Sequence[Span], outputs: Sequence[Span], updates: Mapping[int, int]) -> list[int]:
    """The inputs that must be copied: they may be misaligned, or an output is bound to their memory."""
    others = {position: span for position, span in enumerate(inputs) if position not in updates}
    ordered = sorted([*others.values(), *outputs])
    suspects = outputs if any(start + size > following for (start, size), (following, _) in pairwise(ordered)) else ()
    return [
        position
        for position, (start, size) in others.items()
        # An element is at most 8 bytes, and divides the size.
        if start & ((size | 8) & -(size | 8)) - 1
        or (suspects and any(start < other + length and other < start + size for other, length in suspects))
    ]
