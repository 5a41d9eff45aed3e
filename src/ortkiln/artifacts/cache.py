"""The disk cache: one checksummed file for each compiled program."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def make_key(parts: Mapping[str, str]) -> str:
    """A file name for whatever follows from these named parts and from ortkiln's own source."""
    return hashlib.sha256(repr([_source_digest(), *parts.items()]).encode()).hexdigest()


@cache
def _source_digest() -> str:
    """Unlike a version number, this also changes with every edit of a checkout."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted([package / "targets.py", *package.glob("backends/**/*.py"), *package.glob("graph/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _checksum(key: str, program: bytes) -> bytes:
    return hashlib.sha256(key.encode() + program).digest()


def read(folder: Path, key: str) -> bytes | None:
    """None if the entry is missing or damaged."""
    try:
        entry = (folder / key).read_bytes()
    except OSError:
        return None
    program = entry[_DIGEST_BYTES:]
    return program if entry[:_DIGEST_BYTES] == _checksum(key, program) else None


def write(folder: Path, key: str, program: bytes) -> None:
    """Readers see the whole entry or none. Entries are machine code, so a new folder is private."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=folder, prefix=".partial-")
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(key, program) + program)
        partial.replace(folder / key)
    finally:
        partial.unlink(missing_ok=True)
