"""A device of IREE's runtime, and the moves of tensors to, from and within its memory."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ortkiln.backends.iree.extension import iree
from ortkiln.errors import BackendUnavailable, InputError
from ortkiln.forks import ProcessBound, ProcessLock
from ortkiln.graph.source import Array

_ON_DEVICE = int(iree.MemoryType.DEVICE_LOCAL), int(iree.BufferUsage.DEFAULT)
_ON_HOST = int(iree.MemoryType.HOST_LOCAL) | int(iree.MemoryType.DEVICE_VISIBLE)
_STAGING_BYTES = 2**24  # Larger tensors travel in pieces.
_WORD = 16  # Shaders read narrow types by the word, and no driver makes an empty buffer.


class ContextBound(ProcessBound):
    """What it holds is released within a device's context, whichever thread is the last to let go of it."""

    def __init__(self, context: AbstractContextManager[None]) -> None:
        super().__init__()
        self._context = context

    def __del__(self) -> None:
        super().__del__()
        if self.process == self._find_process():
            with self._context:
                vars(self).clear()


class Allocation(ContextBound):
    def __init__(self, hal: Any, context: AbstractContextManager[None]) -> None:
        super().__init__(context)
        self.hal = hal  # a HalBuffer


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A contiguous tensor at the start of a buffer, which may be longer. Two overlap only if `buffer` is one object."""

    device: HalDevice
    buffer: Allocation
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def to_host(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self.device.download(self, array)
        return array


class HalDevice(ProcessBound):
    """An open device. Its transfers have ended when they return, and are safe from several threads.

    Offsets are in bytes. Each transfer ignores shapes and types.
    """

    def __init__(self, driver: str, path: str, name: str, threads: int = 1) -> None:
        super().__init__()
        self._driver, self.name = driver, name
        self.threads, self.most_iterations = threads, 2**62  # for the symbols of those names
        self.uploads = self.downloads = 0  # of tensors that are not empty
        self._context: AbstractContextManager[None] = nullcontext()
        # Metal's driver reclaims its room for commands only while no program has any queued.
        self.shared_turns = ProcessLock() if driver == "metal" else None
        self.instance = iree.VmInstance()
        self.hal = iree.create_hal_driver(driver).create_device_by_uri(f"{driver}://{path}")
        # Drivers import only some host memory, Vulkan's only whole pages, and pinning some for each transfer is slow.
        self._staging = self.allocate_on_host(_STAGING_BYTES)
        self._staging_lock = threading.Lock()

    def allocate(self, shape: Sequence[int], dtype: DTypeLike) -> DeviceArray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            with self.context():
                buffer = self.hal.allocator.allocate_buffer(*_ON_DEVICE, max(size + -size % _WORD, _WORD))
        except RuntimeError as error:
            raise InputError(f"{self.name} has no room for a tensor of {size:,} bytes: {error}") from error
        return self.view(Allocation(buffer, self._context), shape, dtype)

    def view(self, buffer: Allocation, shape: Sequence[int], dtype: DTypeLike) -> DeviceArray:
        return DeviceArray(self, buffer, tuple(shape), np.dtype(dtype))

    def allocate_on_host(self, size: int) -> Any:
        """A buffer that both the host and the device reach. It is made and released within `context`."""
        # Uncached memory is very slow to read. Vulkan prefers cached memory by itself, and may have none.
        cached = 0 if self._driver == "vulkan" else int(iree.MemoryType.HOST_CACHED)
        usage = int(iree.BufferUsage.DEFAULT) | int(iree.BufferUsage.MAPPING)
        return self.hal.allocator.allocate_buffer(_ON_HOST | cached, usage, size)

    def upload(self, array: Array, into: DeviceArray | None = None, offset: int = 0) -> DeviceArray:
        """Copies all of `array` to `into`, or to a new tensor."""
        into = into or self.allocate(array.shape, array.dtype)
        data = _bytes_of(np.ascontiguousarray(array))
        with self.context(), self._staging_lock:
            self.uploads += bool(data.size)
            for start in range(0, data.size, _STAGING_BYTES):
                piece = data[start : start + _STAGING_BYTES]
                self._staged(piece.size)[:] = piece
                self._transfer(self._staging, 0, into.buffer.hal, offset + start, piece.size)
        return into

    def download(self, source: DeviceArray, into: Array, offset: int = 0) -> None:
        """Fills `into`, which must be contiguous."""
        data = _bytes_of(into)
        with self.context(), self._staging_lock:
            self.downloads += bool(data.size)
            for start in range(0, data.size, _STAGING_BYTES):
                piece = data[start : start + _STAGING_BYTES]
                self._transfer(source.buffer.hal, offset + start, self._staging, 0, piece.size)
                piece[:] = self._staged(piece.size)

    def copy(
        self, source: DeviceArray, into: DeviceArray, start: int = 0, offset: int = 0, size: int | None = None
    ) -> None:
        """Copies all of `source`, or `size` bytes of it from `start` on, to `offset` in `into`."""
        size = source.nbytes if size is None else size
        with self.context():
            if size and (source.buffer is not into.buffer or start != offset):
                self._transfer(source.buffer.hal, start, into.buffer.hal, offset, size)

    def _staged(self, size: int) -> Array:
        return self._staging.map().asarray([size], np.dtype(np.uint8))  # type: ignore[no-any-return]

    def _transfer(self, source: Any, source_offset: int, target: Any, target_offset: int, size: int) -> None:
        commands, done = iree.HalCommandBuffer(self.hal), self.hal.create_semaphore(0)
        commands.copy(source, target, source_offset, target_offset, size, end=True)
        self.hal.queue_execute(commands, [], [(done, 1)])  # It takes one, although its docstring says a list.
        done.wait(1)

    def context(self) -> AbstractContextManager[None]:
        """Within it, the calling thread may use the driver."""
        if os.getpid() != self.process:  # The driver's threads are gone, and waiting for them would never end.
            raise BackendUnavailable(f"{self.name} was opened before this process was forked; spawn it instead")
        return self._context


def _bytes_of(array: Array) -> Array:
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)
