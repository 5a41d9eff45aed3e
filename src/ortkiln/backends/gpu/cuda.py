"""CUDA allocates in the calling thread's context, which IREE sets only on the thread that opens a device."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import partial

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def context_setter() -> Callable[[], object]:
    """A function that gives its caller the context which this thread has now."""
    driver, context = ctypes.CDLL(_DRIVER), ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    return partial(driver.cuCtxSetCurrent, context)
