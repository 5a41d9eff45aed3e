"""Tells who runs each model, and why."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ortkiln.artifacts.files import write_atomically

OURS, THEIRS = "ortkiln", "onnxruntime"


class ModelReport(NamedTuple):
    model: str  # its path, or the size of its bytes
    engine: str  # "ortkiln" or "onnxruntime"
    reason: str
    speedup: float | None = None  # in the trial, over the CPU provider
    error: float | None = None  # the largest of any output, as `check` measures it


class Report(tuple[ModelReport, ...]):
    """Its text is a table."""

    def __str__(self) -> str:
        if not self:
            return "ortkiln saw no session of ONNX Runtime."
        rows = [("Model", "Runs on", "Speedup", "Error", "Why"), *map(_cells, self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def publish(self, folder: Path) -> None:
        with suppress(OSError):  # `ortkiln exec` has ended.
            write_atomically(folder / f"{os.getpid()}.json", [json.dumps(self).encode()])

    @classmethod
    def collect(cls, folder: Path) -> Report:
        """What all processes have published. Workers that say the same of a model share a row."""
        rows = (ModelReport(*row) for file in sorted(folder.glob("*.json")) for row in json.loads(file.read_bytes()))
        return cls(dict.fromkeys(rows))


def _cells(row: ModelReport) -> tuple[str, ...]:
    speedup = "" if row.speedup is None else f"{row.speedup:.2f}x"
    error = "" if row.error is None else f"{row.error:.1e}"
    # Paths and names are anyone's text, so control characters are spelled out.
    cells = (Path(row.model).name, row.engine, speedup, error, row.reason)
    return tuple(cell if cell.isprintable() else ascii(cell)[1:-1] for cell in cells)
