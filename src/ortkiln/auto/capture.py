"""Saves a program's inputs, for `check` and `bench`."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ortkiln.artifacts.files import write_atomically
from ortkiln.auto.sources import ModelSource
from ortkiln.models.input_files import write_archive


def capture(root: Path, source: ModelSource, size: str, feeds: Mapping[str, Any]) -> None:
    """Each model has a folder, and each size class a file in it. A model without a file of its own is saved too."""
    model = source.read()
    folder = root / f"{model.stem if isinstance(model, Path) else 'model'}-{_tag(source.identity)}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_archive(folder / f"inputs-{_tag(size)}.npz", {name: np.asarray(value) for name, value in feeds.items()})
    if isinstance(model, bytes) and not (folder / "model.onnx").exists():
        write_atomically(folder / "model.onnx", [model])


def _tag(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
