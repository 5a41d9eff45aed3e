"""Paths as people type them."""

from __future__ import annotations

import os
from pathlib import Path


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, this accepts a name that merely starts with a tilde."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def names_folder(path: str | os.PathLike[str]) -> bool:
    """Whether it is a folder, or is spelled as one."""
    return os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(expand_user(path))  # noqa: PTH112


def is_unicode(path: Path) -> bool:
    """ONNX Runtime's Python interface takes no other paths. Python reads bytes that are not UTF-8 as surrogates."""
    return not any("\ud800" <= char <= "\udfff" for char in str(path))
