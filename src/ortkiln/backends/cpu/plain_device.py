"""Opens a CPU with IREE's own workers."""

from __future__ import annotations

from functools import cache

from ortkiln.backends.cpu.plain import WORKER_FLAGS
from ortkiln.backends.iree.device import HalDevice
from ortkiln.backends.iree.extension import iree


@cache
def open_cpu(threads: int) -> HalDevice:
    iree.parse_flags(f"--task_topology_group_count={threads}", *WORKER_FLAGS)
    return HalDevice("local-task", "", "the CPU", threads=threads)
