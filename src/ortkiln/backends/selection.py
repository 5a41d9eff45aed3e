"""Finds the back end for a driver. Each is imported only when it is used."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ortkiln.backends.gpu.discovery import GPU_DRIVERS
from ortkiln.backends.interface import Backend
from ortkiln.backends.iree.toolchain import check_library
from ortkiln.errors import BackendUnavailable
from ortkiln.fleet import find_targets, split_list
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
    """With `flush_subnormals`, a back end may take subnormal floats for zero. Of a list of targets, it has the best
    that runs here.
    """
    check_library(options)
    if driver in CPU_DRIVERS:
        from ortkiln.backends.cpu.backend import CpuBackend

        return CpuBackend(options, threads, warn, flush_subnormals=flush_subnormals)
    if driver in GPU_DRIVERS:
        from ortkiln.backends.gpu.backend import GpuBackend

        listed = for_each_target(driver, options)
        if len(listed) > 1:
            options = next((each for each in listed if not GpuBackend(driver, each, _ignore).obstacle), listed[0])
        return GpuBackend(driver, options, warn)
    if driver == "mlx":
        try:
            from ortkiln.backends.mlx.backend import MlxBackend
        except ImportError as error:
            raise BackendUnavailable(f"MLX cannot be loaded ({error}); pip install 'ortkiln[mlx]'") from error
        return MlxBackend(options)
    raise BackendUnavailable(f"there is no back end for the driver {driver!r}")


def for_each_target(driver: str, options: Options) -> list[Options]:
    """The options with each target of their list alone. A machine is best served by the first that it can run."""
    if driver in CPU_DRIVERS:
        return [replace(options, target_cpu=target.name) for target in find_targets(options.target_cpu)]
    if driver not in GPU_DRIVERS or not options.target_arch:
        return [options]
    from ortkiln.backends.gpu.targets import find_target

    targets = list(dict.fromkeys(find_target(driver, name) for name in split_list(options.target_arch)))
    ranked = sorted(targets, key=lambda target: -sum(other.runs_on(target) for other in targets))
    return [replace(options, target_arch=target.name) for target in ranked]


def _ignore(warning: str) -> None:
    pass
