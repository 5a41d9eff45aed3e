"""Keeps a forked process from waiting for what its parent's other threads held."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from importlib import _bootstrap
from typing import Any, TypeVar

T = TypeVar("T")

# A fork waits for these, as a child could not undo what they guard. Whoever needs several takes them in this order.
registering = threading.RLock()  # ONNX Runtime holds a lock of its own meanwhile.
spawning = threading.RLock()  # A child would keep the new process's pipes open, and their reader waiting.
multiplying = threading.RLock()  # NumPy's OpenBLAS holds a lock of its own during a matrix product.


class ProcessLock:
    """A lock that is free in a forked process, whoever held it in the parent."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *exception: object) -> None:
        self._locks[os.getpid()].release()


class ProcessBound:
    """What it holds is never released in a forked process, where that would wait for the parent's threads."""

    # Not globals, which may be gone when Python exits.
    _find_process = staticmethod(os.getpid)
    _keep = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
    process: int | None = None

    def __init__(self) -> None:
        self.process = os.getpid()

    def __del__(self) -> None:
        if self.process not in (None, self._find_process()):
            self._keep(self)


def cached_property(function: Callable[[Any], T]) -> functools.cached_property[T]:
    """Before Python 3.12, such a property holds one lock for all instances while it computes."""
    descriptor = functools.cached_property(function)
    vars(descriptor)["lock"] = ProcessLock()
    return descriptor


def _forget_unfinished_imports() -> None:
    """Sessions import much at first use, and Python would wait for ever for an import that another thread had begun."""
    locks = vars(_bootstrap)["_module_locks"]
    for name, reference in list(locks.items()):
        if (lock := reference()) and lock.owner != threading.get_ident():
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_unfinished_imports)
    for _lock in (multiplying, spawning, registering):  # Python calls the last `before` first.
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
