"""Which devices the provider offers to ONNX Runtime, and in what order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ortkiln.backends.gpu.discovery import GPU_DRIVERS, GpuInfo

NO_DEVICE_ID = -1


class OfferedDevice(NamedTuple):
    driver: str
    gpu: GpuInfo | None = None
    # `providers=[("IREE", {"device_id": N})]` takes the first device for which this is N.
    device_id: int = 0


def rank_devices(gpus: Sequence[GpuInfo], capacity: int) -> list[OfferedDevice]:
    """The CPU first, since `providers=["IREE"]` takes the first, and then the best GPUs.

    Each driver keeps a place, so that `device_id` can reach those of its GPUs that have none.
    """
    cpu_id = 0 if all(gpu.is_software for gpu in gpus) else NO_DEVICE_ID
    cpus = [OfferedDevice(driver, None, cpu_id) for driver in ("local-task", "local-sync")]
    ranked = sorted(gpus, key=lambda gpu: (gpu.is_software, GPU_DRIVERS.index(gpu.driver), gpu.index))
    kept = sorted(ranked, key=lambda gpu: gpu.index > 0)[: max(capacity - len(cpus), 0)]
    offered = [
        OfferedDevice(gpu.driver, gpu, NO_DEVICE_ID if gpu.is_software else gpu.index) for gpu in ranked if gpu in kept
    ]
    return (cpus + offered)[:capacity]
