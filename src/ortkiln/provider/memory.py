"""The memory of ONNX Runtime's tensors on our devices.

ONNX Runtime adds offsets to what an allocator returns, and IREE's buffers have no addresses. So an address on a GPU is
made up, from the number of a block and an offset into it, in a range that no host memory has. The addresses of a CPU
device are real: a session on the CPU gives its kernels any bound tensor as it is.
"""

from __future__ import annotations

import itertools
import sys
import traceback
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from ortkiln.backends.gpu.discovery import GPU_DRIVERS
from ortkiln.errors import InputError
from ortkiln.native import Pointer, address_of, ffi, shim
from ortkiln.provider.pool import Lease

if TYPE_CHECKING:
    from ortkiln.backends.iree.device import DeviceArray
    from ortkiln.graph.source import Array
    from ortkiln.variants.settings import Settings

# Where tensors live: on a GPU, by its driver and its index, or else in host memory.
Home: TypeAlias = tuple[str, int] | None

_OFFSET_BITS = 40
_FIRST = 1 << (shim.KILN_GPU_ADDRESS_BIT - _OFFSET_BITS)
_NUMBERS = range(_FIRST, 2 * _FIRST)  # of blocks
_ALIGNMENT = 64  # as of ONNX Runtime's own host memory
_STALE_COPY = (
    "a 'gpu' OrtValue of a CPU device cannot be bound as an input: ONNX Runtime would copy it now, and runs would miss "
    "later changes. Use a 'cpu' OrtValue, which is never copied"
)


class Region(NamedTuple):
    """Bytes within an array. One in host memory is an array of bytes."""

    whole: Array | DeviceArray
    offset: int
    size: int


_allocators: dict[tuple[int, Home], Pointer] = {}  # by the address of an OrtMemoryInfo
_homes: dict[int, Home] = {}  # by the address of an allocator
_blocks: dict[int, Lease] = {}  # by number
_on_host: dict[int, Array] = {}  # by address
_counter = itertools.count()


def find_home(settings: Settings) -> Home:
    return (settings.driver, settings.options.device_id or 0) if settings.driver in GPU_DRIVERS else None


def find_allocator(memory_info: Pointer, home: Home) -> Pointer:
    key = address_of(memory_info), home
    if key not in _allocators:
        if not (allocator := shim.kiln_create_allocator(memory_info)):
            raise MemoryError
        _homes[address_of(allocator)] = home
        _allocators[key] = allocator
    return _allocators[key]


def allocate(allocator: int, size: int) -> int:
    """No lock guards the blocks, since the garbage collector can release a tensor at any moment."""
    if (home := _homes[allocator]) is None:
        array = np.empty(size + _ALIGNMENT, np.uint8)
        address = array.ctypes.data + -array.ctypes.data % _ALIGNMENT
        _on_host[address] = array
        return address
    block = Lease(home, size)
    for count in itertools.islice(_counter, len(_NUMBERS)):
        number = _NUMBERS[count % len(_NUMBERS)]
        if _blocks.setdefault(number, block) is block:
            return number << _OFFSET_BITS
    raise MemoryError


def release(address: int) -> None:
    _blocks.pop(address >> _OFFSET_BITS, None)
    _on_host.pop(address, None)


def is_on_gpu(address: int) -> bool:
    return address >> _OFFSET_BITS in _NUMBERS


def locate(address: int, size: int) -> Region:
    if address and not is_on_gpu(address):
        return Region(np.frombuffer(ffi.buffer(ffi.cast("char*", address), size), np.uint8), 0, size)
    number, offset = divmod(address, 2**_OFFSET_BITS)
    block = _blocks.get(number)
    if block is None or offset + size > block.size:
        raise InputError("a tensor on the device lies outside its memory, or that memory has been released")
    return Region(block.array(), offset, size)


def copy(source: int, target: int, size: int, by_session: bool) -> None:
    """A session in host memory runs on any tensor as it is, and copies one only to bind it or to return it."""
    if by_session and source in _on_host and not is_on_gpu(target) and not _is_returning_outputs():
        raise InputError(_STALE_COPY)
    transfer(locate(source, size), locate(target, size))


def _is_returning_outputs() -> bool:
    """Only the Python API reads outputs through a session, and the copy looks no different from a binding's."""
    return any(frame.f_code.co_name == "copy_outputs_to_cpu" for frame, _ in traceback.walk_stack(sys._getframe()))


def transfer(source: Region, target: Region) -> None:
    (here, start, size), (there, place, _) = source, target
    if isinstance(here, np.ndarray):
        if isinstance(there, np.ndarray):
            there[place : place + size] = here[start : start + size]
        else:
            there.device.upload(here[start : start + size], there, place)
    elif isinstance(there, np.ndarray):
        here.device.download(here, there[place : place + size], start)
    elif here.device is there.device:
        here.device.copy(here, there, start, place, size)
    else:
        between = Region(np.empty(size, np.uint8), 0, size)
        transfer(source, between)
        transfer(between, target)
