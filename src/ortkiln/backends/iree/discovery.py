"""Finds the GPUs that IREE's drivers can reach.

A child process asks the drivers. In this one they would write to standard error, load hundreds of megabytes of
libraries, make CUDA unusable after a fork, and take the process down if one of them is broken.
"""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ortkiln.errors import BackendUnavailable

# The best comes first: one card can appear under its vendor's driver and under Vulkan.
GPU_DRIVERS = ("cuda", "hip", "metal", "vulkan")
_VULKAN_TYPES = {"integrated-gpu": 1, "virtual-gpu": 2, "other": 3, "cpu": 4}  # those behind a discrete GPU
_TIMEOUT = 30  # seconds; waking several idle GPUs can take ten


@dataclass(frozen=True)
class GpuInfo:
    driver: str
    index: int  # among the devices of its driver, which is the option `device_id`
    name: str
    path: str  # its address, for its driver
    is_software: bool  # whether it is a rasteriser that runs on the CPU
    architecture: str | None  # such as sm_90 or gfx1100, if the driver tells it
    details: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)  # all else that it tells


def list_gpus(driver: str) -> list[GpuInfo]:
    """The devices of a driver, the best first. None if the driver is missing."""
    return [gpu for gpu in all_gpus() if gpu.driver == driver]


def find_gpu(driver: str, index: int) -> GpuInfo:
    gpus = list_gpus(driver)
    if index >= len(gpus):
        found = "; ".join(f"{gpu.index} is {gpu.name}" for gpu in gpus) or "`ortkiln devices` says what to install"
        raise BackendUnavailable(f"this machine has no {driver} device with device_id {index}: {found}")
    return gpus[index]


@cache
def all_gpus() -> tuple[GpuInfo, ...]:
    report = _ask_drivers("--dump_devices")
    if report is None:  # One broken driver must not hide the others.
        report = "\n".join(_ask_drivers(f"--dump_devices={driver}") or "" for driver in GPU_DRIVERS)
    return tuple(gpu for driver in GPU_DRIVERS for gpu in parse_report(report, driver))


def parse_report(report: str, driver: str) -> Iterator[GpuInfo]:
    """The devices of one driver in the output of `iree-run-module --dump_devices`."""
    found = [
        (path.strip(), name.strip(), dict(re.findall(r"^(?:- )?([\w-]+): (.*?)\s*$", body, re.M)))
        for path, name, body in re.findall(rf"^# --device={driver}://(.*)\n#(.*)\n#.*((?:\n(?!#).*)*)", report, re.M)
    ]
    found.sort(key=lambda device: _VULKAN_TYPES.get(device[2].get("type", ""), 0))
    for index, (path, name, details) in enumerate(found):
        is_software = details.get("type") == "cpu"
        yield GpuInfo(driver, index, details.get("name", name), path, is_software, _architecture(details), details)


def _architecture(details: Mapping[str, str]) -> str | None:
    if name := details.get("gpu-arch-name"):
        return name.partition(":")[0]  # without features, as in gfx942:sramecc+:xnack-
    if capability := details.get("gpu-compute-capability"):
        return "sm_" + capability.replace(".", "")
    return None


def _ask_drivers(flag: str) -> str | None:
    """None if the tool failed."""
    package = find_spec("iree._runtime_libs")
    if package and package.origin:
        command = [str(Path(package.origin).with_name("iree-run-module")), flag]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                command, input="", capture_output=True, errors="replace", timeout=_TIMEOUT, check=True
            ).stdout
    return None
