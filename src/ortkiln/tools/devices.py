"""Tells which of our back ends this machine can use."""

from __future__ import annotations

from dataclasses import dataclass

from ortkiln.backends.gpu.discovery import GPU_DRIVERS, GpuInfo, list_gpus
from ortkiln.backends.selection import DRIVERS, open_backend
from ortkiln.errors import Error
from ortkiln.options import Options

_NEEDS = {
    "cuda": "an NVIDIA GPU; install NVIDIA's driver, which brings libcuda",
    "hip": "an AMD GPU; install ROCm's HIP runtime, libamdhip64",
    "vulkan": "a Vulkan 1.3 device; install its driver and the loader (on Debian, mesa-vulkan-drivers)",
    "metal": "macOS; install an iree-base-runtime that has the Metal driver",
}


@dataclass(frozen=True)
class Device:
    """A device of a back end or, without a `name`, the lack of any."""

    backend: str
    usable: bool
    device_id: int | None = None  # as the option of that name takes it
    name: str | None = None
    target: str | None = None  # what code is compiled for: a value of `target_cpu` or `target_arch`
    is_software: bool = False  # whether a back end for GPUs would run on the CPU, slowly
    problem: str | None = None  # why it is not usable, and what to install


def devices() -> list[Device]:
    """The devices of ortkiln's own back ends. A back end that has none has an entry that says what to install."""
    found = []
    for backend, driver in DRIVERS.items():
        if driver not in GPU_DRIVERS:
            found.append(_examine(backend, None))
        elif gpus := list_gpus(driver):
            found += [_examine(backend, gpu) for gpu in gpus]
        else:
            found.append(Device(backend, usable=False, problem=f"it needs {_NEEDS[driver]}"))
    return sorted(found, key=lambda device: not device.usable)


def _examine(backend: str, gpu: GpuInfo | None) -> Device:
    index = gpu.index if gpu else 0
    try:
        opened = open_backend(DRIVERS[backend], Options(device_id=index), 1, lambda warning: None)
        target, problem = opened.identity["target"], opened.obstacle
    except Error as error:
        target, problem = None, str(error)
    if gpu:
        return Device(backend, not problem, index, gpu.name, target, gpu.is_software, problem)
    if problem:
        return Device(backend, usable=False, problem=problem)
    if backend == "mlx":
        return Device(backend, True, index, f"MLX on the {str(target).upper()}", None, target == "cpu")
    return Device(backend, True, index, "CPU", target)
