"""The factories and devices that ONNX Runtime knows us by. None is released, as sessions outlive the registration."""

from __future__ import annotations

from functools import cache
from importlib import import_module

from ortkiln.backends.gpu.discovery import GpuInfo, all_gpus
from ortkiln.errors import BackendUnavailable
from ortkiln.native import Pointer, address_of, ffi, shim
from ortkiln.provider.api import api, check, encode, ep_api, get, make_pairs
from ortkiln.provider.memory import Home
from ortkiln.provider.ranking import OfferedDevice, rank_devices
from ortkiln.provider.registration import TAKEOVER_NAME, is_mlx

# Programs written for onnxruntime-ep-iree make "gpu" tensors on CPU devices too. A device that has an allocator gets
# its inputs and outputs copied at each run, so those allocators belong to devices of another factory.
# `get_available_providers` lists its name, so a session may hold its provider, which does nothing.
_MEMORY_NAME = "ortkiln.memory"

_offered: dict[int, OfferedDevice] = {}  # by the address of an OrtHardwareDevice
_homes: dict[int, Home] = {}  # by the address of an OrtMemoryInfo


def find_factories(name: str) -> list[Pointer]:
    """The provider takes the name under which its library is registered."""
    return [_factory(name)] if is_mlx(name) or name == TAKEOVER_NAME else [_factory(name), _factory(_MEMORY_NAME)]


def create_devices(factory: Pointer, name: str, capacity: int) -> list[Pointer]:
    """New OrtEpDevices. The tensors of one without an allocator stay in host memory."""
    if name == _MEMORY_NAME:
        numbers = range(len(rank_devices([], capacity)))
        return [_create_device(factory, _hardware(number, None), {}, _memory_info(number, None)) for number in numbers]
    if name == TAKEOVER_NAME:  # The program has not asked for it: no GPU driver starts, and no search finds it.
        return [_create_device(factory, _hardware(0, OfferedDevice("local-task"), is_listed=False), {}, None)]
    devices = []
    for number, device in enumerate([OfferedDevice("mlx")] if is_mlx(name) else rank_devices(_find_gpus(), capacity)):
        memory_info = device.gpu and _memory_info(number, (device.driver, device.gpu.index))
        # ONNX Runtime matches any provider's `device_id` with this key. A default for the option would serve too, but
        # it logs a warning whenever the user overrides one.
        metadata = {"cuda_device_id": str(device.device_id)}
        devices.append(_create_device(factory, _hardware(number, device), metadata, memory_info))
    return devices


def read_device(hardware: Pointer) -> OfferedDevice:
    if device := _offered.get(address_of(hardware)):
        return device
    raise BackendUnavailable(f"the devices of {_MEMORY_NAME} only hold tensors; choose one that has an 'iree.driver'")


def home_of(memory_info: Pointer) -> Home:
    return _homes[address_of(memory_info)]


def _find_gpus() -> tuple[GpuInfo, ...]:
    return all_gpus(meanwhile=lambda: import_module("ortkiln.provider.provider"))  # as the first session would


def _create_device(factory: Pointer, hardware: Pointer, metadata: dict[str, str], memory_info: Pointer) -> Pointer:
    with make_pairs(metadata) as pairs:
        device = get("void*", ep_api.CreateEpDevice, factory, hardware, pairs, ffi.NULL)
    if memory_info:
        check(ep_api.EpDevice_AddAllocatorInfo(device, memory_info))
    return device


@cache
def _factory(name: str) -> Pointer:
    if not (factory := shim.kiln_create_factory(encode(name), name == _MEMORY_NAME)):
        raise MemoryError
    return factory


@cache
def _hardware(number: int, device: OfferedDevice | None, *, is_listed: bool = True) -> Pointer:
    # ONNX Runtime's policies take any device of the type GPU, even a rasteriser. Ours are used only when asked for.
    kind = shim.OrtHardwareDeviceType_CPU
    identity = (shim.KILN_VENDOR_ID, number, b"IREE") if device and is_listed else (0, number, b"ortkiln")
    with make_pairs(_metadata(number, device) if device and is_listed else {}) as metadata:
        hardware = get("void*", ep_api.CreateHardwareDevice, kind, *identity, metadata)
    if device:
        _offered[address_of(hardware)] = device
    return hardware


def _metadata(number: int, device: OfferedDevice) -> dict[str, str]:
    metadata = {"iree.driver": device.driver, "iree.device_path": "", "iree.device_id": str(number)}
    if gpu := device.gpu:
        metadata |= {"iree.device_path": gpu.path, "Description": gpu.name}  # the latter as ONNX Runtime's own have it
    return metadata


@cache
def _memory_info(number: int, home: Home) -> Pointer:
    device = shim.OrtMemoryInfoDeviceType_GPU, shim.KILN_VENDOR_ID, number, shim.OrtDeviceMemoryType_DEFAULT
    memory_info = get("void*", api.CreateMemoryInfo_V2, b"IREE", *device, 0, shim.OrtDeviceAllocator)
    _homes[address_of(memory_info)] = home
    return memory_info
