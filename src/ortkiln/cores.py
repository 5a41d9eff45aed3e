"""How many cores this process may use."""

import os
from pathlib import Path

from ortkiln.native import shim

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores in the affinity mask, or fewer under the CPU quota of the process's cgroup or of one above it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota: int = shim.kiln_cpu_quota(bytes(_MEMBERSHIP), bytes(_CGROUPS))
    return min(cores, quota or cores)
