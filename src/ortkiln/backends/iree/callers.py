"""The thread that calls a program: whether its stack can hold a kernel, and how signals reach it in a long loop."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from ortkiln.backends.iree.convention import STACK_BYTES, STATUS_SIGNALS
from ortkiln.backends.iree.extension import iree
from ortkiln.graph.source import Array

T = TypeVar("T")

ROOMY_STACK_BYTES = 2 * STACK_BYTES  # for a kernel and for all that calls it


class _Caller(threading.local):
    def __init__(self) -> None:
        self.has_room = _stack_bytes() >= ROOMY_STACK_BYTES
        self.handles_signals = threading.get_ident() == threading.main_thread().ident


def _stack_bytes() -> int:
    if sys.platform == "win32":
        return 2**20  # what it reserves by default
    system, size = ctypes.CDLL(None), ctypes.c_size_t()
    system.pthread_self.restype = ctypes.c_void_p
    thread = ctypes.c_void_p(system.pthread_self())  # Under gevent, `threading` would give a greenlet.
    if sys.platform == "darwin":
        return int(system.pthread_get_stacksize_np(thread))
    attributes = (ctypes.c_uint64 * 16)()  # room for any pthread_attr_t
    if not system.pthread_getattr_np(thread, attributes):
        system.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        system.pthread_attr_destroy(attributes)
    return size.value


def with_room(function: Callable[[], T]) -> T:
    """Calls a function on a thread whose stack is roomy: this one, or else a new one."""
    if caller.has_room:
        return function()
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as executor:
        chosen = threading.stack_size(ROOMY_STACK_BYTES)
        try:
            result = executor.submit(function)
        finally:
            threading.stack_size(chosen)
        return result.result()


class SignalSink:
    """IREE's debug sink, which a long loop calls only so that Python can run its signal handlers.

    IREE keeps just the text of an exception, and can abort while it writes that. A function would get a handler's
    exception before it reached a `try`, so a generator, which resumes inside one, catches it.
    """

    def __init__(self, status: Array) -> None:
        self._status = status
        self._caught: list[BaseException] = []
        # `min` hands IREE's two arguments to the generator, with no Python function in between.
        self._call = partial(min)
        self._listen()

    def hal_module(self, instance: Any, device: Any) -> Any:
        return iree.create_hal_module(instance, device, debug_sink=iree.HalModuleDebugSink(self._call))

    def raise_caught(self) -> None:
        """After a failed run, raises what a handler has, if that was the cause."""
        if self._caught:
            self._listen()
            raise self._caught.pop() from None

    def _listen(self) -> None:
        next(listener := _catch_into(self._caught, self._status))
        self._call.keywords["key"] = listener.send


def _catch_into(caught: list[BaseException], status: Array) -> Generator[int, object, None]:
    try:
        while True:
            yield 0
    except GeneratorExit:
        return
    except BaseException as error:
        caught.append(error)
    status[STATUS_SIGNALS] = 0  # which stops the program
    while True:
        yield 0


caller = _Caller()
