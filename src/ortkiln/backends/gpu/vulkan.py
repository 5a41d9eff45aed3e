"""Asks a Vulkan device which types it has. IREE turns on all that there are, but reports only some."""

from __future__ import annotations

import ctypes
import sys
from functools import cache

from ortkiln.backends.gpu.discovery import GpuInfo

_LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.dylib"}.get(sys.platform, "libvulkan.so.1")
# Positions in VkPhysicalDeviceFeatures, which is an array of 32-bit truth values.
_CORE_FEATURES = {"fp64": 39, "int64": 40, "int16": 41}
_NAME_OFFSET = 20  # in VkPhysicalDeviceProperties
_ROOM = 1024  # for either structure


@cache
def vulkan_features(gpu: GpuInfo) -> frozenset[str]:
    """Those of `targets.FEATURES` that shaders can both compute with and store."""
    reported = {flag.removesuffix("=yes") for flag in gpu.details.get("features", "").split()}
    features = _core_features(gpu.name)
    if {"shaderInt8", "storageBuffer8BitAccess"} <= reported:
        features.add("int8")
    if "storageBuffer16BitAccess" not in reported:
        features.discard("int16")
    if "shaderFloat16" in reported and "int16" in features:  # kernels convert float16 by its bits
        features.add("fp16")
    return frozenset(features)


def _core_features(name: str) -> set[str]:
    vulkan, instance, count = ctypes.CDLL(_LOADER), ctypes.c_void_p(), ctypes.c_uint32(64)
    request = (ctypes.c_uint64 * 8)(1)  # a VkInstanceCreateInfo: its type, and nothing asked for
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return set()
    try:
        devices = (ctypes.c_void_p * count.value)()
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) < 0:
            return set()
        for device in map(ctypes.c_void_p, devices[: count.value]):
            answer = (ctypes.c_uint32 * _ROOM)()
            vulkan.vkGetPhysicalDeviceProperties(device, answer)
            if ctypes.string_at(ctypes.addressof(answer) + _NAME_OFFSET).decode(errors="replace").strip() == name:
                vulkan.vkGetPhysicalDeviceFeatures(device, answer)
                return {feature for feature, position in _CORE_FEATURES.items() if answer[position]}
        return set()
    finally:
        vulkan.vkDestroyInstance(instance, None)
