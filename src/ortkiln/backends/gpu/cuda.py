"""What IREE's CUDA driver leaves to us: finding NVIDIA's library by its real name, and the threads' contexts."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ortkiln.library import get_library_path

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NAME_IN_IREE = "libcuda.so"


def _alias_folder() -> Path:
    """It has a library of the name that IREE opens, which leads to the driver. native/cuda_alias.cmake says how."""
    return Path(get_library_path()).with_name("cuda_alias")


def tool_environment() -> dict[str, str]:
    """In which IREE's tools find the driver."""
    folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(_alias_folder())])
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(folders)}


class CudaContext:
    """Within it, a thread has the device's context, which CUDA needs to allocate, load and free.

    Afterwards the thread has its own again: to PyTorch and others, that says which GPU is theirs.
    """

    def __init__(self) -> None:
        self._driver = ctypes.CDLL(_DRIVER)
        self._handle, self._popped = ctypes.c_void_p(), ctypes.pointer(ctypes.c_void_p())
        if sys.platform == "linux":
            try:
                ctypes.CDLL(_NAME_IN_IREE)
            except OSError:  # A library that is loaded answers to its name, wherever it lies.
                ctypes.CDLL(str(_alias_folder() / _NAME_IN_IREE))

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """Around the opening of the device, for which IREE replaces the thread's context by the device's."""
        previous = ctypes.c_void_p()
        self._driver.cuCtxGetCurrent(ctypes.byref(previous))
        try:
            yield
            self._driver.cuCtxGetCurrent(ctypes.byref(self._handle))
        finally:
            self._driver.cuCtxSetCurrent(previous)

    def __enter__(self) -> None:
        self._driver.cuCtxPushCurrent_v2(self._handle)

    def __exit__(self, *exception: object) -> None:
        self._driver.cuCtxPopCurrent_v2(self._popped)
