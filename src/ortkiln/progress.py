"""Tells the user about a compilation that keeps them waiting."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from ortkiln.background import current_task

PATIENCE = 2.0  # seconds
NOTICE = "ortkiln is compiling the model, which takes a while"
terminal = threading.Lock()  # held by whoever shows progress there


class Wait:
    """How long one session has kept its callers waiting for the compiler."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log, self._seconds, self._programs, self._is_logged = log, 0.0, 0, False

    @contextmanager
    def compiling(self, nodes: int) -> Iterator[None]:
        """Nobody waits for a task in the background."""
        if current_task():
            yield
            return
        self._programs += 1
        since, is_done = time.monotonic() - self._seconds, threading.Event()
        stage = f"program {self._programs}, {nodes} nodes"
        watcher = threading.Thread(target=self._watch, args=(since, stage, is_done), name="ortkiln-wait", daemon=True)
        with suppress(RuntimeError):  # There is no thread to be had.
            watcher.start()
        try:
            yield
        finally:
            self._seconds = time.monotonic() - since
            is_done.set()
            if watcher.is_alive():
                watcher.join()

    def _watch(self, since: float, stage: str, is_done: threading.Event) -> None:
        if is_done.wait(max(since + PATIENCE - time.monotonic(), 0)):
            return
        with suppress(OSError, ValueError):  # The stream is closed.
            if sys.stderr and sys.stderr.isatty():
                _show(sys.stderr, lambda: f"ortkiln is compiling: {stage}, {time.monotonic() - since:.0f} s", is_done)
                return
        if not self._is_logged:
            self._is_logged = True
            self._log(NOTICE)


def _show(stream: TextIO, describe: Callable[[], str], is_done: threading.Event) -> None:
    """One line, which is wiped at the end."""
    if not terminal.acquire(blocking=False):
        return
    try:
        while True:
            print(line := f"\r{describe()}", end="", file=stream, flush=True)
            if is_done.wait(0.5):
                break
        print(f"\r{' ' * len(line)}\r", end="", file=stream, flush=True)
    finally:
        terminal.release()
