"""The process of a trial. It runs each stage in a child, so that a crash or a hang becomes a verdict."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeAlias

from ortkiln.auto.headroom import has_headroom
from ortkiln.auto.launching import TrialJob, try_lock
from ortkiln.auto.recipes import SessionRecipe
from ortkiln.auto.samples import MemoryLog
from ortkiln.auto.sources import ModelSource, stamp_of
from ortkiln.auto.verdicts import Verdict
from ortkiln.errors import BackendUnavailable, Error, InputError
from ortkiln.models.model import Model

Samples: TypeAlias = list[tuple[str, dict[str, Any]]]  # size classes and inputs
Stage: TypeAlias = Callable[[TrialJob, Samples, Verdict], Verdict]

_NICENESS = 10  # a tenth of a busy core. With less, a compilation beside a busy program would time out.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)


def main() -> None:
    _spare_the_program()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A program that ignores it would hide a stage's status.
    job: TrialJob = pickle.load(sys.stdin.buffer)
    if isinstance(job.recipe, SessionRecipe):  # The program's global pools are not here.
        job.recipe.properties["use_per_session_threads"] = True
    patience = time.monotonic() + job.policy.options.compile_timeout
    while time.monotonic() < patience:  # Trials take turns, or they would spoil each other's timing.
        with try_lock(job.ledger.lock_path(of_all=True)) as lock:
            if lock is not None:
                return _try(job)
        time.sleep(0.2)
    return None


def _try(job: TrialJob) -> None:
    """Goes on while the program sends new sizes. Without a verdict, the next start tries again."""
    deadline, log = time.monotonic() + job.policy.options.compile_timeout, MemoryLog(job.samples)
    verdict = _survey(job.recipe.source, job.ledger.read())
    done = {size for size, lap in verdict.laps.items() if lap.is_final} if job.ledger.has_code(verdict) else set()
    stages = (_compare, _race) if isinstance(job.recipe, SessionRecipe) else (_compare, _rehearse, _race)
    while samples := [sample for sample in log if sample[0] not in done]:
        for stage in stages:
            if not verdict.problem:
                verdict = _run_apart(stage, job, samples, verdict, deadline)
        job.ledger.write(verdict)
        done |= {size for size, _ in samples}


def _run_apart(stage: Stage, job: TrialJob, samples: Samples, verdict: Verdict, deadline: float) -> Verdict:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(writer, stage, job, samples, verdict))
    child.start()
    writer.close()
    try:
        if reader.poll(max(deadline - time.monotonic(), 0)):
            return reader.recv()  # type: ignore[no-any-return]
        return verdict._replace(
            problem=f"its trial took over {job.policy.options.compile_timeout:g} s (compile_timeout)"
        )
    except EOFError:
        child.join()
        if (number := -(child.exitcode or 0)) not in _CRASHES:
            sys.exit()  # Someone killed it, or the model's files have changed. Neither says anything about the model.
        return verdict._replace(problem=f"its trial crashed with {signal.Signals(number).name}")
    finally:
        child.kill()
        child.join()


def _work(writer: Connection, stage: Stage, job: TrialJob, samples: Samples, verdict: Verdict) -> None:
    if stage is not _race and not job.policy.wait:
        os.nice(_NICENESS)
    try:
        verdict = stage(job, samples, verdict)
    except MemoryError:
        raise
    except BackendUnavailable as obstacle:
        verdict = verdict._replace(problem=str(obstacle))
    except Exception as error:
        # The message of a failed run may quote an input.
        is_plain = isinstance(error, Error) and not isinstance(error, InputError)
        verdict = verdict._replace(problem=f"its trial failed: {error if is_plain else type(error).__name__}")
    job.recipe.source.read(verdict.external)
    writer.send(verdict)


def _compare(job: TrialJob, samples: Samples, verdict: Verdict) -> Verdict:
    from ortkiln.auto.judging import compare_answers

    return compare_answers(job, samples, verdict)


def _rehearse(job: TrialJob, samples: Samples, verdict: Verdict) -> Verdict:
    from ortkiln.auto.judging import compare_generation

    return compare_generation(job, [feeds for _, feeds in samples], verdict)


def _race(job: TrialJob, samples: Samples, verdict: Verdict) -> Verdict:
    from ortkiln.auto.racing import race

    return race(job, dict(samples), verdict)


def _survey(source: ModelSource, verdict: Verdict) -> Verdict:
    """Notes the model's other files, and whether the machine has room for it."""
    model = Model(source.read())
    size = len(model.source) if isinstance(model.source, bytes) else model.source.stat().st_size
    files = {name: source.folder / name for name in model.named_files}
    verdict = verdict._replace(external={name: stamp_of(file) for name, file in files.items()})
    if verdict.problem or has_headroom(size + sum(file.stat().st_size for file in files.values())):
        return verdict
    return verdict._replace(problem="too little memory is free for a trial", is_passing=True)


def _spare_the_program() -> None:
    """A core dump would hold its inputs. One that is piped to a handler ignores the limit, but not the filter."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/coredump_filter").write_text("0")
        Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, Linux kills us first.
