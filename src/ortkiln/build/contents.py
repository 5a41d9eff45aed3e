"""Digests of files and folders. Times and permissions play no part."""

from __future__ import annotations

import os
from pathlib import Path

from ortkiln.artifacts.archive import digest, digest_file
from ortkiln.build.steps import STATE


def text_digest(value: object) -> str:
    return digest([ascii(value).encode()]).hex()


def content_digest(path: Path, ignored: Path | None = None, above: frozenset[str] = frozenset()) -> str | None:
    """None if there is no such file or folder. `above` holds the folders that a link must not lead back to."""
    if path.is_file():
        return digest_file(path).hex()
    if not path.is_dir() or (real := os.path.realpath(path)) in above:
        return None
    entries = sorted(entry for entry in path.iterdir() if entry.name != STATE and entry != ignored)
    return text_digest([(entry.name, content_digest(entry, ignored, above | {real})) for entry in entries])
