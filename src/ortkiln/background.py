"""Work that nobody waits for, and that stops when its session is released or Python exits."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_SECONDS_TO_STOP = 5  # The thread that cancels may hold a lock that the task needs, if it is collecting garbage.


class Cancelled(BaseException):
    """Unwinds a task. No handler of errors takes it for one."""


class _Turns:
    """One task runs at a time: a model may have hundreds of partitions, and each compiler uses every core."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.changed, self.is_taken = threading.Condition(), False

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()

    @contextmanager
    def take(self) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: not self.is_taken or is_cancelled())
            checkpoint()
            self.is_taken = True
        try:
            yield
        finally:
            self.is_taken = False
            self.notify()


_turns = _Turns()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_turns.reset)


class BackgroundTask(threading.Thread):
    """In a forked process it is not alive, and nothing is done to it."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(target=work, name="ortkiln-compiler", daemon=True)
        self.is_cancelled = False
        self.interrupt: Callable[[], None] | None = None
        self.deferred: deque[Callable[[], None]] = deque()

    def start(self) -> None:
        """Does nothing if Python is exiting, or has no thread to give."""
        from multiprocessing import util

        if not util.is_exiting():
            # Unlike `atexit`, this also serves the workers of multiprocessing.
            self._at_exit = util.Finalize(None, self.cancel, exitpriority=0)
            try:
                super().start()
            except RuntimeError:
                self._at_exit.cancel()

    def run(self) -> None:
        with suppress(Cancelled), _turns.take():
            super().run()
        vars(self).pop("_target", None)  # A task that never had its turn would keep its session's weights.
        self._at_exit.cancel()

    def cancel(self) -> None:
        """Waits for the next checkpoint, after which the task has removed its files and reads no weights."""
        if not self.is_alive():
            return
        self.is_cancelled = True
        if interrupt := self.interrupt:
            interrupt()
        _turns.notify()
        if self is not threading.current_thread():
            self.join(_SECONDS_TO_STOP)

    def run_deferred(self) -> None:
        with suppress(IndexError):
            while True:
                self.deferred.popleft()()


def current_task() -> BackgroundTask | None:
    thread = threading.current_thread()
    return thread if isinstance(thread, BackgroundTask) else None


def is_cancelled() -> bool:
    return bool((task := current_task()) and task.is_cancelled)


def checkpoint() -> None:
    """Whatever may take long calls this between its parts."""
    if is_cancelled():
        raise Cancelled


@contextmanager
def interrupted_by(interrupt: Callable[[], None]) -> Iterator[None]:
    """For a wait that `interrupt` ends."""
    if not (task := current_task()):
        yield
        return
    task.interrupt = interrupt
    try:
        checkpoint()
        yield
    finally:
        task.interrupt = None
    checkpoint()


def in_foreground(action: Callable[[], None]) -> None:
    """For what needs a live session. A task leaves it to a later run."""
    if task := current_task():
        task.deferred.append(action)
    else:
        action()
