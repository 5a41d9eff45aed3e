"""Runs steps in order, side by side where they do not depend on each other."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import closing
from functools import partial
from graphlib import TopologicalSorter
from queue import SimpleQueue
from typing import TypeAlias

from ortkiln.build.builder import Builder
from ortkiln.build.report import BuildReport, StepResult
from ortkiln.build.steps import Step, absolute, with_inputs
from ortkiln.errors import OptionError

Steps: TypeAlias = "Step | Iterable[Steps]"
# Hears of each result, with the number of steps that have finished and of all steps.
Progress: TypeAlias = Callable[[StepResult, int, int], None]


def run(
    steps: Steps,
    output_dir: str | os.PathLike[str],
    *,
    executor: Executor | None = None,
    jobs: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> BuildReport:
    """Brings the outputs of `steps`, and of all that they read, up to date. A step's failure is reported, not raised.

    The work is done by `executor`, which is left open, or else by `jobs` processes: by default, one for each core.
    """
    if jobs is not None and (executor is not None or not isinstance(jobs, int) or jobs < 1):
        raise OptionError(f"jobs is {jobs!r}; it must be a whole number from 1, and cannot be given with an executor")
    if executor is not None and not isinstance(executor, Executor):
        raise OptionError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}")
    started, root, ordered = time.perf_counter(), absolute(output_dir), with_inputs(_flatten(steps))
    if root.is_file():
        raise OptionError(f"cannot build in {root}: it is a file")
    order = TopologicalSorter({step: step._arguments(Step) for step in ordered})
    order.prepare()
    results: dict[Step, StepResult] = {}
    finished: SimpleQueue[tuple[Step, StepResult]] = SimpleQueue()

    def post(step: Step, future: Future[StepResult]) -> None:
        finished.put((step, future.result()))

    with closing(Builder(root, executor, jobs, force)) as builder:
        while order.is_active():
            for step in order.get_ready():
                if broken := [source.name for source in step._arguments(Step) if not results[source].ok]:
                    reason = f"its input {broken[0]} was not built"
                    finished.put((step, StepResult(step.name, root / step.name, "skipped", reason)))
                else:
                    with_paths = step._with(Step, lambda source: root / source.name)
                    builder.start(with_paths, root / step.name).add_done_callback(partial(post, step))
            step, result = finished.get()
            results[step] = result
            order.done(step)
            if progress:
                progress(result, len(results), len(ordered))
    return BuildReport(tuple(results[step] for step in ordered), time.perf_counter() - started)


def _flatten(steps: Steps) -> Iterator[Step]:
    if isinstance(steps, Step):
        yield steps
    elif isinstance(steps, Iterable) and not isinstance(steps, str | bytes):
        for item in steps:
            yield from _flatten(item)
    else:
        raise OptionError(f"a build runs the steps that rules return, not {steps!r}")
