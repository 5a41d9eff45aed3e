"""The part of a step that runs in a worker. It writes only to a folder of its own, which nobody reads meanwhile."""

from __future__ import annotations

import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ortkiln.build.contents import content_digest
from ortkiln.build.steps import PermanentFailure, Step
from ortkiln.errors import Error
from ortkiln.models.model import Model


@dataclass
class Outcome:
    written: dict[str, str | None] = field(default_factory=dict)  # digests by path in the stage; the output is last
    side_inputs: list[tuple[int, str, str | None]] = field(default_factory=list)  # an input, a file by it, its digest
    error: str | None = None
    is_permanent: bool = False
    traceback: str | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Task:
    step: Step  # with paths in place of steps
    stage: Path

    def __call__(self) -> Outcome:
        """A failure comes back as text, since an exception may not survive the way to another process."""
        outcome, started = Outcome(), time.perf_counter()
        output = self.stage / PurePosixPath(self.step.name).name
        try:
            outcome.side_inputs = self._side_inputs()
            self.stage.mkdir()
            self.step.action(output, *self.step.args, **self.step.keywords)
            outcome.written = self._written(output)
        except Error as error:
            outcome.error, outcome.is_permanent = str(error), isinstance(error, PermanentFailure)
        except (Exception, SystemExit) as error:
            outcome.error, outcome.traceback = f"{type(error).__name__}: {error}", traceback.format_exc()
        outcome.seconds = time.perf_counter() - started
        return outcome

    def _side_inputs(self) -> list[tuple[int, str, str | None]]:
        """The external data of the models among the inputs."""
        found = []
        for position, path in enumerate(self.step._arguments(Path)):
            if path.is_file() and (path.suffix.lower() == ".onnx" or path == self.step.keywords.get("model")):
                found += [(position, name, content_digest(path.parent / name)) for name in Model(path).named_files]
        return found

    def _written(self, output: Path) -> dict[str, str | None]:
        if not output.exists():
            raise Error("the rule did not write its output")
        beside = [file for file in sorted(self.stage.rglob("*")) if file.is_file() and not file.is_relative_to(output)]
        return {file.relative_to(self.stage).as_posix(): content_digest(file) for file in (*beside, output)}
