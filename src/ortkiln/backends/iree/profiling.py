"""Times each kernel of a program from inside it.

IREE's Python runtime gives no times for dispatches, and waiting for each from the host would cost more than a small
kernel does. So a profiled program dispatches a tiny kernel before and after each of its own, which appends the
processor's clock to a log. The log lies behind the status, in the same buffer.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ortkiln.backends.iree.kernels.kernel import STATUS, Kernel
from ortkiln.backends.iree.lower.commands import Commands, Place
from ortkiln.backends.iree.lower.cpu_library import CpuLibrary
from ortkiln.backends.iree.lower.library import Library
from ortkiln.backends.iree.lower.work import products
from ortkiln.backends.iree.sizes import Sizes
from ortkiln.backends.timeline import Invocation, KernelRun, Timeline
from ortkiln.fusions.names import kernel_kind
from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import I64, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.source import Array
from ortkiln.targets import Target

# A record is the clock, a node's number from 1 (0 for a reading that ends no kernel), depth, operations and axes.
_AXES = 8
_RECORD = 4 + _AXES
_CAPACITY = 2**19  # records in one run; the pages of the unused ones are never touched
_COUNT = 2  # the position of the number of records, in the first record's place
_IDLE_READINGS = 8  # back to back, so that even a program of one kernel shows what a reading costs


def _clock_kernel(target: Target) -> Kernel:
    k = Kernel(target, ())
    code, log = k.code, k.buffer(STATUS, I64)
    # On RISC-V, only the kernel of the operating system may read the cycle counter.
    counter = "readsteadycounter" if target.architecture == "riscv64" else "readcyclecounter"
    ticks = code.effect(f'llvm.call_intrinsic "llvm.{counter}"() : () -> i64')
    count = log.load(_COUNT) + 1
    log.store(count, _COUNT)
    start = code.apply("min", count, _CAPACITY + 1) * _RECORD  # what does not fit goes to a spare record
    for position, value in enumerate([ticks, *(k.argument(k.symbol().dim) for _ in range(_RECORD - 1))]):
        log.store(value, start + position)
    return k


class Stopwatch:
    """The host program's part: dispatches the readings of the clock."""

    def __init__(self, g: Graph, library: CpuLibrary, commands: Commands, size: Sizes, status: Place) -> None:
        self._numbers = {node: number for number, node in enumerate(g.main.walk(), 1)}
        self._name = library.add("clock", _clock_kernel(library.target))
        self._commands, self._size, self._status = commands, size, status
        for _ in range(_IDLE_READINGS):
            self._read()

    @contextmanager
    def timing(self, node: Tensor) -> Iterator[None]:
        self._read()
        yield
        leading = node.shape[: max(node.rank - _AXES + 1, 0)]
        shape = (dims.product(leading), *node.shape[len(leading) :]) if leading else node.shape
        self._read(self._numbers[node], *products(node), *shape)

    def _read(self, *fields: Dim) -> None:
        values = [self._size(field) for field in (*fields, *[0] * (_RECORD - 1 - len(fields)))]
        entry = Library.load(self._status.buffer.code, self._name)
        self._commands.barrier()
        self._commands.dispatch(entry, self._size(1), values, [self._status], self._status)
        self._commands.barrier()


class Logbook:
    """The runtime's part: provides the log, and reads it after a run."""

    def __init__(self, g: Graph, timeline: Timeline) -> None:
        self._nodes = [(node.origin, kernel_kind(node), min(node.rank, _AXES)) for node in g.main.walk()]
        self._timeline = timeline

    @staticmethod
    def new_status() -> Array:
        return np.zeros((_CAPACITY + 2) * _RECORD, np.int64).view(np.int32)

    @contextmanager
    def recording(self, status: Array) -> Iterator[None]:
        log = status.view(np.int64)
        log[_COUNT] = 0
        start = time.perf_counter()
        yield
        end, count = time.perf_counter(), int(log[_COUNT])
        records = log.reshape(-1, _RECORD)[1 : 1 + min(count, _CAPACITY)].copy()
        last_tick = int(log[min(count, _CAPACITY + 1) * _RECORD])
        # Decoding waits until it is asked for, so that it adds nothing to the time of the run.
        self._timeline.append(Invocation(start, end, last_tick, count <= _CAPACITY, lambda: self._decode(records)))

    def _decode(self, records: Array) -> list[KernelRun]:
        ticks, numbers = records[:, 0], records[:, 1]
        overhead = int(np.median(np.diff(ticks)[numbers[1:] == 0]))
        runs = []
        for position in np.flatnonzero(numbers):
            end, number, depth, operations, *shape = records[position].tolist()
            origin, kind, rank = self._nodes[number - 1]
            start = int(ticks[position - 1])
            length = max(end - start - overhead, 0)
            runs.append(KernelRun((self, number), origin, kind, tuple(shape[:rank]), depth, operations, start, length))
        return runs
