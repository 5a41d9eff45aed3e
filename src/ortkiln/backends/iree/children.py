"""Runs IREE's tools as child processes that never outlive their use, nor do their files."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ortkiln.background import current_task, interrupted_by
from ortkiln.forks import spawning

_SECONDS_TO_DIE = 2  # A process that is stuck in a driver may never.
# Its input ends with our process. A child that is dying may yet write a file.
_SWEEP = 'read line; rm -rf "$0" || { sleep 1; rm -rf "$0"; }'


@contextmanager
def start_child(
    arguments: Sequence[str],
    source: Path = Path(os.devnull),
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """It reads the file `source`, writes to two pipes, and is killed at the end of the block."""
    pipe, (watched, held) = subprocess.PIPE, os.pipe()
    with os.fdopen(watched, "rb"), os.fdopen(held, "wb"), source.open("rb") as stdin, ExitStack() as stack:
        is_apart = current_task() is not None  # Ctrl-C is not meant for work in the background.
        with spawning:
            inherited = [watched] if sys.platform == "linux" else []
            child = subprocess.Popen(
                arguments,
                stdin=stdin,
                stdout=pipe,
                stderr=pipe,
                env=environment,
                cwd=folder,
                pass_fds=inherited,
                start_new_session=is_apart,
            )
            stack.callback(_end, child)
        if sys.platform == "linux":
            _kill_at_hangup(watched, child.pid)
        with interrupted_by(child.kill):
            yield child


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Where there is a shell, it goes even if this process is killed.

    A process that is forked meanwhile would remove a `TemporaryDirectory` when it exits.
    """
    folder = Path(tempfile.mkdtemp(prefix="ortkiln-")).absolute()
    with ExitStack() as stack:
        try:
            with suppress(OSError), spawning:
                nowhere = subprocess.DEVNULL
                sweeper = subprocess.Popen(
                    ["/bin/sh", "-c", _SWEEP, folder],
                    stdin=subprocess.PIPE,
                    stdout=nowhere,
                    stderr=nowhere,
                    start_new_session=True,
                )
                stack.callback(_end, sweeper)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    for stream in filter(None, (child.stdin, child.stdout, child.stderr)):
        stream.close()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_SECONDS_TO_DIE)


def _kill_at_hangup(pipe: int, process: int) -> None:
    """Has Linux kill a process when the other end of its pipe closes, as it does even if ours is killed.

    PR_SET_PDEATHSIG would need Python code between fork and exec, which can deadlock beside threads.
    """
    import fcntl

    with suppress(ProcessLookupError):  # It has ended, in a host that ignores SIGCHLD.
        fcntl.fcntl(pipe, fcntl.F_SETOWN, process)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
