"""Prints a step list as the function that IREE's virtual machine runs, at the level of IREE's HAL."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ortkiln.backends.codegen.mlir import Code, Value, names_of, types_of
from ortkiln.backends.codegen.sizes import Sizes
from ortkiln.backends.iree.commands import (
    BUFFER,
    LIST,
    Commands,
    lap_functions,
    replay_function,
    reserve_function,
    tell_sink,
)
from ortkiln.backends.iree.convention import (
    CHECK_FAILED,
    EMPTY_LAP,
    SIZES_OFFSET,
    STATUS_PROFILED,
    STATUS_SIGNALS,
    Notes,
    arrange_arguments,
)
from ortkiln.graph.core import BOOL, I32, I64
from ortkiln.graph.dims import Dim
from ortkiln.steps.records import (
    MOST_ITERATIONS,
    STATUS_BUFFER,
    THREADS,
    Barrier,
    Branch,
    Buffer,
    Check,
    Copy,
    Dispatch,
    Fill,
    Loop,
    Memory,
    Output,
    Read,
    Reserve,
    Step,
    StepList,
    Steps,
    walk,
)

_STEPS_PER_BLOCK = 3072  # the allocator of registers also slows with the number of blocks
_ITERATIONS_PER_SUBMISSION = 256  # bounds the memory of a long loop's commands; a power of two
_EMPTY_LAPS = 3  # the first can find the driver asleep


@dataclass(frozen=True)
class HostStyle:
    """What differs between devices."""

    memory_type: str  # of the slots, as IREE spells it
    usage: str
    wide_sizes: bool  # whether a kernel takes a size in two words, or in one
    # If the driver has room for only so many kernels at once. It then gets commands only when they are submitted.
    most_queued: int | None = None
    keeps_commands: bool = False  # whether the caller may keep a run's commands, to submit them again

    def can_replay(self, steps: StepList) -> bool:
        """Reads and loops submit on the way, and their commands may follow the data."""
        return self.keeps_commands and not any(isinstance(step, Read | Loop) for step in walk(steps.steps))

    def is_reusable(self, steps: StepList) -> bool:
        """Metal defers only commands that could be submitted twice."""
        return self.most_queued is not None or self.can_replay(steps)


def print_host_program(steps: StepList, style: HostStyle, notes: Notes | None = None) -> str:
    """The function `main`, and what it calls. With `notes`, it can time its nodes."""
    laps = [lap_functions(reusable=style.is_reusable(steps))] if notes else []
    replay = [replay_function()] if style.can_replay(steps) else []
    main = _Printer(steps, style, notes or {}).text()
    return "\n".join([reserve_function(style.memory_type, style.usage), *laps, *replay, main])


class _Printer:
    def __init__(self, steps: StepList, style: HostStyle, notes: Notes) -> None:
        self._list, self._style, self._notes = steps, style, notes
        self._last_calls = {step.node: step for step in walk(steps.steps) if isinstance(step, Dispatch)}
        code = self._code = Code()
        self._size, guard = Sizes(code), steps.guard

        def argument(opaque: str = "") -> Value:
            return Value(code, code.fresh_name(), I64, opaque=opaque)

        self._lists = {Memory.WEIGHT: argument(LIST), Memory.SLOT: argument(LIST)}
        tensors = [Buffer(Memory.INPUT, at) for at in range(len(guard.input_shapes))]
        tensors += [Buffer(Memory.OUTPUT, at) for at in guard.in_place]
        self._given = {buffer: argument(BUFFER) for buffer in (STATUS_BUFFER, *tensors)}
        code.known.update({atom: argument() for atom in (*guard.symbols, THREADS, MOST_ITERATIONS)})
        self._arguments = arrange_arguments(
            weights=self._lists[Memory.WEIGHT],
            slots=self._lists[Memory.SLOT],
            status=self._given[STATUS_BUFFER],
            tensors=[self._given[buffer] for buffer in tensors],
            sizes=[code.known[atom] for atom in guard.symbols],
            threads=code.known[THREADS],
            most_iterations=code.known[MOST_ITERATIONS],
        )
        self._commands = Commands(code, wide_sizes=style.wide_sizes, reusable=style.is_reusable(steps))
        self._queued = 0  # at most so many kernels have been recorded since the last submission
        self._profiled = self._is_set(STATUS_PROFILED) if notes else None
        self._returned: list[Value] = []

    def text(self) -> str:
        code = self._code
        code.emit(f"util.list.resize {self._lists[Memory.SLOT]}, {code.index(self._list.slots)} : {LIST}")
        for source, target, is_bound in self._list.updates:
            same = self._same(self._given[Buffer(Memory.INPUT, source)], self._given[Buffer(Memory.OUTPUT, target)])
            code.known[is_bound] = code.cast(same, I64)
        if self._profiled is not None:
            for _ in range(_EMPTY_LAPS):
                self._commands.lap(self._given[STATUS_BUFFER], self._profiled, EMPTY_LAP, [])
        self._steps(self._list.steps)
        self._commands.submit()
        if self._style.can_replay(self._list):
            self._returned += self._commands.recording()

        arguments = ", ".join(f"{value}: {value.type}" for value in self._arguments)
        types = types_of(self._returned)
        end = f"util.return {names_of(self._returned)}{' : ' if types else ''}{types} }}"
        return "\n".join([f"util.func public @main({arguments}) -> ({types}) {{", *code.lines, end])

    def _buffer(self, buffer: Buffer) -> Value:
        """Weights and slots are looked up at each use, which keeps the machine's registers few."""
        if buffer.memory not in self._lists:
            return self._given[buffer]
        return self._code.effect(f"util.list.get {self._entry(buffer)} : {LIST}", opaque=BUFFER)

    def _entry(self, buffer: Buffer) -> str:
        return f"{self._lists[buffer.memory]}[{self._code.index(buffer.number)}]"

    def _same(self, a: Value, b: Value) -> Value:
        return self._code.effect(f"util.cmp.eq {a}, {b} : {BUFFER}", BOOL)

    def _sizes(self, sizes: Sequence[Dim]) -> list[Value]:
        return [self._size(size) for size in sizes]

    def _steps(self, steps: Steps) -> None:
        for number, step in enumerate(steps, 1):
            if number % _STEPS_PER_BLOCK == 0:  # IREE allocates registers in time quadratic in a block's length.
                self._end_basic_block()
            self._step(step)

    def _end_basic_block(self) -> None:
        """By a check that never fails."""
        code = self._code
        code.emit(f'cf.assert {code.known[THREADS] > -len(code.lines)}, "unreachable {len(code.lines)}"')

    def _step(self, step: Step) -> None:
        code, commands = self._code, self._commands
        match step:
            case Reserve():
                self._reserve(step)
            case Dispatch():
                if self._queued == self._style.most_queued:
                    self._flush()
                self._queued += 1
                buffers = [self._buffer(buffer) for buffer in step.buffers]
                commands.dispatch(step.kernel, self._sizes(step.grid), self._sizes(step.sizes), buffers)
                if self._profiled is not None and step is self._last_calls[step.node]:
                    dynamic = self._sizes([size for size in self._notes[step.node] if not isinstance(size, int)])
                    commands.lap(self._given[STATUS_BUFFER], self._profiled, step.node, dynamic)
            case Copy():
                source, target = self._buffer(step.source), self._buffer(step.target)
                commands.copy(source, target, *self._sizes([step.length, step.offset]))
            case Fill():
                commands.fill(self._buffer(step.target), self._sizes(step.sizes))
            case Read():
                self._read(step)
            case Check():
                if step not in code.known:
                    code.known[step] = True
                    code.emit(f'cf.assert {self._size.holds(step.condition)}, "{CHECK_FAILED} {step.failure}"')
            case Barrier():
                commands.barrier()
            case Branch():
                self._branch(step)
            case Loop():
                self._loop(step)
            case Output():
                self._returned += [self._buffer(step.source), *self._sizes(step.shape)]

    def _flush(self) -> None:
        self._commands.flush()
        self._queued = 0

    def _reserve(self, step: Reserve) -> None:
        code, slots = self._code, self._lists[Memory.SLOT]
        # Vulkan binds no empty buffer, and may check bounds by whole words.
        length = (self._size(step.length) | 15) + 1
        old = self._buffer(step.slot) if step.keep != 0 else None
        operands = f"{slots}, {code.index(step.slot.number)}, {length}, {code.constant(0 if old else 3, I32)}"
        code.emit(f"util.call @reserve({operands}) : ({LIST}, index, i64, i32) -> ()")
        if old:
            new = self._buffer(step.slot)
            self._commands.copy(old, new, code.where(self._same(old, new), 0, self._size(step.keep)), code.constant(0))

    def _read(self, step: Read) -> None:
        """The host cannot reach a GPU's memory, so the numbers travel through the status."""
        code, status = self._code, self._given[STATUS_BUFFER]
        self._commands.barrier()
        self._commands.copy(self._buffer(step.source), status, *self._sizes([8 * len(step.symbols), SIZES_OFFSET]))
        self._flush()
        for position, atom in enumerate(step.symbols):
            offset = code.index(SIZES_OFFSET + 8 * position)
            code.known[atom] = code.effect(f"hal.buffer.load<{status} : {BUFFER}>[{offset}] : i64")

    def _branch(self, step: Branch) -> None:
        commands, before = self._commands, (self._commands.current, self._queued)
        queued = []

        def arm(number: int) -> list[Value]:
            commands.current, self._queued = before
            self._steps(step.bodies[number])
            queued.append(self._queued)
            # IREE would merge the ends of arms that are alike, and can garble the many arguments of such a block.
            self._end_basic_block()
            return [commands.current, *(self._size(size.values[number]) for size in step.exports)]

        commands.current, *sizes = self._code.branch(self._size.holds(step.condition), lambda: arm(0), lambda: arm(1))
        self._code.known.update({size.symbol: value for size, value in zip(step.exports, sizes, strict=True)})
        self._queued = max(queued)

    def _pace(self, body: Steps) -> tuple[int, int]:
        """After how many iterations a loop submits, and how many kernels it can have queued between two of them."""
        if self._style.most_queued is None:
            return _ITERATIONS_PER_SUBMISSION, 0
        if any(isinstance(step, Loop) for step in walk(body)):
            return 1, 0
        kernels = sum(isinstance(step, Dispatch) for step in walk(body))
        fitting = min(max(self._style.most_queued // max(kernels, 1), 1), _ITERATIONS_PER_SUBMISSION)
        iterations = 1 << fitting.bit_length() - 1
        return iterations, (iterations - 1) * kernels

    def _loop(self, step: Loop) -> None:
        code, commands, trips = self._code, self._commands, self._size(step.trips)
        if self._style.most_queued and self._queued:
            self._flush()
        iterations, queued = self._pace(step.bodies[0])
        self._queued = queued

        def flush() -> list[Value]:
            commands.flush()
            self._let_signals_in()
            return [commands.current]

        def iteration(current: Value, index: Value, proceed: Value, *sizes: Value) -> list[Value]:
            commands.current, code.known[step.index] = current, index
            code.known.update({size.inner: value for size, value in zip(step.varying, sizes, strict=True)})
            self._steps(step.bodies[0])
            for pair in step.swaps:
                for slot, buffer in zip(pair[::-1], [self._buffer(slot) for slot in pair], strict=True):
                    code.emit(f"util.list.set {self._entry(slot)}, {buffer} : {LIST}")
            recorded, due = commands.current, code.equal((index + 1) & (iterations - 1), 0)
            [current] = code.branch(due, flush, lambda: [recorded])
            return [current, index + 1, *self._sizes([step.proceed, *(size.following for size in step.varying)])]

        start = [commands.current, *self._sizes([0, step.enter, *(size.first for size in step.varying)])]
        commands.current, code.known[step.count], _, *sizes = code.repeat(
            lambda current, index, proceed, *sizes: (index < trips) & (proceed > 0), iteration, start
        )
        self._queued = queued
        code.known.update({size.outer: value for size, value in zip(step.varying, sizes, strict=True)})

    def _is_set(self, word: int) -> Value:
        code, status = self._code, self._given[STATUS_BUFFER]
        return code.effect(f"hal.buffer.load<{status} : {BUFFER}>[{code.index(word * I32.itemsize)}] : i32", I32) > 0

    def _let_signals_in(self) -> None:
        def call_sink() -> None:
            tell_sink(self._code, "signals")
            self._code.emit(f'cf.assert {self._is_set(STATUS_SIGNALS)}, "interrupted"')

        self._code.branch(self._is_set(STATUS_SIGNALS), call_sink)
