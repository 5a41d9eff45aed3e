"""Keeps a program's MLIR, VMFB and IRPA files, where and as onnxruntime-ep-iree names them."""

from __future__ import annotations

import os
import secrets
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ortkiln.backends.iree.extension import iree
from ortkiln.graph.core import Tensor
from ortkiln.graph.evaluate import constant_value


def keep_files(
    warn: Callable[[str], None], text: str | None, module: bytes | None = None, weights: Sequence[Tensor] = ()
) -> None:
    """Writes those that are given, and logs their paths. A failure costs a warning, not the session."""
    # `gettempdir` alone would miss a change of the variable.
    stem = Path(os.environ.get("TMPDIR") or tempfile.gettempdir(), f"iree_ep_{secrets.token_hex(8)}").absolute()
    kept = []

    def create(suffix: str) -> Path:
        stem.with_suffix(suffix).touch(mode=0o600, exist_ok=False)  # the folder is shared, and weights are private
        kept.append(stem.with_suffix(suffix))
        return kept[-1]

    try:
        if text is not None:
            create(".mlir").write_bytes(text.encode())
        if module is not None:
            create(".vmfb").write_bytes(module)
            write_parameters(weights, create(".irpa"))
    except (OSError, RuntimeError) as error:
        for path in kept:
            path.unlink(missing_ok=True)
        warn(f"ortkiln cannot keep a program's files in {stem.parent}: {error}")
    else:
        warn(f"ortkiln keeps a program's files: {', '.join(map(str, kept))}")


def write_parameters(weights: Sequence[Tensor], path: Path) -> None:
    """An IREE parameter archive (IRPA), in which each weight is named by its position. None may be empty."""
    index, arrays = iree.ParameterIndex(), [np.ascontiguousarray(constant_value(weight)) for weight in weights]
    for number, array in enumerate(arrays):
        index.add_buffer(str(number), array.reshape(-1).view(np.uint8) if array.size else b"\0")
    index.create_archive_file(str(path))
