"""The file beside a compiled model that holds its archive."""

from __future__ import annotations

import mmap
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from ortkiln.artifacts.archive import Buffer, identify
from ortkiln.artifacts.files import write_atomically
from ortkiln.errors import ArtifactError


def write_side_file(model: Path, chunks: Sequence[Buffer]) -> str:
    """Returns its name. That follows from its contents, so it never replaces a file that an older model needs."""
    name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', model.stem)[:100]}_IREE_{identify(chunks[0])}.bin"
    write_atomically(model.with_name(name), chunks)
    return name


def map_side_file(model: Path, name: str) -> Buffer:
    """The name comes from the model, so it may lead nowhere but into the model's folder.

    A model that is a link has two: a Hugging Face cache links it and its side file into one store.
    """
    spelled = PureWindowsPath(name)  # which also reads the other systems' separator
    if "\0" in name or spelled.anchor or ".." in spelled.parts:
        raise ArtifactError(f"its side file {name!r} lies outside the model's folder")
    folders = model.parent.resolve(), model.resolve().parent
    path = next((path.resolve() for folder in folders if (path := folder / name).is_file()), None)
    if path is None:
        raise ArtifactError(f"its side file {name!r} is missing from {folders[0]}")
    if not any(map(path.is_relative_to, folders)):
        raise ArtifactError(f"its side file {name!r} is a link that leads outside the model's folder")
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) if path.stat().st_size else b""
