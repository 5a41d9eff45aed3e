"""What a profiled program records. Kernels are timed in ticks of the device's own clock, whose rate is constant."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias


class KernelRun(NamedTuple):
    site: Hashable  # the same for each run of one kernel of one program
    node: str  # the ONNX node that its result came from
    kind: str
    shape: tuple[int, ...]  # of its result
    depth: int  # the length of a contraction's sums, or the number of attention's keys; else 0
    operations: int  # the multiplications and additions of those two; else 0
    start_tick: int
    ticks: int


class Invocation(NamedTuple):
    """One run of a partition."""

    start: float  # by `time.perf_counter`
    end: float
    last_tick: int  # shortly before the end
    kernels: Callable[[], list[KernelRun]]


Timeline: TypeAlias = list[Invocation]
