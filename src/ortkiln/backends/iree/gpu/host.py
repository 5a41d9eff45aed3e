"""The host program for a GPU. It is the CPU's, for memory that the host cannot read and for a grid of workgroups.

In place of the number of threads, its last argument is the most iterations that the device allows a thread.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ortkiln.backends.interface import Program
from ortkiln.backends.iree.gpu.convention import FEWEST_ITERATIONS, MOST_ELEMENTS, SIZES_OFFSET, TOO_LARGE, TOO_LONG
from ortkiln.backends.iree.gpu.library import GpuLibrary
from ortkiln.backends.iree.gpu.targets import MOST_WORKGROUPS, GpuTarget
from ortkiln.backends.iree.lower.commands import BUFFER, LIST, Commands, Place
from ortkiln.backends.iree.lower.host import Host
from ortkiln.backends.iree.lower.schedule import Schedule
from ortkiln.backends.iree.mlir import Value
from ortkiln.backends.iree.sizes import THREADS
from ortkiln.graph import dims
from ortkiln.graph.core import I32, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.indexing import underlying

# Gives a slot's buffer in the device's own memory. One that is too small is replaced, with an eighth to spare.
RESERVE = f"""
util.func private @reserve(%slots: {LIST}, %slot: index, %size: i64) -> {BUFFER}
    attributes {{inlining_policy = #util.inline.never}} {{
  %held = util.list.get %slots[%slot] : {LIST}
  %nothing = util.null : {BUFFER}
  %is_new = util.cmp.eq %held, %nothing : {BUFFER}
  %any = arith.constant -1 : i64
  %room = scf.if %is_new -> i64 {{ scf.yield %any : i64 }} else {{
    %length = hal.buffer.length<%held : {BUFFER}> : index
    %wide = arith.index_cast %length : index to i64
    scf.yield %wide : i64
  }}
  %fits = arith.cmpi sle, %size, %room : i64
  %buffer = scf.if %fits -> {BUFFER} {{ scf.yield %held : {BUFFER} }} else {{
    %first = arith.constant 0 : index
    %device = hal.devices.get %first : !hal.device
    %allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator
    %local = hal.memory_type<"DeviceLocal"> : i32
    %uses = hal.buffer_usage<"Transfer|DispatchStorage"> : i32
    %wanted = arith.index_cast %size : i64 to index
    %bytes = affine.apply affine_map<()[n] -> ((n + n floordiv 8) floordiv 16 * 16 + 16)>()[%wanted]
    %made = hal.allocator.allocate<%allocator : !hal.allocator> affinity(%any) type(%local) usage(%uses)
        : {BUFFER}{{%bytes}}
    util.list.set %slots[%slot], %made : {LIST}
    scf.yield %made : {BUFFER}
  }}
  util.return %buffer : {BUFFER}
}}"""


class _GpuCommands(Commands):
    def _halves(self, numbers: Sequence[Value]) -> list[Value]:
        """Kernels take only the lower ones."""
        return [self._code.cast(number, I32) for number in numbers]

    def dispatch(
        self,
        entry: tuple[Value, Value],
        groups: Value,
        sizes: Sequence[Value],
        places: Sequence[Place],
        *written: Place,
        spare_groups: Value | None = None,
        counts: Sequence[Value] = (),
    ) -> None:
        """`counts` are the workgroups along each axis, if the kernel has a grid of its own."""
        code, (executable, function) = self._code, entry
        self._order(places, written)

        def spread() -> Sequence[Value | int]:
            rows = (groups + (MOST_WORKGROUPS - 1)) / MOST_WORKGROUPS
            return (groups + rows - 1) / rows, rows, 1

        def record() -> None:
            grid = ", ".join(str(code.index(count)) for count in counts or spread())
            constants = f"constants([{', '.join(map(str, self._halves(sizes)))}]) " if sizes else ""
            whole = f"[{code.index(0)}, {code.index(-1)}]"
            bindings = ", ".join(f"({place.buffer} : {BUFFER}){whole}" for place in places)
            target = f"target({executable} : !hal.executable)[{function}]"
            self._record("dispatch", f'{target} workgroups([{grid}]) {constants}bindings([{bindings}]) flags("None")')

        code.branch(groups > 0, record)  # CUDA and HIP refuse an empty grid


class GpuHost(Host):
    _commands: _GpuCommands
    _library: GpuLibrary

    def __init__(self, program: Program, schedule: Schedule, library: GpuLibrary, target: GpuTarget) -> None:
        super().__init__(replace(program, timeline=None), schedule, library)
        self._demands, self._target = library.demands, target
        # All that has been written so far is the start of the CPU's commands.
        self._code.lines.clear()
        self._code.known.clear()
        self._commands = _GpuCommands(self._code)

    def _node(self, node: Tensor) -> None:
        if node.op != "read":
            super()._node(node)
            return
        code, symbols = self._code, node.attrs["symbols"]
        self._commands.copy(
            self._place(underlying(node.args[0])), self._status, self._size(8 * len(symbols)), SIZES_OFFSET
        )
        self._commands.flush()
        for position, atom in enumerate(symbols):
            offset = code.index(SIZES_OFFSET + 8 * position)
            code.known[atom] = code.effect(f"hal.buffer.load<{self._status.buffer} : {BUFFER}>[{offset}] : i64")

    def _compute(self, node: Tensor) -> None:
        """Nothing that is recorded runs before the assertions after it have passed."""
        for tensor in (node, *self._schedule.reads(node)):
            self._limit(tensor.size, self._target.most_elements(tensor.dtype))
        super()._compute(node)
        for demand in self._demands.get(node, ()):
            for count in demand.counts:
                self._limit(count, MOST_ELEMENTS)
            if dims.bounds(demand.iterations)[1] > FEWEST_ITERATIONS:
                iterations = dims.select(dims.less(0, demand.groups), demand.iterations, 0)
                self._assert(self._size(iterations) <= self._code.known[THREADS], TOO_LONG)

    def _dispatch_extern(self, node: Tensor, places: Sequence[Place], written: Sequence[Place]) -> None:
        call = node.attrs["call"]
        entry = GpuLibrary.load(self._code, self._library.code_objects.add(call, len(node.args)))
        x, y, z = map(self._size, call.workgroup_count)
        constants = [self._size(constant) for constant in call.constants]
        self._commands.dispatch(entry, x * y * z, constants, places, *written, counts=(x, y, z))

    def _limit(self, size: Dim, most: int) -> None:
        if dims.bounds(size)[1] > most:
            self._assert(self._size(size) <= most, TOO_LARGE)

    def _assert(self, condition: Value, message: str) -> None:
        if (text := f'cf.assert {condition}, "{message}"') not in self._code.known:
            self._code.known[text] = True
            self._code.emit(text)
