"""The host program for a GPU. The host cannot read the device's memory, and workgroups form a grid.

In place of the number of threads, its last argument is the most iterations that the device allows a thread.
"""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.backends.interface import Program
from ortkiln.backends.iree.gpu.convention import FEWEST_ITERATIONS, MOST_ELEMENTS, SIZES_OFFSET, TOO_LARGE, TOO_LONG
from ortkiln.backends.iree.gpu.library import GpuLibrary
from ortkiln.backends.iree.gpu.targets import MOST_WORKGROUPS
from ortkiln.backends.iree.lower.commands import Commands, Place, reserve_function
from ortkiln.backends.iree.lower.host import Host
from ortkiln.backends.iree.lower.library import Dispatch, Library
from ortkiln.backends.iree.lower.schedule import Schedule
from ortkiln.backends.iree.mlir import Value
from ortkiln.backends.iree.sizes import THREADS
from ortkiln.graph import dims
from ortkiln.graph.core import I32, Tensor
from ortkiln.graph.dims import Dim

RESERVE = reserve_function("DeviceLocal", "Transfer|DispatchStorage", spare_divisor=8)
# IREE's Metal driver has 128 KiB for the bindings of all queued kernels.
_METAL_ITERATIONS_PER_SUBMISSION = 16


class _GpuCommands(Commands):
    def _words(self, numbers: Sequence[Value]) -> list[Value]:
        return [self._code.cast(number, I32) for number in numbers]

    def dispatch(
        self,
        entry: tuple[Value, Value],
        groups: Value,
        sizes: Sequence[Value],
        places: Sequence[Place],
        *written: Place,
        spare_groups: Value | None = None,
    ) -> None:
        """Lays the workgroups out in rows, as `Kernel.launch` expects them."""
        rows = groups / MOST_WORKGROUPS + 1
        self.dispatch_grid(entry, ((groups + rows - 1) / rows, rows, self._code.constant(1)), sizes, places, written)

    def dispatch_grid(
        self,
        entry: tuple[Value, Value],
        grid: Sequence[Value],
        sizes: Sequence[Value],
        places: Sequence[Place],
        written: Sequence[Place],
    ) -> None:
        """CUDA and HIP refuse an empty grid."""
        self._order(places, written)
        self._code.branch(grid[0] * grid[1] * grid[2] > 0, lambda: self._record_dispatch(entry, grid, sizes, places))


class GpuHost(Host):
    _commands: _GpuCommands
    _library: GpuLibrary

    def __init__(self, program: Program, schedule: Schedule, library: GpuLibrary) -> None:
        super().__init__(program, schedule, library, _GpuCommands)
        if library.target.driver == "metal":
            self._iterations_per_submission = _METAL_ITERATIONS_PER_SUBMISSION

    def _fetch(self, place: Place, length: int) -> tuple[Value, int]:
        self._commands.copy(place, self._status, self._size(length), SIZES_OFFSET)
        self._commands.flush()
        return self._status.buffer, SIZES_OFFSET

    def _reserve(self, slot: int, size: Value) -> Place:
        """Vulkan binds no empty buffer, and may check bounds by whole words."""
        return super()._reserve(slot, (size | 15) + 1)

    def _compute(self, node: Tensor) -> None:
        for tensor in (node, *self._schedule.reads(node)):
            self._limit(tensor.size, self._library.target.most_elements(tensor.dtype))
        super()._compute(node)

    def _dispatches(self, node: Tensor) -> list[Dispatch]:
        calls = super()._dispatches(node)
        for call in calls:
            for count in call.counts:
                self._limit(count, MOST_ELEMENTS)
            if dims.bounds(call.iterations)[1] > FEWEST_ITERATIONS:
                iterations = dims.select(dims.less(0, call.groups), call.iterations, 0)
                self._assert(self._size(iterations) <= self._code.known[THREADS], TOO_LONG)
        return calls

    def _dispatch_extern(self, node: Tensor, places: Sequence[Place], written: Sequence[Place]) -> None:
        call = node.attrs["call"]
        entry = Library.load(self._code, self._library.code_objects.add(call, len(node.args)))
        grid, constants = ([self._size(size) for size in sizes] for sizes in (call.workgroup_count, call.constants))
        self._commands.dispatch_grid(entry, grid, constants, places, written)

    def _limit(self, size: Dim, most: int) -> None:
        if dims.bounds(size)[1] > most:
            self._assert(self._size(size) <= most, TOO_LARGE)

    def _assert(self, condition: Value, message: str) -> None:
        if (text := f'cf.assert {condition}, "{message}"') not in self._code.known:
            self._code.known[text] = True
            self._code.emit(text)
