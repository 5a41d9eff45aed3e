"""Finds SequenceMap. ONNX Runtime rewrites it as a Loop, which fails if its body holds a fused node at any depth.

A nested body comes with no sign of what surrounds its holder, so before the main graph only the model's file can tell.
"""

from __future__ import annotations

import mmap
from contextlib import suppress
from pathlib import Path

SEQUENCE_MAP = "SequenceMap"
_ENCODED = b"\x22\x0bSequenceMap"  # as a node's `op_type`


def file_has_sequence_map(path: str) -> bool:
    """False also for a model that has no file."""
    with (
        suppress(OSError, ValueError),
        Path(path).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        return contents.find(_ENCODED) >= 0
    return False
