"""Declares steps in an `iree.build` pipeline. Importing that package loads IREE's compiler, so import this late.

Its scheduler starts an action as soon as any one input is done, and repeats finished work. So to it, our actions start
at once and merely finish late, while a `Builder` does the work.
"""

from __future__ import annotations

import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from iree.build.executor import ActionConcurrency, BuildAction, BuildContext, BuildDependency, BuildFile, FileNamespace

from ortkiln.build.builder import Builder
from ortkiln.build.report import StepResult
from ortkiln.build.steps import Step, absolute
from ortkiln.errors import Error, OptionError

_builders: WeakKeyDictionary[Any, Builder] = WeakKeyDictionary()  # by scheduler


def is_active() -> bool:
    """Whether an `@entrypoint` is being called."""
    try:
        BuildContext.current()
    except RuntimeError:
        return False
    return True


def find_file(name: str) -> Any:
    """The pipeline's file of this name, or None."""
    try:
        return BuildContext.current().file(name)
    except RuntimeError:
        return None


def declare(step: Step, is_binary: bool) -> Any:
    """The `BuildFile` that the step makes."""
    if foreign := step._arguments(Step):
        raise OptionError(f"the step {foreign[0].name!r} was declared outside the entry point that reads it")
    file = BuildContext.current().allocate_file(step.name, FileNamespace.BIN if is_binary else FileNamespace.GEN)
    file.deps.add(_Action(step, file))
    return file


class _Arrival(BuildDependency):  # type: ignore[misc]
    """Tells an action that one input is done, or has failed. With one dependency, it is scheduled at the right time."""

    def __init__(self, file: Any, action: _Action) -> None:
        super().__init__(executor=file.executor, deps={file})
        self._action, self.has_arrived = action, False

    def finish(self) -> None:
        super().finish()
        self.has_arrived = True
        self._action.proceed()


class _Action(BuildAction):  # type: ignore[misc]
    """All but `_report` runs on the scheduler's thread."""

    def __init__(self, step: Step, file: Any) -> None:
        super().__init__(desc=f"ortkiln: {file.path}", executor=file.executor, concurrency=ActionConcurrency.NONE)
        self._step, self._file, self._scheduler = step, file, None
        self.deps.update(_Arrival(source, self) for source in set(step._arguments(BuildFile)))

    def invoke(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def finish(self) -> None:
        """The scheduler calls this straight after `invoke`, or without it if an input has failed."""
        self.proceed()

    def proceed(self) -> None:
        if not self.is_scheduled or not all(arrival.has_arrived for arrival in self.deps):
            return
        if failures := [arrival.failure for arrival in self.deps if arrival.failure]:
            self.failure = failures[0]
            super().finish()
            return
        self.invoke_time = time.time()
        step = self._step._with(BuildFile, _path)
        named = Step(f"{self._file.namespace}/{self._file.path}", step.action, step.args, step.keywords, step.facts)
        try:
            self._builder().start(named, _path(self._file)).add_done_callback(self._report)
        except (Error, OSError) as error:
            self.failure = error
            super().finish()

    def _report(self, future: Future[StepResult]) -> None:
        if not (result := future.result()).ok:
            self.failure = Error(result.traceback or result.error)
        super().finish()

    def _builder(self) -> Builder:
        scheduler: Any = self._scheduler
        if scheduler not in _builders:
            builder = _builders[scheduler] = Builder(absolute(self.executor.output_dir))
            # Nothing else tells of a pipeline's end.
            scheduler.shutdown = partial(_shut_down, builder, scheduler.shutdown)
        return _builders[scheduler]


def _path(file: Any) -> Path:
    return absolute(file.get_fs_path())


def _shut_down(builder: Builder, shutdown: Any) -> None:
    try:
        builder.close()
    finally:
        shutdown()
