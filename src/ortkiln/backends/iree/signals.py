"""How signals reach the thread that runs a host program's long loop."""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from ortkiln.backends.iree.convention import STATUS_SIGNALS
from ortkiln.backends.iree.extension import iree
from ortkiln.graph.source import Array


class SignalSink:
    """IREE's debug sink, which a long loop calls only so that Python can run its signal handlers.

    IREE keeps just the text of an exception, and can abort while it writes that. A function would get a handler's
    exception before it reached a `try`, so a generator, which resumes inside one, catches it.
    """

    def __init__(self, status: Array, hear: Callable[[object], None]) -> None:
        """`hear` gets the sink's arguments."""
        self._status, self._hear = status, hear
        self._caught: list[BaseException] = []
        # `min` hands IREE's two arguments to the generator, with no Python function in between.
        self._call = partial(min)
        self._listen()

    def hal_module(self, instance: Any, device: Any) -> Any:
        return iree.create_hal_module(instance, device, debug_sink=iree.HalModuleDebugSink(self._call))

    def raise_caught(self) -> None:
        """After a run, raises what a handler has."""
        if self._caught:
            self._listen()
            raise self._caught.pop() from None

    def _listen(self) -> None:
        next(listener := _catch_into(self._caught, self._status, self._hear))
        self._call.keywords["key"] = listener.send


def _catch_into(
    caught: list[BaseException], status: Array, hear: Callable[[object], None]
) -> Generator[int, object, None]:
    try:
        while True:
            hear((yield 0))
    except GeneratorExit:
        return
    except BaseException as error:
        caught.append(error)
    status[STATUS_SIGNALS] = 0  # which stops the program
    while True:
        yield 0
