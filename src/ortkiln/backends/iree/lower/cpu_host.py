"""The host program for a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from ortkiln.backends.interface import Program
from ortkiln.backends.iree.lower.commands import Commands, Place, reserve_function
from ortkiln.backends.iree.lower.cpu_library import CpuLibrary
from ortkiln.backends.iree.lower.host import Host
from ortkiln.backends.iree.lower.library import Library
from ortkiln.backends.iree.lower.schedule import Schedule
from ortkiln.backends.iree.mlir import Value
from ortkiln.backends.iree.profiling import Stopwatch
from ortkiln.graph.core import Tensor

# Spare memory costs nothing until it is touched.
RESERVE = reserve_function("HostVisible|DeviceLocal", "Transfer|DispatchStorage|Mapping", spare_divisor=4)


class CpuHost(Host):
    _library: CpuLibrary

    def __init__(self, program: Program, schedule: Schedule, library: CpuLibrary) -> None:
        super().__init__(program, schedule, library, Commands)
        self._stopwatch: Stopwatch | None = None
        if program.timeline is not None:
            self._stopwatch = Stopwatch(program.graph, library, self._commands, self._size, self._status)

    def _fetch(self, place: Place, length: int) -> tuple[Value, int]:
        self._commands.flush()
        return place.buffer, 0

    def _run(self, node: Tensor) -> None:
        with self._stopwatch.timing(node) if self._stopwatch else nullcontext():
            super()._run(node)

    def _dispatch_extern(self, node: Tensor, places: Sequence[Place], written: Sequence[Place]) -> None:
        call = self._library.link(node)
        entry, sizes = Library.load(self._code, call.name), [self._size(size) for size in call.sizes]
        self._commands.dispatch(entry, self._size(call.groups), sizes, places, *written)
