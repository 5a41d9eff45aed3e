"""What a build did."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

Status: TypeAlias = Literal["built", "unchanged", "failed", "skipped"]


@dataclass(frozen=True)
class StepResult:
    """The outcome of one step. It is `skipped` if one of its inputs could not be built."""

    name: str
    path: Path
    status: Status
    error: str | None = None
    seconds: float = 0.0
    remembered: bool = False  # whether the failure is that of an earlier build with the same inputs
    traceback: str | None = field(default=None, repr=False)  # of an exception that is not one of ortkiln's

    @property
    def ok(self) -> bool:
        return self.error is None


@dataclass(frozen=True)
class BuildReport:
    """The outcome of each step, after those of its inputs. It is true if none failed."""

    results: tuple[StepResult, ...]
    seconds: float

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.results)

    @property
    def outputs(self) -> list[Path]:
        """Those that are now up to date."""
        return [result.path for result in self.results if result.ok]

    @property
    def built(self) -> list[StepResult]:
        return self._having("built")

    @property
    def unchanged(self) -> list[StepResult]:
        return self._having("unchanged")

    @property
    def failed(self) -> list[StepResult]:
        return self._having("failed")

    @property
    def skipped(self) -> list[StepResult]:
        return self._having("skipped")

    @property
    def summary(self) -> str:
        counts = f"{len(self.built)} built, {len(self.unchanged)} unchanged, {len(self.failed)} failed"
        return f"{counts}, {len(self.skipped)} skipped in {self.seconds:.1f} s"

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        problems = (f"{result.status}: {result.name}: {result.error}" for result in self.results if not result.ok)
        return "\n".join([*problems, self.summary])

    def _having(self, status: Status) -> list[StepResult]:
        return [result for result in self.results if result.status == status]
