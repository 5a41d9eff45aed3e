"""Reuses buffers on GPUs. ONNX Runtime allocates each tensor of each run anew, and drivers are slow at that."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from ortkiln.errors import InputError
from ortkiln.forks import ProcessLock

if TYPE_CHECKING:
    from ortkiln.backends.gpu.hardware import Gpu
    from ortkiln.backends.iree.device import DeviceArray

_MOST_IDLE_BYTES = 2**28


class _Pool:
    """The idle buffers of one GPU, by size. Nothing here refers to the GPU, which may close.

    It takes no lock, since the garbage collector can end a lease at any moment. A race only miscounts the bytes.
    """

    def __init__(self) -> None:
        self._idle: dict[int, list[Any]] = {}
        self._bytes = 0

    def take(self, gpu: Gpu, size: int) -> DeviceArray:
        # With four significant bits, a cache that grows by a token mostly finds a buffer of the run before.
        size += -size % (1 << max(size.bit_length() - 4, 0))
        try:
            buffer = self._idle[size].pop()
        except LookupError:
            return self._allocate(gpu, size)
        self._bytes -= size
        return gpu.view(buffer, (size,), np.uint8)

    def keep(self, array: DeviceArray) -> None:
        if array.nbytes > _MOST_IDLE_BYTES:
            return
        if self._bytes + array.nbytes > _MOST_IDLE_BYTES:
            self._empty()
        self._bytes += array.nbytes
        self._idle.setdefault(array.nbytes, []).append(array.buffer)

    def _allocate(self, gpu: Gpu, size: int) -> DeviceArray:
        try:
            return gpu.allocate((size,), np.uint8)
        except InputError:
            self._empty()
            return gpu.allocate((size,), np.uint8)

    def _empty(self) -> None:
        self._idle, self._bytes = {}, 0


class Lease:
    """Bytes on a GPU, for as long as this lives. They are taken at their first use, when a failure can be reported."""

    _pools: ClassVar[WeakKeyDictionary[Gpu, _Pool]] = WeakKeyDictionary()

    def __init__(self, home: tuple[str, int], size: int) -> None:
        self._array: DeviceArray | None = None
        self._home, self.size = home, size
        self._lock = ProcessLock()

    def array(self) -> DeviceArray:
        with self._lock:
            if self._array is None:
                gpu = open_home(self._home)
                self._pool = self._pools.setdefault(gpu, _Pool())
                self._array = self._pool.take(gpu, self.size)
            return self._array

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._array and not is_finalizing():  # Modules are being emptied by then.
            self._pool.keep(self._array)


def open_home(home: tuple[str, int]) -> Gpu:
    from ortkiln.backends.gpu.hardware import open_gpu  # Registering the provider must not load IREE's runtime.

    return open_gpu(*home)
