"""Keeps our other CUDA work out of the way while a CUDA graph is captured, since almost any would spoil it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_CUDA_BACKENDS = ("cuda", "tensorrt", "iree-cuda")

_changed = threading.Condition()
_turnstile = threading.Lock()  # A capture holds it while it waits, so that new work cannot starve it.
_working = 0


def device_work(backend: str) -> AbstractContextManager[None]:
    """Any number of these may overlap, but none with a capture."""
    return _cuda_work() if backend in _CUDA_BACKENDS else nullcontext()


@contextmanager
def capturing() -> Iterator[None]:
    with _turnstile:
        with _changed:
            _changed.wait_for(lambda: not _working)
        yield


@contextmanager
def _cuda_work() -> Iterator[None]:
    global _working
    with _turnstile, _changed:
        _working += 1
    try:
        yield
    finally:
        with _changed:
            _working -= 1
            _changed.notify_all()
