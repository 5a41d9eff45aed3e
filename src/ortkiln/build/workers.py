"""The default executor."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import Any

from ortkiln.errors import Error

_IDLE_SECONDS = 60  # after which a worker ends, so that none outlives a killed build for long


class Workers(Executor):
    """Processes that each serve many steps. Each is a pool of its own, so that a crash fails one step and no other.

    Unlike the standard library's, loky's processes do not import the main script again.
    """

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, "ortkiln-build")
        self._pools: dict[int, Any] = {}  # by the thread that waits for it
        self._lock = threading.Lock()
        self._is_open = True

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._call, fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """With `cancel_futures`, running calls are killed too."""
        self._threads.shutdown(wait=wait and not cancel_futures, cancel_futures=cancel_futures)
        with self._lock:
            self._is_open = False
        for pool in list(self._pools.values()):
            pool.shutdown(wait=wait, kill_workers=cancel_futures)

    def _call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from loky import ProcessPoolExecutor

        thread = threading.get_ident()
        with self._lock:
            if not self._is_open:
                raise Error("the build has ended")
            if thread not in self._pools:
                self._pools[thread] = ProcessPoolExecutor(1, timeout=_IDLE_SECONDS, initializer=_leave_terminal)
            future = self._pools[thread].submit(fn, *args, **kwargs)
        try:
            return future.result()
        except BrokenExecutor:
            self._pools.pop(thread).shutdown(wait=False)
            raise


def _leave_terminal() -> None:
    """Ctrl-C reaches every process of the terminal, and is the build's to handle. So is showing progress."""
    os.environ["ORTKILN_PROGRESS"] = "0"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
