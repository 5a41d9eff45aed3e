"""Gives each checkpoint its own folder in a vendor's cache. The providers tell models apart only by names and paths."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from ortkiln.artifacts.archive import digest, digest_file
from ortkiln.errors import ModelError, OptionError
from ortkiln.models.model import Model


def cache_folder(root: Path, model: Model, settings: Mapping[str, Mapping[str, object]]) -> Path:
    """Makes the subfolder for the model's contents, its external data, and the `settings` that shape its code."""
    if isinstance(model.source, bytes):  # Its external data is looked for in the working folder.
        parts = [digest([model.source]), *(_digest_data(Path(name)) for name in model.named_files)]
    else:
        parts = [*map(_digest_data, model.files())]
    folder = root / digest([*parts, json.dumps(settings, sort_keys=True).encode()]).hex()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(f"cannot make the cache folder {folder}: {error.strerror}") from error
    return folder


def _digest_data(path: Path) -> bytes:
    try:
        if not path.is_file():  # A model can name anything, such as a pipe.
            raise ModelError(f"cannot load the model's data: {path} is not a file")
        return digest_file(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
