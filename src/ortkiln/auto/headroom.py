"""Keeps a trial from taking the memory that the program needs."""

from contextlib import suppress
from pathlib import Path

_COPIES = 5  # of the weights: the file's, both engines' packed ones, and what a comparison holds
_OVERHEAD = 2**29  # bytes, mostly for the compiler
_CGROUP = Path("/sys/fs/cgroup")
# The limit of a container and the field for what it cannot give back, in cgroup v2 and v1.
_LIMITS = ((_CGROUP / "memory.max", "anon"), (_CGROUP / "memory/memory.limit_in_bytes", "total_rss"))


def has_headroom(model_bytes: int) -> bool:
    free = [_read_field(Path("/proc/meminfo"), "MemAvailable:") * 1024]
    for limit, field in _LIMITS:
        with suppress(OSError, ValueError):  # There is no such group, or its limit is "max".
            free.append(int(limit.read_text()) - _read_field(limit.with_name("memory.stat"), field))
    return min(free) > _COPIES * model_bytes + _OVERHEAD


def _read_field(file: Path, name: str) -> int:
    words = file.read_text().split()
    return int(words[words.index(name) + 1])
