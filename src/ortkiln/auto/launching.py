"""Starts a trial in a process that owes the program nothing, and so may outlive it."""

from __future__ import annotations

import fcntl
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ortkiln.auto.environment import VARIABLE
from ortkiln.auto.policy import Policy
from ortkiln.auto.recipes import Recipe
from ortkiln.auto.samples import MemoryLog
from ortkiln.auto.verdicts import Ledger
from ortkiln.errors import BackendUnavailable
from ortkiln.forks import spawning

# It forks and exits at once, so that the program has no child to wait for or to reap.
SCRIPT = "import os; os.fork() and os._exit(0); from ortkiln.auto.trial import main; main()"
_POLL_SECONDS = 0.1


class TrialJob(NamedTuple):
    recipe: Recipe
    policy: Policy
    ledger: Ledger
    samples: int  # the descriptor of a log of size classes and inputs

    @property
    def options(self) -> dict[str, str]:
        """Ours must answer each sample itself."""
        return self.policy.spelled | {"background_compile": "0"}


def start_trial(recipe: Recipe, policy: Policy, ledger: Ledger, samples: MemoryLog) -> bool:
    """False if a trial of this model is under way, for any process. The trial holds its lock until it ends."""
    if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name:
        raise BackendUnavailable("a trial needs a Python to start, and sys.executable is none")
    with spawning, try_lock(ledger.lock_path()) as lock:
        if lock is None:
            return False
        with os.fdopen(os.memfd_create("ortkiln"), "w+b") as job:
            pickle.dump(TrialJob(recipe, policy, ledger, samples.descriptor), job)
            job.seek(0)
            path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", SCRIPT],
                stdin=job,
                stdout=subprocess.DEVNULL,  # Whoever reads the program's output would wait for the trial too.
                stderr=subprocess.DEVNULL,
                pass_fds=[each for each in (lock, samples.descriptor, recipe.source.descriptor) if each is not None],
                cwd="/",
                env=os.environ | {VARIABLE: "", "PYTHONPATH": path},
                # Ctrl-C is not meant for it. In a session of its own, Linux would weigh it like the whole program.
                process_group=0,
            )
    process.wait()
    return True


def await_trial(ledger: Ledger) -> None:
    while True:
        with spawning, try_lock(ledger.lock_path()) as lock:
            if lock is not None:
                return
        time.sleep(_POLL_SECONDS)


@contextmanager
def try_lock(path: Path) -> Iterator[int | None]:
    """A descriptor that holds the lock for as long as any process has it open, or None if the lock is taken."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        problem = f"ortkiln cannot write to its cache in {path.parent} ({error.strerror})"
        raise BackendUnavailable(f"{problem}; set ORTKILN_CACHE_DIR") from error
    with os.fdopen(descriptor, "rb"):
        os.utime(descriptor)  # The cache removes old locks.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_taken = False
        except BlockingIOError:
            is_taken = True
        yield None if is_taken else descriptor
