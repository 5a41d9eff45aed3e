"""What a profiled program records. Times are seconds, by `time.perf_counter`."""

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
    start: float
    seconds: float


class Invocation(NamedTuple):
    """One run of a partition."""

    start: float
    end: float
    kernels: Callable[[], list[KernelRun]]


Timeline: TypeAlias = list[Invocation]
