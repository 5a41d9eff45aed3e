"""Opens GPUs."""

from __future__ import annotations

from contextlib import nullcontext
from weakref import WeakValueDictionary

from ortkiln.backends.gpu.convention import FEWEST_ITERATIONS
from ortkiln.backends.gpu.cuda import CudaContext
from ortkiln.backends.gpu.discovery import GpuInfo, find_gpu
from ortkiln.backends.iree.device import HalDevice
from ortkiln.errors import BackendUnavailable
from ortkiln.forks import ProcessLock

_gpus: WeakValueDictionary[GpuInfo, Gpu] = WeakValueDictionary()
_kept_open: list[Gpu] = []
_opening = ProcessLock()


class Gpu(HalDevice):
    def __init__(self, info: GpuInfo) -> None:
        context = CudaContext() if info.driver == "cuda" else None
        with context.adopting() if context else nullcontext():
            super().__init__(info.driver, info.path, info.name)
        self._context = context or self._context
        self.most_iterations = FEWEST_ITERATIONS if info.is_software else self.most_iterations


def open_gpu(driver: str, index: int) -> Gpu:
    """A device by its `GpuInfo.index`. All sessions share it, and hardware stays open.

    A software device closes with its last user. Until then it keeps a core busy for each queue: IREE waits there for
    either of two semaphores, which Mesa's lavapipe does by polling.
    """
    info = find_gpu(driver, index)
    with _opening:
        if (gpu := _gpus.get(info)) is None:
            try:
                gpu = _gpus[info] = Gpu(info)
            except (OSError, RuntimeError, ValueError) as error:
                raise BackendUnavailable(f"the {driver} driver cannot open {info.name}: {error}") from error
            if not info.is_software:
                _kept_open.append(gpu)
    return gpu
