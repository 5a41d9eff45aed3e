"""Measures, in fresh processes, the time to a first session, peak memory, and how a run grows with its inputs."""

from __future__ import annotations

import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.feeds import Feeds
from benchmarks.peers import Peers
from benchmarks.results import EARLIER, ORT, OURS, Row
from benchmarks.workloads import Workload
from ortkiln import Error
from ortkiln.engines.engines import Engines
from ortkiln.models.model import Model
from ortkiln.options import parse_options

_REPEATS = 3
_GROWTH_SECONDS = 0.3


def _processor_seconds() -> float:
    """Of the processes that have ended, and of those that they waited for, such as compilers."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _start(
    engine: str,
    model: Path,
    engines: Engines,
    seconds: float,
    *feeds: Feeds,
    python: Path | None = None,
    **options: str,
) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.npz") for number in range(len(feeds))]
        for file, arrays in zip(files, feeds, strict=True):
            np.savez(file, **arrays)
        waiting = {} if python else {"background_compile": "0"}  # Release 0.1.0 lacks the option, and always waits.
        settings = json.dumps({**engines.options, "threads": str(engines.threads), **waiting, **options})
        script, before = Path(__file__).with_name("first_session.py"), _processor_seconds()
        command = [python or sys.executable, "-I", script, engine, model, settings, str(seconds), *files]
        child = subprocess.run(command, stdout=subprocess.PIPE)
    if child.returncode:
        raise Error(f"the process that ran {model} on {engine} stopped with status {child.returncode}")
    return json.loads(child.stdout) | {"processor_seconds": _processor_seconds() - before}


def measure_startup(workload: Workload, engines: Engines, peers: Peers) -> Iterator[tuple[str, Row]]:
    """The CPU provider, then ours with an empty cache and with a filled one. All but the cold start are medians."""
    model, feeds = workload.source.path(), workload.cases[workload.main_case]()
    with tempfile.TemporaryDirectory() as cache:

        def median(engine: str, repeats: int, python: Path | None = None) -> dict[str, float]:
            starts = [_start(engine, model, engines, 0, feeds, python=python, cache_dir=cache) for _ in range(repeats)]
            return {
                "seconds": statistics.median(start["seconds"] for start in starts),
                "processor_seconds": statistics.median(start["processor_seconds"] for start in starts),
                "peak_mib": statistics.median(start["runs"][0]["peak_mib"] for start in starts),
            }

        row = {ORT: median(ORT, _REPEATS), "cold": median(OURS, 1), "warm": median(OURS, _REPEATS)}
        # The other parts then need not compile the model again.
        shutil.copytree(cache, parse_options(engines.options).cache_dir, dirs_exist_ok=True)
    if peers.earlier:
        with tempfile.TemporaryDirectory() as cache, suppress(Error):  # Its failure is not ours.
            row[EARLIER] = median(OURS, 1, peers.earlier)
    yield workload.main_case, row


def measure_growth(workload: Workload, engines: Engines) -> Iterator[tuple[str, Row]]:
    """Each engine's time and peak memory for an input, and then for one of ten times the size."""
    model = workload.source.path()
    if workload.growth:
        engines.ours(Model(model))  # fills the cache, so that the memory is that of a warm start
    for case, growth in workload.growth.items():
        feeds = growth.feeds(growth.size), growth.feeds(10 * growth.size)
        runs = {engine: _start(engine, model, engines, _GROWTH_SECONDS, *feeds)["runs"] for engine in (ORT, OURS)}
        yield f"{case} {growth.size} to {10 * growth.size}", runs | {"arithmetic": growth.arithmetic}
