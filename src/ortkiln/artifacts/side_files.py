"""The file beside a compiled model that holds its archive."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ortkiln.artifacts.archive import Buffer, identify
from ortkiln.artifacts.files import find_inside, write_atomically
from ortkiln.errors import ArtifactError


def side_file_prefix(model: Path) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '_', model.stem)[:100]}_IREE_"


def write_side_file(model: Path, chunks: Sequence[Buffer]) -> str:
    """Returns its name. That follows from its contents, so it never replaces a file that an older model needs."""
    name = f"{side_file_prefix(model)}{identify(chunks[0])}.bin"
    write_atomically(model.with_name(name), chunks)
    return name


def map_side_file(model: Path, name: str) -> Buffer:
    """The name comes from the model, so it may lead nowhere but into the model's folder.

    A model that is a link has two: a Hugging Face cache links it and its side file into one store.
    """
    real = model.resolve().parent
    folder = model.absolute().parent if os.path.lexists(model.parent / name) else real
    try:
        path = find_inside(folder, name, "the model's folder", real)
    except ValueError as problem:
        raise ArtifactError(f"its side file {name!r} {problem}") from None
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) if path.stat().st_size else b""
