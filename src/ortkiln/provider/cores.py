"""How many cores this process may use."""

import math
import os
from pathlib import Path

_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """The cores in the affinity mask, or fewer under a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = map(int, _CGROUP_QUOTA.read_text().split())
    except (OSError, ValueError):  # There is no cgroup, or its quota is "max".
        return cores
    return min(cores, math.ceil(quota / period))
