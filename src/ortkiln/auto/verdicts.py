"""What trials found out about a model, and how the cache remembers it."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ortkiln.artifacts.archive import Archive
from ortkiln.artifacts.cache import Cache, make_key
from ortkiln.artifacts.sealing import public_name
from ortkiln.auto.recipes import Recipe
from ortkiln.auto.sources import stamp_of
from ortkiln.cores import usable_cores
from ortkiln.declarations import Affects, spell_options
from ortkiln.errors import BackendUnavailable
from ortkiln.options import Options

_LEAST_SPEEDUP = 1.05  # over all sizes together
_NOISE = 0.97  # Below this, we are slower on a size.
_MOST_RACES = 3  # on one size
_CLOSE = (0.4, 1.3)  # speedups that a busy machine may have got the wrong way round
SEEDED = "a switch would restart its seeded random numbers"
_PROCESSOR_FIELDS = ("model name", "flags", "cache size", "CPU part", "Features")


class Lap(NamedTuple):
    """The time of a run on one size of inputs."""

    their_seconds: float
    our_seconds: float
    was_calm: bool = True  # whether the race had the cores to itself
    races: int = 1

    @property
    def speedup(self) -> float:
        return self.their_seconds / self.our_seconds

    @property
    def is_final(self) -> bool:
        return self.was_calm or self.races >= _MOST_RACES or not _CLOSE[0] < self.speedup < _CLOSE[1]


class Verdict(NamedTuple):
    """It holds no value of any input or output."""

    problem: str | None = None  # why we must not run the model at all
    is_passing: bool = False  # whether the next start should try again
    error: float | None = None
    is_random: bool = False
    laps: dict[str, Lap] = {}  # noqa: RUF012 (by size class)
    their_start: float = 0.0  # seconds to open a session
    our_start: float = 0.0  # likewise, from the cache and with our imports
    external: dict[str, str | None] = {}  # noqa: RUF012 (the stamps of the model's other files)
    code: Collection[str] = ()  # the cache's files that a session reads

    def speedup(self, sizes: Collection[str]) -> float | None:
        """On those of the sizes that were tried, or without sizes on all."""
        laps = self._laps(sizes)
        return sum(lap.their_seconds for lap in laps) / sum(lap.our_seconds for lap in laps) if laps else None

    def objection(self, sizes: Collection[str]) -> str | None:
        """Why a program with these sizes should stay with the CPU provider."""
        if self.problem or (speedup := self.speedup(sizes)) is None:
            return self.problem or "it has not been tried on such inputs yet"
        if speedup < _LEAST_SPEEDUP:
            return "ortkiln is not faster"
        return "ortkiln is slower on some inputs" if min(lap.speedup for lap in self._laps(sizes)) < _NOISE else None

    def _laps(self, sizes: Collection[str]) -> list[Lap]:
        return [lap for size, lap in self.laps.items() if size in sizes or not sizes]


class Usage(NamedTuple):
    """What one program did with a model when it last ran."""

    seconds: float  # in runs, for each session
    sizes: list[str]


class Ledger:
    """The cache's entries for one model, as it is opened on this machine."""

    def __init__(self, recipe: Recipe, options: Options) -> None:
        self.cache, self._folder = Cache(options, _ignore), recipe.source.folder
        limits = options.threads, options.compile_timeout, options.cache_limit
        chosen = spell_options(options, Affects.ANSWERS, Affects.CODE), limits
        parts = {"verdict on": recipe.source.identity, "as": recipe.identity, "with": chosen, "on": _describe_machine()}
        self.key = make_key({name: repr(part) for name, part in parts.items()})
        self._usage_key = make_key({"usage of": self.key, "by": "".join(sys.argv[:1])})

    def lock_path(self, *, of_all: bool = False) -> Path:
        """Of this model's trial, or of whichever trial has its turn."""
        return self.cache.options.cache_dir / f"{public_name('trials' if of_all else self.key)}.lock"

    def read(self, *, is_awaited: bool = False) -> Verdict:
        """An empty one if there is none that still holds. A passing problem is only for whoever awaited it."""
        if (entry := self.cache.read(self.key)) is None:
            return Verdict()
        verdict = Verdict(*entry.content)
        verdict = verdict._replace(laps={size: Lap(*lap) for size, lap in verdict.laps.items()})
        if verdict.is_passing and not is_awaited:
            verdict = verdict._replace(problem=None, is_passing=False)
        return verdict if self.holds(verdict) else Verdict()

    def holds(self, verdict: Verdict) -> bool:
        """Not if weights have changed, or if the program would have to wait for the compiler."""
        has_code = verdict.objection(()) or self.has_code(verdict)
        return bool(has_code) and all(stamp_of(self._folder / name) == was for name, was in verdict.external.items())

    def has_code(self, verdict: Verdict) -> bool:
        return all((self.cache.options.cache_dir / name).exists() for name in verdict.code)

    def write(self, verdict: Verdict) -> None:
        self.cache.write(self.key, Archive(verdict, []))

    def read_usage(self) -> Usage | None:
        entry = self.cache.read(self._usage_key)
        return entry and Usage(*entry.content)

    def write_usage(self, usage: Usage) -> None:
        self.cache.write(self._usage_key, Archive(usage, []))


def _ignore(warning: str) -> None:
    """A cache that cannot be written shows in the report, when a trial needs it."""


def _describe_machine() -> Any:
    if sys.platform != "linux":
        raise BackendUnavailable("trials need Linux")
    with Path("/proc/cpuinfo").open() as file:
        processor = [
            line for line in file.read(8192).partition("\n\n")[0].splitlines() if line.startswith(_PROCESSOR_FIELDS)
        ]
    compiler = (spec := find_spec("iree.compiler")) and Path(spec.origin or "").with_name("version.py").read_text()
    threads = sorted(item for item in os.environ.items() if item[0].startswith("ORT_") and "THREAD" in item[0])
    return processor, os.cpu_count(), usable_cores(), threads, compiler
