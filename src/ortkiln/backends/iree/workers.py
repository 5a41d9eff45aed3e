"""IREE's CPU devices, and how a caller waits for their worker threads."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from ortkiln.backends.iree.convention import STACK_BYTES
from ortkiln.backends.iree.extension import iree

# A worker that spins for longer after a run holds the core that the caller needs.
_SPIN_MICROSECONDS = 20

_flags_lock = threading.Lock()


@cache
def open_device(threads: int, process: int) -> tuple[Any, Any]:
    """Sessions with the same number of threads share their workers. A forked process needs its own.

    With one thread, the caller runs the kernels itself.
    """
    with _flags_lock:
        iree.parse_flags(
            f"--task_topology_group_count={threads}",
            f"--task_worker_spin_us={_SPIN_MICROSECONDS}",
            f"--task_worker_stack_size={2 * STACK_BYTES}",
        )
        device = iree.create_hal_driver("local-task" if threads > 1 else "local-sync").create_default_device()
        return iree.VmInstance(), device


@contextmanager
def waking_gently() -> Iterator[None]:
    """Meanwhile, this thread takes no core from another when it wakes.

    A caller that IREE has woken spins until the worker that woke it has returned. If Linux gives the caller that
    worker's core, as it often does when all cores work, that lasts a whole time slice of over a millisecond.
    """
    changed = False
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
