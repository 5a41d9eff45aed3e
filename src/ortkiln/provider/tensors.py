"""ONNX Runtime's tensors as NumPy arrays, or as arrays on a GPU."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ortkiln.graph.source import Array, ElementType, TensorData
from ortkiln.native import Pointer, address_of, ffi, shim
from ortkiln.provider import memory
from ortkiln.provider.api import api, check, get
from ortkiln.provider.pool import Lease, open_home

_COPY_LIMIT = 1024  # bytes
# The C API numbers types in the order in which it gained them, which for these is not ONNX's.
_BY_NUMBER = {int(type): type for type in ElementType} | {
    24: ElementType.UINT2,
    25: ElementType.INT2,
    26: ElementType.FLOAT8E8M0,
}
_NUMBERS: dict[ElementType | None, int] = {type: number for number, type in _BY_NUMBER.items()}
# Looked up once, because `view` runs for every tensor of every call.
_TYPES = {n: (type, type.storage, type.per_byte > 1) for n, type in _BY_NUMBER.items() if type != ElementType.STRING}


def element_type(number: int) -> ElementType | None:
    return _BY_NUMBER.get(number)


def type_number(type: ElementType | None) -> int:
    return _NUMBERS.get(type, 0)


def view(tensor: Pointer) -> TensorData:
    """A writable view of a KilnTensor, valid as long as ONNX Runtime keeps the tensor."""
    shape = tuple(ffi.unpack(tensor.shape, tensor.rank)) if tensor.rank else ()
    return TensorData(_TYPES[tensor.type][0], shape, view_array(tensor, shape, tensor.data))


def view_array(tensor: Pointer, shape: tuple[int, ...], data: Pointer) -> Array:
    """The array of such a view. It keeps the pointer `data` alive."""
    _, storage, packed = _TYPES[tensor.type]
    size = tensor.size
    # An empty tensor can have a null address.
    return np.ndarray((size,) if packed else shape, storage, ffi.buffer(data, size) if size else None)


class GpuAccess:
    """`view` and `view_array` for one run on a GPU, whose back end takes a `DeviceArray` wherever it takes an array.

    A program needs each tensor at the start of a buffer on its own GPU. Others are copied: ONNX Runtime packs the
    tensors between nodes into one allocation.
    """

    def __init__(self, home: tuple[str, int]) -> None:
        self._home, self._gpu = home, open_home(home)
        self._leases: list[Lease] = []
        self._copied_outputs: dict[int, Any] = {}  # by their addresses

    def read(self, tensor: Pointer) -> TensorData:
        shape = tuple(ffi.unpack(tensor.shape, tensor.rank)) if tensor.rank else ()
        array, is_copy = self._reach(tensor, shape)
        if is_copy:
            memory.transfer(memory.locate(address_of(tensor.data), tensor.size), memory.Region(array, 0, tensor.size))
        return TensorData(_TYPES[tensor.type][0], shape, array)

    def write(self, tensor: Pointer, shape: tuple[int, ...], data: Pointer) -> Any:
        array, is_copy = self._reach(tensor, shape)
        if is_copy:
            self._copied_outputs[address_of(data)] = array
        return array

    def finish(self) -> None:
        for address, array in self._copied_outputs.items():
            memory.transfer(memory.Region(array, 0, array.nbytes), memory.locate(address, array.nbytes))

    def _reach(self, tensor: Pointer, shape: tuple[int, ...]) -> tuple[Any, bool]:
        """The tensor itself, or room for a copy of it."""
        address, (_, storage, packed) = address_of(tensor.data), _TYPES[tensor.type]
        if not tensor.size or not memory.is_on_gpu(address):
            return view_array(tensor, shape, tensor.data), False
        whole, offset, _ = memory.locate(address, tensor.size)
        assert not isinstance(whole, np.ndarray)
        if is_copy := offset > 0 or whole.device is not self._gpu:
            self._leases.append(Lease(self._home, tensor.size))
            whole = self._leases[-1].array()
        return replace(whole, shape=(tensor.size,) if packed else shape, dtype=np.dtype(storage)), is_copy


def read_constant(value: Pointer) -> TensorData | None:
    """The read-only contents of an OrtValue, which stay valid after its release. None for strings and unknown types."""
    number = ffi.new("int*")
    check(api.GetTensorElementTypeAndShapeDataReference(value, number, ffi.new("int64_t**"), ffi.new("size_t*")))
    if number[0] not in _TYPES:
        return None
    tensor = ffi.new("KilnTensor*")
    check(shim.kiln_describe(value, tensor))
    borrowed = view(tensor)
    if tensor.size <= _COPY_LIMIT:
        array = borrowed.array.copy()
    else:
        array = view_array(tensor, borrowed.shape, _pin(value, tensor.data))
    array.flags.writeable = False
    return TensorData(borrowed.type, borrowed.shape, array)


def _pin(value: Pointer, data: Pointer) -> Pointer:
    """A copy of the pointer `data` that keeps the memory of `value` alive.

    An offered graph owns the mappings of external weights and the copies of some others, and frees them when the
    callback returns. A sequence counts references to its elements, which is the C API's only way to share a value.
    """
    sequence = get("void*", api.CreateValue, [value], 1, shim.ONNX_TYPE_SEQUENCE)
    release = api.ReleaseValue
    return ffi.gc(data, lambda _: release(sequence))
