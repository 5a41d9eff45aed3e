"""Prints the operations on IREE's command buffers, and what loads kernels and allocates slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.iree.convention import LAP_BEGINS, LAP_ENDS, REPLAY, SIZES_OFFSET, STATUS_NODE
from ortkiln.graph.core import BOOL, I32

BUFFER, LIST = "!hal.buffer", "!util.list<!hal.buffer>"
_COMMANDS, _FENCE = "!hal.command_buffer", "!hal.fence"
_HAS_GROWN = "@has_grown : i32"  # whether a slot was replaced since `Commands.recording` last looked


def reserve_function(memory_type: str, usage: str) -> str:
    """`@reserve` replaces a slot's buffer if it is too small, by one with `size >> shift` bytes to spare.

    The caller keeps the slots between runs, so a run allocates nothing once the sizes have been seen. Commands that
    use a replaced buffer keep it alive.
    """
    # The types differ, because IREE merges two parameters of one type when some call passes one value for both.
    return f"""
util.global private mutable @has_grown = 0 : i32
util.func private @reserve(%slots: {LIST}, %slot: index, %size: i64, %shift: i32)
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
  util.return
^allocate:
  %device = hal.devices.get %zero : !hal.device
  %allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator
  %wide = arith.extui %shift : i32 to i64
  %spare = arith.shrui %size, %wide : i64
  %sum = arith.addi %size, %spare : i64
  %room = arith.index_cast %sum : i64 to index
  %any = arith.constant -1 : i64
  %type = hal.memory_type<"{memory_type}"> : i32
  %usage = hal.buffer_usage<"{usage}"> : i32
  %new = hal.allocator.allocate<%allocator : !hal.allocator> affinity(%any) type(%type) usage(%usage)
      : {BUFFER}{{%room}}
  util.list.set %slots[%slot], %new : {LIST}
  %true = arith.constant 1 : i32
  util.global.store %true, {_HAS_GROWN}
  util.return
}}"""


def replay_function() -> str:
    code = Code()
    given = Value(code, "%commands", I32, opaque=_COMMANDS)
    Commands(code, wide_sizes=False, reusable=True, current=given).execute()
    return "\n".join([f"util.func public @{REPLAY}({given}: {_COMMANDS}) {{", *code.lines, "util.return }"])


def lap_functions(*, reusable: bool) -> str:
    """`@note` and `@lap` do nothing unless the run is profiled. Calls compile faster than a branch for each node."""
    code = Code()
    given, profiled = Value(code, "%commands", I32, opaque=_COMMANDS), Value(code, "%profiled", BOOL)

    def lap() -> list[Value]:
        commands = Commands(code, wide_sizes=False, reusable=reusable, current=given)
        code.emit(f"hal.buffer.store<%status : {BUFFER}>[{code.index(STATUS_NODE * I32.itemsize)}] value(%node : i32)")
        tell_sink(code, LAP_BEGINS)
        commands.submit()
        tell_sink(code, LAP_ENDS)
        return [commands.begin()]

    [following] = code.branch(profiled, lap, lambda: [given])
    body = "\n".join(code.lines)
    return f"""
