"""Finds the back end for a driver. Each is imported only when it is used."""

from __future__ import annotations

from collections.abc import Callable

from ortkiln.backends.interface import Backend
from ortkiln.backends.iree.toolchain import check_library
from ortkiln.errors import BackendUnavailable
from ortkiln.options import Options

CPU_DRIVERS = ("local-task", "local-sync")
# By the names that users give to back ends.
DRIVERS = {
    "iree-cpu": "local-task",
    "iree-cuda": "cuda",
    "iree-hip": "hip",
    "iree-vulkan": "vulkan",
    "iree-metal": "metal",
    "mlx": "mlx",
}


def open_backend(driver: str, options: Options, threads: int, warn: Callable[[str], None]) -> Backend:
    check_library(options)
    if driver in CPU_DRIVERS:
        from ortkiln.backends.iree.cpu import CpuBackend

        return CpuBackend(driver, options, threads, warn)
    raise BackendUnavailable(f"there is no back end for the driver {driver!r}")
