"""Measures how long a fresh process takes to get its first session, and how much memory it needs."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.feeds import Feeds

_REPEATS = 3


class Startup(NamedTuple):
    session_seconds: float  # with `import ortkiln` and registration
    process_seconds: float  # also with the interpreter's start and `import onnxruntime`
    peak_mib: float  # after one run; the compiler is another process, and is not counted


def measure_startup(model: Path, feeds: Feeds, threads: int) -> Iterator[tuple[str, Startup]]:
    """The CPU provider, then ours with an empty cache and with a filled one. All but the cold start are medians."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder, "inputs.npz")
        np.savez(inputs, **feeds)
        environment = os.environ | {"ORTKILN_CACHE_DIR": str(Path(folder, "cache"))}

        def start(provider: str) -> Startup:
            command = [sys.executable, "-m", "benchmarks.first_session", provider, model, inputs, str(threads)]
            launched = time.time()
            times = json.loads(subprocess.check_output(command, env=environment))
            return Startup(times["ready"] - times["start"], times["ready"] - launched, times["peak_kib"] / 1024)

        def median(provider: str) -> Startup:
            return Startup(*map(statistics.median, zip(*(start(provider) for _ in range(_REPEATS)), strict=True)))

        yield "CPU provider", median("cpu")
        yield "ortkiln, cold", start("ortkiln")
        yield "ortkiln, warm", median("ortkiln")
