"""Keeps Python's collector from scanning the whole heap again and again while we make many small objects."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing: set[int] = set()  # the threads that have turned it off


@contextmanager
def collection_paused() -> Iterator[None]:
    """For work that is short and waits for nothing, since this holds for every thread."""
    if not gc.isenabled():
        yield
        return
    _pausing.add(threading.get_ident())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing.discard(threading.get_ident())


def _resume_in_child() -> None:
    if _pausing:
        _pausing.clear()
        gc.enable()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_resume_in_child)
