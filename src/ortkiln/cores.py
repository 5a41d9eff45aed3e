"""How many cores this process may use.

Not by a library: importing `proclimits` or `loky` takes 25 to 30 ms of CPU time at each start, where all of the
provider's imports take 115, and `loky` misses the quotas of nested groups.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores in the affinity mask, or fewer under the CPU quota of the process's cgroup or of one above it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _quota_files():
        with suppress(OSError, ValueError):  # The group is not visible here, or its quota is "max".
            quota, period = (int(word) for file in files for word in file.read_text().split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _quota_files() -> Iterator[list[Path]]:
    """Up to the root, which is where a container sees its own group."""
    with suppress(OSError):
        for _, controllers, name in (os.fsdecode(line).split(":", 2) for line in _MEMBERSHIP.read_bytes().splitlines()):
            for group in (own := Path(name.lstrip("/")), *own.parents):
                if not controllers:  # cgroup v2
                    yield [_CGROUPS / group / "cpu.max"]
                elif "cpu" in controllers.split(","):
                    yield [_CGROUPS / "cpu" / group / f"cpu.cfs_{part}_us" for part in ("quota", "period")]
