"""The devices that the provider offers."""

from __future__ import annotations

from functools import cache

from ortkiln.provider.api import Pointer, api, ep_api, ffi, get, read_pairs, shim

# `providers=["IREE"]` takes the first.
DRIVERS = ("local-task", "local-sync")
_DRIVER_KEY = "iree.driver"


def create_device(factory: Pointer, driver: str) -> Pointer:
    """A new OrtEpDevice. It names no allocator, so its tensors stay in host memory."""
    return get("void*", ep_api.CreateEpDevice, factory, _hardware(driver), ffi.NULL, ffi.NULL)


def read_driver(hardware: Pointer) -> str:
    return read_pairs(api.HardwareDevice_Metadata(hardware))[_DRIVER_KEY]


@cache  # Never released, as sessions can outlive the registration.
def _hardware(driver: str) -> Pointer:
    metadata = ffi.new("void**")
    api.CreateKeyValuePairs(metadata)
    try:
        api.AddKeyValuePair(metadata[0], _DRIVER_KEY.encode(), driver.encode())
        identity = (shim.OrtHardwareDeviceType_CPU, shim.KILN_VENDOR_ID, DRIVERS.index(driver), b"IREE")
        return get("void*", ep_api.CreateHardwareDevice, *identity, metadata[0])
    finally:
        api.ReleaseKeyValuePairs(metadata[0])
