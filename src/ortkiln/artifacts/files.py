"""Writes a file so that a reader, or a process that starts after a crash, finds all of it or what was there before."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

PARTIAL_PREFIX = ".ortkiln-partial-"


def write_atomically(path: Path, chunks: Iterable[bytes | memoryview], mode: int = 0o666) -> None:
    partial = path.with_name(PARTIAL_PREFIX + secrets.token_hex(8))
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(chunks)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
