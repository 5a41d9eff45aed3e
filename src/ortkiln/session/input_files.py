"""Reads and writes a model's inputs as files."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from ortkiln.errors import InputError
from ortkiln.graph.source import Array
from ortkiln.session.values import Values, is_extension_array


def read_tensor(path: Path) -> Array:
    """A .npy file, or a `TensorProto` in a .pb file."""
    if path.suffix not in (".npy", ".pb"):
        raise InputError(f"cannot read {path}: one input is a .npy or a .pb file")
    try:
        return (
            np.asarray(np.load(path)) if path.suffix == ".npy" else onnx.numpy_helper.to_array(onnx.load_tensor(path))
        )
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
    np.savez(path, allow_pickle=False, **{name: _storable(value) for name, value in feeds.items()})


def _storable(value: Array) -> Array:
    """The same data in a type that NumPy reads back without pickle or `ml_dtypes`."""
    if is_extension_array(value):
        return value.view(f"V{value.itemsize}")
    array = np.asarray(value)
    return array.astype(str) if array.dtype.kind == "O" else array
