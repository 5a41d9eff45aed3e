"""What a profiled program records. Times are seconds, by `time.perf_counter`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias

# The numbers of threads for which a profile tells how the work would be divided.
MODELLED_THREADS = (8, 16, 64)


class Division(NamedTuple):
    """How one dispatch would be shared."""

    work: int  # by the cost model, in grains
    tasks: tuple[int, ...]  # for each of `MODELLED_THREADS`


class KernelRun(NamedTuple):
    site: Hashable  # the same for each run of one kernel of one program
    node: str  # the ONNX node that its result came from
    kind: str
    shape: tuple[int, ...]  # of its result
    depth: int  # the length of a contraction's sums, or the number of attention's keys; else 0
    operations: int  # the multiplications and additions of those two; else 0
    start: float
    seconds: float
    arithmetic: str = ""  # the instruction that does the operations, as a key of `Peaks.arithmetic`
    bytes: int = 0  # of its operands and its result, each counted once
    weight_bytes: int = 0  # the constants among those
    divisions: tuple[Division, ...] = ()


class Invocation(NamedTuple):
    """One run of a partition."""

    start: float
    end: float
    kernels: Callable[[], list[KernelRun]]


Timeline: TypeAlias = list[Invocation]
