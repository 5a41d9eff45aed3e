"""Brings single outputs up to date. The order is the caller's."""

from __future__ import annotations

import os
import secrets
import shutil
import threading
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from ortkiln.build.contents import content_digest
from ortkiln.build.fingerprints import fingerprint
from ortkiln.build.report import StepResult
from ortkiln.build.stamps import Stamp, read_stamp, stamp_path, write_stamp
from ortkiln.build.steps import STATE, Step, folded
from ortkiln.build.task import Outcome, Task
from ortkiln.build.workers import Workers
from ortkiln.cores import usable_cores
from ortkiln.errors import Error


@dataclass(frozen=True)
class _Job:
    task: Task
    output: Path
    key: str
    earlier: Stamp


class Builder:
    """Owns a build's folder until it is closed. Only it moves finished outputs into place, never a worker."""

    def __init__(
        self, root: Path, executor: Executor | None = None, jobs: int | None = None, force: bool = False
    ) -> None:
        self._root, self._force, self._stages = root, force, root / STATE / "partial"
        stamp_path(root, "").parent.mkdir(parents=True, exist_ok=True)
        self._folder_lock = FileLock(root / STATE / "lock", timeout=0, thread_local=False)
        try:
            self._folder_lock.acquire()
        except Timeout:
            raise Error(f"another build is writing to {root}") from None
        shutil.rmtree(self._stages, ignore_errors=True)  # what a killed build left
        self._stages.mkdir(exist_ok=True)
        self._executor, self._owns_executor = executor or Workers(jobs or usable_cores()), executor is None
        self._lock = threading.Lock()  # held while an output moves, and guards the three below
        self._running: set[Future[Outcome]] = set()
        self._owners: dict[str, str] = {}  # the step that each path belongs to
        self._is_open = True
        self._digests: dict[Path, object] = {}  # of inputs, which for a step's output covers the files beside it

    def start(self, step: Step, output: Path) -> Future[StepResult]:
        """The step's inputs must be paths, and up to date. The future never holds an exception."""
        result: Future[StepResult] = Future()
        try:
            job = self._plan(step, output)
            if known := self._known_result(job):
                result.set_result(known)
            else:
                self._submit(job, result)
        except Exception as error:  # A file, an argument or the executor may fail in any way.
            result.set_result(StepResult(step.name, output, "failed", _describe(error)))
        return result

    def close(self) -> None:
        """Abandons whatever is still running."""
        with self._lock:
            self._is_open, running = False, list(self._running)
        try:
            for future in running:
                future.cancel()
            if self._owns_executor:
                self._executor.shutdown(cancel_futures=bool(running))
            shutil.rmtree(self._stages, ignore_errors=True)
        finally:
            self._folder_lock.release()

    def _plan(self, step: Step, output: Path) -> _Job:
        for path in step._arguments(Path):
            if not path.exists():
                raise Error(f"its input {path} does not exist")
            if path.resolve().is_relative_to(output.resolve()):
                raise Error(f"its output would replace its input {path}")
        by_content = step._with(Path, lambda path: (path.name, self._input_digest(path)))
        key = fingerprint((step.action, by_content.args, sorted(by_content.keywords.items()), step.facts))
        return _Job(Task(step, self._stages / secrets.token_hex(8)), output, key, read_stamp(self._root, step.name))

    def _input_digest(self, path: Path) -> object:
        if path not in self._digests:
            self._digests[path] = content_digest(path, ignored=self._root)
        return self._digests[path]

    def _known_result(self, job: _Job) -> StepResult | None:
        step, stamp, inputs = job.task.step, job.earlier, job.task.step._arguments(Path)
        if self._force or stamp.key != job.key:
            return None
        if any(content_digest(inputs[at].parent / file) != digest for at, file, digest in stamp.side_inputs):
            return None
        if stamp.refusal:
            return StepResult(step.name, job.output, "failed", stamp.refusal, remembered=True)
        if any(content_digest(job.output.parent / file) != digest for file, digest in stamp.written.items()):
            return None
        with self._lock:
            self._claim(job, stamp.written)
        return StepResult(step.name, job.output, "unchanged")

    def _submit(self, job: _Job, result: Future[StepResult]) -> None:
        from loky import wrap_non_picklable_objects

        if job.output.is_dir() and not job.earlier.written and any(job.output.iterdir()):
            raise Error(f"it would replace the folder {job.output}, which no build has made")

        def finish(future: Future[Outcome]) -> None:
            with self._lock:
                self._running.discard(future)
                if not self._is_open:
                    return
                try:
                    finished = self._finish(job, future.result())
                except BaseException as error:  # An executor would swallow it, and the build would wait for ever.
                    finished = StepResult(job.task.step.name, job.output, "failed", _describe(error))
            shutil.rmtree(job.task.stage, ignore_errors=True)
            result.set_result(finished)

        # The wrapper lets any executor's pickle carry functions that cannot be imported by name.
        future = self._executor.submit(_perform, wrap_non_picklable_objects(job.task, keep_wrapper=False))
        with self._lock:
            self._running.add(future)
        future.add_done_callback(finish)

    def _finish(self, job: _Job, outcome: Outcome) -> StepResult:
        name, stamp = job.task.step.name, Stamp(job.key, outcome.side_inputs, outcome.written)
        if outcome.error is not None:
            if outcome.is_permanent:
                write_stamp(self._root, name, replace(stamp, written=job.earlier.written, refusal=outcome.error))
            return StepResult(name, job.output, "failed", outcome.error, outcome.seconds, traceback=outcome.traceback)
        self._claim(job, outcome.written)
        # The stamp comes first: until all the files have followed, they do not match it.
        write_stamp(self._root, name, stamp)
        for file in outcome.written:
            _move(job.task.stage / file, job.output.parent / file, replaces_folder=file == job.output.name)
        for file, digest in job.earlier.written.items():
            # What it wrote last time and not now, unless someone has changed it or another step has taken it over.
            stale = job.output.parent / file
            if folded(str(stale)) not in self._owners and stale.is_file() and content_digest(stale) == digest:
                stale.unlink()
        return StepResult(name, job.output, "built", seconds=outcome.seconds)

    def _claim(self, job: _Job, written: dict[str, str | None]) -> None:
        name = job.task.step.name
        for path in (job.output.parent / file for file in written):
            if (owner := self._owners.setdefault(folded(str(path)), name)) != name:
                raise Error(f"it writes {path}, and so does the step {owner!r}")
        self._digests[job.output] = written


def _perform(task: Task) -> Outcome:
    return task()


def _move(staged: Path, path: Path, replaces_folder: bool) -> None:
    """One rename puts a file or a folder in place. It cannot replace a folder, so that is moved away first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if replaces_folder and os.path.lexists(path) and (path.is_dir() or staged.is_dir()):
        path.replace(staged.with_name(secrets.token_hex(8)))
    staged.replace(path)


def _describe(error: BaseException) -> str:
    if isinstance(error, BrokenExecutor):
        return "its worker process crashed or was killed"
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
