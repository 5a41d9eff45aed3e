"""Reads an ONNX test case: a folder with `model.onnx`, and `test_data_set_N` folders of `.pb` files."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import onnx

from ortkiln.errors import InputError, ModelError
from ortkiln.models.input_files import read_tensor
from ortkiln.models.values import Values


def data_sets(case: Path) -> list[Path]:
    if not (found := _numbered(case, "test_data_set_*")):
        raise InputError(f"{case} has no folder test_data_set_0")
    return found


def tolerances(case: Path) -> tuple[float, float]:
    """Relative and absolute: those in the case's `data.json`, or else those of ONNX's test runner."""
    file = case / "data.json"
    try:
        given = json.loads(file.read_bytes()) if file.exists() else {}
        return float(given.get("rtol", 1e-3)), float(given.get("atol", 1e-7))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {file}: {error}") from error


def are_tensors(values: Sequence[onnx.ValueInfoProto]) -> bool:
    return all(value.type.HasField("tensor_type") for value in values)


def read_inputs(graph: onnx.GraphProto, data_set: Path) -> Values:
    optional = {tensor.name for tensor in graph.initializer}
    return _read(data_set, "input", [value for value in graph.input if value.name not in optional])


def read_outputs(graph: onnx.GraphProto, data_set: Path) -> Values:
    return _read(data_set, "output", graph.output)


def _read(data_set: Path, kind: str, declared: Sequence[onnx.ValueInfoProto]) -> Values:
    """The files are in the order of the model's values, unless the tensors in them have exactly those names."""
    files, names = _numbered(data_set, f"{kind}_*.pb"), [value.name for value in declared]
    if not are_tensors(declared):
        raise ModelError(f"one of the model's {kind}s is a sequence, a map or an optional; only tensors are supported")
    if len(files) != len(names):
        raise InputError(f"{data_set} has {len(files)} {kind} files, and the model needs {len(names)}")
    arrays = list(map(read_tensor, files, names))
    own = [onnx.load_tensor(file).name for file in files]
    return dict(zip(own if sorted(own) == sorted(names) else names, arrays, strict=True))


def _numbered(folder: Path, pattern: str) -> list[Path]:
    found = (path for path in folder.glob(pattern) if path.stem.rpartition("_")[2].isdecimal())
    return sorted(found, key=lambda path: int(path.stem.rpartition("_")[2]))
