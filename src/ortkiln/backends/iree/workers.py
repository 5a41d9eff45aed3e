"""IREE's CPU devices, and how a caller waits for their worker threads."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakValueDictionary

from ortkiln.backends.iree.callers import ROOMY_STACK_BYTES, with_room
from ortkiln.backends.iree.extension import iree
from ortkiln.forks import ProcessLock

# A worker that spins for longer after a run holds the core that the caller needs.
_SPIN_MICROSECONDS = 20


class Pool:
    """A CPU device, whose workers end with it. Without workers, the caller runs the kernels itself."""

    def __init__(self, workers: int) -> None:
        iree.parse_flags(
            f"--task_topology_group_count={max(workers, 1)}",
            f"--task_worker_spin_us={_SPIN_MICROSECONDS}",
            f"--task_worker_stack_size={ROOMY_STACK_BYTES}",
        )
        self.device = iree.create_hal_driver("local-task" if workers else "local-sync").create_default_device()
        self.instance = iree.VmInstance()


_pools: WeakValueDictionary[tuple[int, int], Pool] = WeakValueDictionary()
_opening = ProcessLock()  # IREE's flags are global.


def open_pool(workers: int) -> Pool:
    """Sessions with the same number of workers share them. A forked process needs its own."""
    key = workers, os.getpid()
    with _opening:
        pool = _pools[key] = _pools.get(key) or with_room(lambda: Pool(workers))
    return pool


@contextmanager
def waking_gently() -> Iterator[None]:
    """Meanwhile, this thread takes no core from another when it wakes.

    A caller that IREE has woken spins until the worker that woke it has returned. If Linux gives the caller that
    worker's core, as it often does when all cores work, that lasts a whole time slice of over a millisecond.
    """
    restore = None
    try:
        if sys.platform == "linux":
            try:
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    restore = partial(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            except OSError:  # a sandbox may forbid it
                restore = None
        yield
    finally:
        if restore:
            restore()  # Ctrl-C could strike after any call that came before this one.
