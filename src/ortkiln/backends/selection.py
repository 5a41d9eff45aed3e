"""Finds the back end for a driver. Each is imported only when it is used."""

from __future__ import annotations

from collections.abc import Callable

from ortkiln.backends.gpu.discovery import GPU_DRIVERS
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


def open_backend(
    driver: str, options: Options, threads: int, warn: Callable[[str], None], *, flush_subnormals: bool = False
) -> Backend:
    """With `flush_subnormals`, a back end may take subnormal floats for zero."""
    check_library(options)
    if driver in CPU_DRIVERS:
        from ortkiln.backends.cpu.backend import CpuBackend

        return CpuBackend(options, threads, warn, flush_subnormals=flush_subnormals)
    if driver in GPU_DRIVERS:
        from ortkiln.backends.gpu.backend import GpuBackend

        return GpuBackend(driver, options, warn)
    if driver == "mlx":
        try:
            from ortkiln.backends.mlx.backend import MlxBackend
        except ImportError as error:
            raise BackendUnavailable(f"MLX cannot be loaded ({error}); pip install 'ortkiln[mlx]'") from error
        return MlxBackend(options)
    raise BackendUnavailable(f"there is no back end for the driver {driver!r}")
