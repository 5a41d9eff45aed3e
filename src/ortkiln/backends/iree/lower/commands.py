"""Records dispatches and copies into IREE command buffers, with barriers only where they depend on each other."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ortkiln.backends.iree.mlir import Code, Value
from ortkiln.graph.core import I32

BUFFER, LIST = "!hal.buffer", "!util.list<!hal.buffer>"
_COMMANDS, _FENCE = "!hal.command_buffer", "!hal.fence"


def reserve_function(memory_type: str, usage: str, spare_divisor: int) -> str:
    """`@reserve` gives a slot's buffer, after replacing it if it is too small.

    The caller keeps the slots between runs, so a run allocates nothing once the sizes have been seen. Commands that
    use a replaced buffer keep it alive, so a new one has a part to spare, which saves replacing it for a padded copy.
    """
    # The size is no index, because IREE merges two parameters of one type when some call passes one value for both.
    return f"""
util.func private @reserve(%slots: {LIST}, %slot: index, %size: i64) -> {BUFFER}
    attributes {{inlining_policy = #util.inline.never}} {{
  %zero = arith.constant 0 : index
  %bytes = arith.index_cast %size : i64 to index
  %old = util.list.get %slots[%slot] : {LIST}
  %null = util.null : {BUFFER}
  %missing = util.cmp.eq %old, %null : {BUFFER}
  cf.cond_br %missing, ^allocate, ^measure
^measure:
  %length = hal.buffer.length<%old : {BUFFER}> : index
  %small = arith.cmpi ult, %length, %bytes : index
  cf.cond_br %small, ^allocate, ^keep
^keep:
  util.return %old : {BUFFER}
^allocate:
  %device = hal.devices.get %zero : !hal.device
  %allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator
  %divisor = arith.constant {spare_divisor} : index
  %spare = arith.divui %bytes, %divisor : index
  %room = arith.addi %bytes, %spare : index
  %any = arith.constant -1 : i64
  %type = hal.memory_type<"{memory_type}"> : i32
  %usage = hal.buffer_usage<"{usage}"> : i32
  %new = hal.allocator.allocate<%allocator : !hal.allocator> affinity(%any) type(%type) usage(%usage)
      : {BUFFER}{{%room}}
  util.list.set %slots[%slot], %new : {LIST}
  util.return %new : {BUFFER}
}}"""


class Place(NamedTuple):
    """A buffer, and a name for its memory that tells which commands conflict."""

    buffer: Value
    memory: Hashable


class Commands:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._device = code.pure(f"hal.devices.get {code.index(0)} : !hal.device", opaque="!hal.device")
        self._any_queue = code.constant(-1)
        self._read: set[Hashable] = set()
        self._written: set[Hashable] = set()
        self._held: Callable[[bool], None] | None = None  # records the latest dispatch, once its successor is known
        self.current = self._begin()

    def _begin(self) -> Value:
        options = f'mode(OneShot) categories("Transfer|Dispatch") affinity({self._any_queue})'
        text = f"hal.command_buffer.create device({self._device} : !hal.device) {options} : {_COMMANDS}"
        return self._code.effect(text, opaque=_COMMANDS)

    def _record(self, op: str, rest: str = "") -> None:
        self._code.emit(f"hal.command_buffer.{op}<{self.current} : {_COMMANDS}> {rest}")

    def barrier(self) -> None:
        self._record_held(is_last=True)
        if self._written:
            stages = 'source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer")'
            self._record("execution_barrier", f'{stages} flags("None")')
        self._read, self._written = set(), set()

    def _order(self, reads: Sequence[Place], writes: Sequence[Place]) -> None:
        read, written = {place.memory for place in reads}, {place.memory for place in writes}
        if not self._written.isdisjoint(read | written) or not self._read.isdisjoint(written):
            self.barrier()
        self._record_held(is_last=False)
        self._read |= read
        self._written |= written

    def dispatch(
        self,
        entry: tuple[Value, Value],
        groups: Value,
        sizes: Sequence[Value],
        places: Sequence[Place],
        *written: Place,
        spare_groups: Value | None = None,
    ) -> None:
        """It gets the spare workgroups if a barrier follows it."""
        self._order(places, written)

        def record(is_last: bool) -> None:
            count = groups + spare_groups if is_last and spare_groups else groups
            self._record_dispatch(entry, (count, 1, 1), sizes, places)

        self._held = record

    def _record_dispatch(
        self, entry: tuple[Value, Value], grid: Sequence[Value | int], sizes: Sequence[Value], places: Sequence[Place]
    ) -> None:
        code, (executable, function) = self._code, entry
        constants = f"constants([{', '.join(map(str, self._words(sizes)))}]) " if sizes else ""
        bindings = ", ".join(f"({place.buffer} : {BUFFER})[{code.index(0)}, {code.index(-1)}]" for place in places)
        counts = ", ".join(str(code.index(count)) for count in grid)
        target = f"target({executable} : !hal.executable)[{function}]"
        self._record("dispatch", f'{target} workgroups([{counts}]) {constants}bindings([{bindings}]) flags("None")')

    def _record_held(self, *, is_last: bool) -> None:
        held, self._held = self._held, None
        if held:
            held(is_last)

    def write(self, numbers: Sequence[Value], target: Place) -> None:
        """Puts a table of sizes at the start of a buffer."""
        code = self._code
        self._order([], [target])
        for position, word in enumerate(self._words(numbers)):
            span = f"[{code.index(4 * position)}, {code.index(4)}]"
            self._record("fill_buffer", f'target({target.buffer} : {BUFFER}){span} pattern({word} : i32) flags("None")')

    def _words(self, numbers: Sequence[Value]) -> list[Value]:
        """Sizes as kernels take them."""
        return [self._code.cast(half, I32) for number in numbers for half in (number, number >> 32)]

    def copy(self, source: Place, target: Place, length: Value, offset: Value | int = 0) -> None:
        code = self._code
        self._order([source], [target])

        def record() -> None:
            self._record(
                "copy_buffer",
                f"source({source.buffer} : {BUFFER})[{code.index(0)}] target({target.buffer} : {BUFFER})"
                f'[{code.index(offset)}] length({code.index(length)}) flags("None")',
            )

        code.branch(length > 0, record)

    def submit(self) -> None:
        """Runs what has been recorded, and waits for it."""
        code, device = self._code, f"{self._device} : !hal.device"
        self._record_held(is_last=False)
        self._record("finalize")
        nothing = code.pure(f"util.null : {_FENCE}", opaque=_FENCE)
        done = code.effect(f'hal.fence.create device({device}) flags("None") : {_FENCE}', opaque=_FENCE)
        code.emit(
            f"hal.device.queue.execute<{device}> affinity({self._any_queue}) wait({nothing}) signal({done}) "
            f'commands({self.current}) flags("None")'
        )
        status = code.effect(
            f'hal.fence.await until([{done}]) timeout_millis({code.constant(-1, I32)}) flags("None") : i32'
        )
        code.emit(f'util.status.check_ok {status}, "a kernel failed"')
        self._read, self._written = set(), set()

    def flush(self) -> None:
        self.submit()
        self.current = self._begin()
