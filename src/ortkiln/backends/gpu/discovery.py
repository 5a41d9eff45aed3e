"""Finds the GPUs that IREE's drivers can reach.

A child process asks the drivers. In this one they would write to standard error, load hundreds of megabytes of
libraries, make CUDA unusable after a fork, and take the process down if one of them is broken.
"""

from __future__ import annotations

import re
import subprocess
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from ortkiln.backends.gpu.cuda import tool_environment
from ortkiln.backends.iree.children import start_child
from ortkiln.errors import BackendUnavailable
from ortkiln.forks import ProcessLock

# The best comes first: one card can appear under its vendor's driver and under Vulkan.
GPU_DRIVERS = ("cuda", "hip", "metal", "vulkan")
_VULKAN_TYPES = {"integrated-gpu": 1, "virtual-gpu": 2, "other": 3, "cpu": 4}  # those behind a discrete GPU
_TIMEOUT, _SECOND_TIMEOUT = 30, 10  # seconds; waking several idle GPUs can take ten
_NO_DRIVER_SECONDS = 0.01  # in which the search ends if no driver is installed

_gpus: tuple[GpuInfo, ...] | None = None
_searching = ProcessLock()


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


def all_gpus(meanwhile: Callable[[], object] | None = None) -> tuple[GpuInfo, ...]:
    """The first call asks the drivers. If any is installed, that is slow, and it calls `meanwhile`."""
    global _gpus
    with _searching:
        if _gpus is None:
            _gpus = _search(meanwhile)
        return _gpus


def _search(meanwhile: Callable[[], object] | None = None) -> tuple[GpuInfo, ...]:
    report = _ask_drivers("--dump_devices", _TIMEOUT, meanwhile)
    if report is None:  # One broken driver must not hide the others.
        reports = {driver: _ask_drivers(f"--dump_devices={driver}", _SECOND_TIMEOUT) for driver in GPU_DRIVERS}
        for driver in (driver for driver in GPU_DRIVERS if reports[driver] is None):
            warnings.warn(f"the {driver} driver crashed or did not answer, so ortkiln lists no GPU of it", stacklevel=1)
        report = "\n".join(filter(None, reports.values()))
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


def _ask_drivers(flag: str, timeout: float, meanwhile: Callable[[], object] | None = None) -> str | None:
    """None if the tool crashed or hung. A small install or a frozen program may lack it, and then has no GPUs."""
    try:
        with start_child([*_tool(), flag], environment=tool_environment()) as child:
            if meanwhile:
                try:
                    child.wait(_NO_DRIVER_SECONDS)
                except subprocess.TimeoutExpired:
                    meanwhile()
            report = child.communicate(timeout=timeout)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        return None
    except OSError:
        return ""
    # For a single driver, the status 1 says only that it is not installed.
    return report if child.returncode == 0 or (child.returncode == 1 and "=" in flag) else None


def _tool() -> list[str]:
    package = find_spec("iree._runtime_libs") if find_spec("iree") else None
    if not package or not package.origin:
        raise FileNotFoundError
    return [str(Path(package.origin).with_name("iree-run-module"))]
