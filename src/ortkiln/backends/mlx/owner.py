"""The one thread that calls MLX.

MLX gives each calling thread a stream that is never freed, and an array that is not evaluated yet belongs to its
thread. `ThreadPoolExecutor` would not do: it takes no work from `atexit` handlers, and none after a fork.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import mlx.core as mx

from ortkiln.backends.mlx.device import MlxDevice
from ortkiln.errors import BackendUnavailable

T = TypeVar("T")


class _Owner:
    def __init__(self) -> None:
        self._used_gpu = self._lost_gpu = False
        self._reset()
        os.register_at_fork(before=self._pause, after_in_parent=self._resume, after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._starting, self._working = threading.Lock(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._lost_gpu = self._used_gpu

    def call(self, device: MlxDevice, function: Callable[[], T], cancel: Callable[[], None] = lambda: None) -> T:
        """Runs `function` with `device` as the default. On Ctrl-C, `cancel` asks it to end soon."""
        if device.is_gpu and self._lost_gpu:
            raise BackendUnavailable("MLX cannot use the GPU after a fork; start the process with the method 'spawn'")
        self._used_gpu |= device.is_gpu

        def job() -> T:
            # Newer GPUs multiply float32 matrices with 10 bits of mantissa unless they are told not to.
            with mx.stream(device.handle), mx.config.scoped_update(MLX_ENABLE_TF32=0):
                return function()

        return self._submit(job, cancel)

    def _submit(self, job: Callable[[], T], cancel: Callable[[], None] = lambda: None) -> T:
        if sys.is_finalizing():
            raise BackendUnavailable("MLX cannot run while Python shuts down")
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="ortkiln-mlx", daemon=True)
                self._thread.start()
        future: Future[T] = Future()
        try:
            self._jobs.put((future, job))
            return future.result()
        finally:
            if not future.cancel() and not future.done():
                cancel()
                while not future.done():  # The job reads memory that is freed when the caller returns.
                    with suppress(KeyboardInterrupt):
                        wait([future])

    def _serve(self) -> None:
        while True:
            self._work(*self._jobs.get())

    def _work(self, future: Future[T], job: Callable[[], T]) -> None:
        with self._working:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)

    def _pause(self) -> None:
        """A lock that one of MLX's threads holds during a fork would stay locked in the child."""
        if self._thread:
            self._submit(mx.synchronize)
        self._working.acquire()

    def _resume(self) -> None:
        self._working.release()


call = _Owner().call
