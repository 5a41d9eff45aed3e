"""Reads and writes a model's inputs and outputs as files."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path

import numpy as np
import onnx

from ortkiln.artifacts.files import write_atomically
from ortkiln.errors import InputError
from ortkiln.graph.source import Array
from ortkiln.models.values import Values, is_extension_array


def read_tensor(path: Path, name: str = "") -> Array:
    """A .npy file, a `TensorProto` in a .pb file, or an .npz file's array of this name, or its only one."""
    suffix = path.suffix.lower()
    if suffix == ".npz":
        arrays = read_archive(path)
        if name not in arrays and len(arrays) != 1:
            raise InputError(f"{path} has no array {name!r}; it has {', '.join(map(repr, arrays)) or 'none'}")
        return np.asarray(arrays.get(name, *list(arrays.values())[:1]))
    if suffix not in (".npy", ".pb"):
        raise InputError(f"cannot read {path}: an input is a .npy, .npz or .pb file")
    try:
        if suffix == ".npy":
            return np.asarray(np.load(path))
        return onnx.numpy_helper.to_array(onnx.load_tensor(path, "protobuf"), str(path.parent))
    except Exception as error:  # A damaged file fails in many ways.
        raise InputError(f"cannot read {path}: {error}") from error


def read_archive(path: Path) -> Values:
    """An .npz file of inputs by name."""
    try:
        with np.load(path) as archive:
            return dict(archive)
    except Exception as error:
        raise InputError(f"cannot read {path}: {error}") from error


def write_archive(path: Path, feeds: Values) -> None:
    """As `np.savez` does, which cannot take every name as a keyword."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, value in feeds.items():
            if not isinstance(value, np.ndarray):
                raise InputError(f"cannot write {path}: {name!r} is not a tensor")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, _storable(value), allow_pickle=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, [content.getbuffer()])


def _storable(value: Array) -> Array:
    """The same data in a type that NumPy reads back without pickle or `ml_dtypes`."""
    if is_extension_array(value):
        return value.view(f"V{value.itemsize}")
    array = np.asarray(value)
    return array.astype(str) if array.dtype.kind == "O" else array
