"""Finds the files that a model names, and writes files atomically."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

PARTIAL_PREFIX = ".ortkiln-partial-"


def find_inside(folder: Path, name: str, described: str, *linked: Path) -> Path:
    """The file for a name from a model, which may not lead out of the folder. A ValueError says what it does.

    A link may also lead into the `linked` folders.
    """
    spelled = PureWindowsPath(name)  # which also reads the other systems' separator
    if "\0" in name or spelled.anchor or ".." in spelled.parts:
        raise ValueError(f"lies outside {described}")
    path = Path(os.path.realpath(folder / name))  # unlike `resolve`, this bears a loop of links
    if not any(map(path.is_relative_to, (folder.resolve(), *linked))):
        raise ValueError(f"is a link that leads outside {described}")
    if not path.is_file():
        raise ValueError(f"is missing from {folder}")
    return path


def write_atomically(path: Path, chunks: Iterable[bytes | memoryview], mode: int = 0o666) -> None:
    """A reader, or a process that starts after a crash, finds all of the file or what was there before."""
    partial = path.with_name(PARTIAL_PREFIX + secrets.token_hex(8))
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(chunks)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