util.func private @note(%status: {BUFFER}, %profiled: i1, %offset: index, %size: i64)
    attributes {{inlining_policy = #util.inline.never}} {{
  scf.if %profiled {{ hal.buffer.store<%status : {BUFFER}>[%offset] value(%size : i64) }}
  util.return
}}
util.func private @lap(%commands: {_COMMANDS}, %status: {BUFFER}, %profiled: i1, %node: i32) -> {_COMMANDS}
    attributes {{inlining_policy = #util.inline.never}} {{
{body}
  util.return {following} : {_COMMANDS}
}}"""


def tell_sink(code: Code, message: str) -> None:
    code.emit(f'"hal.buffer_view.trace"() {{key = "{message}"}} : () -> ()')


def loader(executable: str, variant: str, symbols: Mapping[str, str]) -> list[str]:
    """The lines that load an executable's kernels for `Commands.dispatch`. `symbols` has each one's export by name."""
    lines = [
        *(f"util.global private @{name}_executable : !hal.executable" for name in symbols),
        *(f"util.global private @{name}_function : i64" for name in symbols),
        "util.initializer {",
        "%zero = arith.constant 0 : index",
        "%any = arith.constant -1 : i64",
        "%device = hal.devices.get %zero : !hal.device",
        f"%loaded = hal.executable.create device(%device : !hal.device) affinity(%any) "
        f"target(@{executable}::@{variant}) : !hal.executable",
    ]
    for name, symbol in symbols.items():
        lines += [
            f"%{name} = hal.executable.lookup.function target(%loaded : !hal.executable) "
            f"function(@{executable}::@{variant}::@{symbol}) : i64",
            f"util.global.store %loaded, @{name}_executable : !hal.executable",
            f"util.global.store %{name}, @{name}_function : i64",
        ]
    return [*lines, "util.return }"]


class Commands:
    def __init__(self, code: Code, *, wide_sizes: bool, reusable: bool, current: Value | None = None) -> None:
        self._code, self._wide_sizes, self._reusable = code, wide_sizes, reusable
        self._device = code.pure(f"hal.devices.get {code.index(0)} : !hal.device", opaque="!hal.device")
        self._any_queue = code.constant(-1)
        self.current = self.begin() if current is None else current

    def begin(self) -> Value:
        mode = '"None"' if self._reusable else "OneShot"
        options = f'mode({mode}) categories("Transfer|Dispatch") affinity({self._any_queue})'
        text = f"hal.command_buffer.create device({self._device} : !hal.device) {options} : {_COMMANDS}"
        return self._code.effect(text, opaque=_COMMANDS)

    def _record(self, op: str, rest: str = "") -> None:
        self._code.emit(f"hal.command_buffer.{op}<{self.current} : {_COMMANDS}> {rest}")

    def _words(self, sizes: Sequence[Value]) -> list[Value]:
        parts = [part for size in sizes for part in (size, size >> 32)] if self._wide_sizes else sizes
        return [self._code.cast(part, I32) for part in parts]

    def barrier(self) -> None:
        stages = 'source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer")'
        self._record("execution_barrier", f'{stages} flags("None")')

    def dispatch(self, kernel: str, grid: Sequence[Value], sizes: Sequence[Value], buffers: Sequence[Value]) -> None:
        code = self._code
        executable = code.pure(f"util.global.load immutable @{kernel}_executable : !hal.executable")
        function = code.pure(f"util.global.load immutable @{kernel}_function : i64")

        def record() -> None:
            constants = f"constants([{', '.join(map(str, self._words(sizes)))}]) " if sizes else ""
            bindings = ", ".join(f"({buffer} : {BUFFER})[{code.index(0)}, {code.index(-1)}]" for buffer in buffers)
            counts = ", ".join(str(code.index(count)) for count in grid)
            target = f"target({executable} : !hal.executable)[{function}]"
            self._record("dispatch", f'{target} workgroups([{counts}]) {constants}bindings([{bindings}]) flags("None")')

        code.branch(grid[0] * grid[1] * grid[2] > 0, record)  # CUDA and HIP refuse an empty grid.

    def fill(self, target: Value, sizes: Sequence[Value]) -> None:
        code = self._code
        for position, word in enumerate(self._words(sizes)):
            span = f"[{code.index(4 * position)}, {code.index(4)}]"
            self._record("fill_buffer", f'target({target} : {BUFFER}){span} pattern({word} : i32) flags("None")')

    def copy(self, source: Value, target: Value, length: Value, offset: Value) -> None:
        code = self._code

        def record() -> None:
            self._record(
                "copy_buffer",
                f"source({source} : {BUFFER})[{code.index(0)}] target({target} : {BUFFER})"
                f'[{code.index(offset)}] length({code.index(length)}) flags("None")',
            )

        code.branch(length > 0, record)

    def submit(self) -> None:
        """Runs what has been recorded, and waits for it."""
        self._record("finalize")
        self.execute()

    def execute(self) -> None:
        code, device = self._code, f"{self._device} : !hal.device"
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

    def recording(self) -> list[Value]:
        """The submitted commands, and whether a slot has grown."""
        has_grown = self._code.effect(f"util.global.load {_HAS_GROWN}", I32)
        self._code.emit(f"util.global.store {self._code.constant(0, I32)}, {_HAS_GROWN}")
        return [self.current, has_grown]

    def lap(self, status: Value, profiled: Value, node: int, sizes: Sequence[Value]) -> None:
        code = self._code
        for position, size in enumerate(sizes):
            operands = f"{status}, {profiled}, {code.index(SIZES_OFFSET + 8 * position)}, {size}"
            code.emit(f"util.call @note({operands}) : ({BUFFER}, i1, index, i64) -> ()")
        operands = f"{self.current}, {status}, {profiled}, {code.constant(node, I32)}"
        call = f"util.call @lap({operands}) : ({_COMMANDS}, {BUFFER}, i1, i32) -> {_COMMANDS}"
        self.current = code.effect(call, opaque=_COMMANDS)

    def flush(self) -> None:
        self.submit()
        self.current = self.begin()
