"""The function that IREE's virtual machine runs: it works out sizes, finds memory and records the dispatches.

Its arguments are the weights and the slots as lists, the status, the inputs, the in-place outputs, the input symbols
and the number of threads. For each other output it returns a buffer and the sizes of its axes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle

from ortkiln.backends.interface import Program
from ortkiln.backends.iree.convention import CHECK_FAILED, STATUS_SIGNALS
from ortkiln.backends.iree.kernels.affinity import ROW, ROWS
from ortkiln.backends.iree.kernels.kernel import BOARD, BUSY, MOST_ARGUMENTS, RESULT, STATUS
from ortkiln.backends.iree.lower.board import board_row
from ortkiln.backends.iree.lower.commands import BUFFER, LIST, Commands, Place
from ortkiln.backends.iree.lower.library import Dispatch, Library
from ortkiln.backends.iree.lower.reuse import reusable_inputs
from ortkiln.backends.iree.lower.schedule import Schedule
from ortkiln.backends.iree.mlir import Code, Value
from ortkiln.backends.iree.sizes import THREADS, Sizes
from ortkiln.graph import dims
from ortkiln.graph.core import BOOL, EFFECTS, I32, I64, Block, Branch, Loop, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.indexing import underlying

_NODES_PER_BLOCK = 1024  # the allocator also slows with the number of blocks
_SLOTS_CONSIDERED = 256  # of the free ones; a wide graph frees thousands at once


def _bytes(tensor: Tensor) -> Dim:
    return tensor.size * tensor.dtype.itemsize


class Host(ABC):
    _iterations_per_submission = 256  # bounds the memory of a long loop's commands; a power of two

    def __init__(
        self, program: Program, schedule: Schedule, library: Library, commands: Callable[[Code], Commands]
    ) -> None:
        self._program, self._schedule, self._library = program, schedule, library
        code = self._code = Code()
        self._size = Sizes(code)
        self._arguments: list[Value] = []
        self._weights, self._slots = self._argument(LIST), self._argument(LIST)
        self._status = Place(self._argument(BUFFER), STATUS)
        self._weight_numbers = {weight: number for number, weight in enumerate(schedule.weights)}
        self._places = {tensor: Place(self._argument(BUFFER), None) for tensor in program.graph.main.parameters}
        self._reusable = reusable_inputs(program, schedule)
        self._slot_sizes: list[int] = []  # estimates
        self._free_slots: list[int] = []
        self._distant: set[Tensor] = set()  # made in earlier basic blocks, and looked up again to keep registers few
        self._results: dict[Tensor, list[Place]] = {}  # of control flow
        self._board_rows = cycle(range(ROWS))
        self._commands = commands(code)

    @abstractmethod
    def _fetch(self, place: Place, length: int) -> tuple[Value, int]:
        """Waits for the first bytes of a buffer. Returns a buffer that the host can read them in, and their offset."""

    @abstractmethod
    def _dispatch_extern(self, node: Tensor, places: Sequence[Place], written: Sequence[Place]) -> None: ...

    def _argument(self, opaque: str = "") -> Value:
        self._arguments.append(Value(self._code, self._code.fresh_name(), I64, opaque=opaque))
        return self._arguments[-1]

    def text(self) -> str:
        code, program, main = self._code, self._program, self._program.graph.main
        computed = (node for node in main.walk() if node in self._schedule.stored and not node.is_constant)
        self._library.require_room([node for node in computed if node.op not in EFFECTS | {"result"}])
        outputs = {
            at: Place(self._argument(BUFFER), ("output", at)) for at, given in enumerate(program.in_place) if given
        }
        for atom in (*program.graph.input_symbols, THREADS):
            code.known[atom] = self._argument()
        code.emit(f"util.list.resize {self._slots}, %slot_count : {LIST}")
        for position, place in outputs.items():
            result = underlying(main.results[position])
            if not result.is_constant and result.op != "result":
                self._places.setdefault(result, place)

        self._block(main)
        returned: list[Value] = []
        for position, result in enumerate(main.results):
            place = self._place(underlying(result))
            if position not in outputs:
                if underlying(result).op == "input":  # the caller may have bound another output to its memory
                    self._copy_to_slots([result], [slot := self._take_slot(_bytes(result))])
                    [place] = self._in_slots([slot])
                returned += [place.buffer, *map(self._size, program.output_shapes[position])]
            elif place != outputs[position]:
                self._commands.copy(place, outputs[position], self._size(_bytes(result)))
        self._commands.submit()

        arguments = ", ".join(f"{value}: {value.type}" for value in self._arguments)
        types = ", ".join(value.type for value in returned)
        return "\n".join(
            [
                f"util.func public @main({arguments}) -> ({types}) {{",
                f"%slot_count = arith.constant {len(self._slot_sizes)} : index",
                *code.lines,
                f"util.return {', '.join(map(str, returned))}{' : ' if returned else ''}{types} }}",
            ]
        )

    def _place(self, tensor: Tensor) -> Place:
        if tensor.is_constant:
            return Place(self._element(self._weights, self._weight_numbers[tensor]), None)
        place = self._places[tensor]
        if tensor in self._distant and isinstance(place.memory, int):
            return Place(self._element(self._slots, place.memory), place.memory)
        return place

    def _element(self, buffers: Value, position: int) -> Value:
        return self._code.effect(f"util.list.get {buffers}[{self._code.index(position)}] : {LIST}", opaque=BUFFER)

    def _take_slot(self, size: Dim) -> int:
        """The free slot that is nearest in size, of those the last used, which is likeliest to be in a cache."""
        wanted = dims.estimate(size) + 64

        def misfit(slot: int) -> float:
            return max(wanted / self._slot_sizes[slot], self._slot_sizes[slot] / wanted)

        slot = min(reversed(self._free_slots[-_SLOTS_CONSIDERED:]), key=misfit, default=None)
        if slot is None or wanted < self._slot_sizes[slot] / 16:
            self._slot_sizes.append(wanted)
            return len(self._slot_sizes) - 1
        self._free_slots.remove(slot)
        self._slot_sizes[slot] = max(self._slot_sizes[slot], wanted)
        return slot

    def _reserve(self, slot: int, size: Value) -> Place:
        code = self._code
        call = f"@reserve({self._slots}, {code.index(slot)}, {size}) : ({LIST}, index, i64) -> {BUFFER}"
        return Place(code.effect(f"util.call {call}", opaque=BUFFER), slot)

    def _reads(self, node: Tensor) -> set[Tensor]:
        reads = {*self._schedule.reads(node), *map(underlying, node.args if node.op in EFFECTS - {"verify"} else ())}
        for body in node.bodies:
            reads.update(map(underlying, body.results))
            reads.update(*(self._reads(inner) for inner in body.nodes if inner in self._schedule.stored))
        return reads

    def _block(self, block: Block) -> list[int]:
        """Emits the nodes, freeing each slot after its last reader. Returns the slots that the results hold."""
        nodes = [node for node in block.nodes if node in self._schedule.stored and not node.is_constant]
        last_reader = {tensor: node for node in nodes for tensor in (node, *self._reads(node))}
        for result in block.results:
            last_reader.pop(underlying(result), None)
        held: dict[Tensor | None, list[int]] = defaultdict(list)  # by their last reader
        for number, node in enumerate(nodes, 1):
            if number % _NODES_PER_BLOCK == 0:
                self._end_basic_block()
                self._distant.update(nodes[max(number - 1 - _NODES_PER_BLOCK, 0) : number - 1])
            self._node(node)
            if node.op not in EFFECTS and isinstance(slot := self._places[node].memory, int):
                held[last_reader.get(node)].append(slot)
            self._free_slots += held.pop(node, ())
        return held[None]

    def _end_basic_block(self) -> None:
        """IREE allocates registers in time quadratic in a basic block's length. A check that never fails ends one."""
        code = self._code
        code.emit(f'cf.assert {code.known[THREADS] > -len(code.lines)}, "unreachable"')

    def _node(self, node: Tensor) -> None:
        code = self._code
        if node.op == "check":
            check = node.attrs["check"]
            code.emit(f'cf.assert {self._size.holds(check.condition)}, "{CHECK_FAILED} {check.failure}"')
        elif node.op == "read":
            symbols = node.attrs["symbols"]
            buffer, start = self._fetch(self._place(underlying(node.args[0])), 8 * len(symbols))
            for position, atom in enumerate(symbols):
                offset = code.index(start + 8 * position)
                code.known[atom] = code.effect(f"hal.buffer.load<{buffer} : {BUFFER}>[{offset}] : i64")
        elif node.op == "if":
            self._results[node] = self._branch(node.attrs["flow"])
        elif node.op == "loop":
            self._results[node] = self._loop(node.attrs["flow"], node.args)
        elif node.op == "result":
            self._places[node] = self._results[node.args[0]][node.attrs["position"]]
        else:
            self._run(node)

    def _run(self, node: Tensor) -> None:
        """Records a node's kernels."""
        (self._call_extern if node.op == "extern" else self._compute)(node)

    def _call_extern(self, node: Tensor) -> None:
        lengths = [dims.product(shape) * dtype.itemsize for shape, dtype in node.attrs["call"].outputs]
        written = self._results[node] = [self._reserve(self._take_slot(n), self._size(n)) for n in lengths]
        self._dispatch_extern(node, [self._place(underlying(arg)) for arg in node.args] + written, written)

    def _dispatches(self, node: Tensor) -> list[Dispatch]:
        return self._library.dispatches(node)

    def _compute(self, node: Tensor) -> None:
        if node.op != "verify" and node not in self._places:
            self._places[node] = self._reserve(self._take_slot(_bytes(node)), self._size(_bytes(node)))
        written = self._status if node.op == "verify" else self._places[node]
        if node.size == 0:
            return
        for step, call in enumerate(self._dispatches(node)):
            own = {RESULT: written, STATUS: written, BUSY: Place(self._status.buffer, None)}
            row, writes = next(self._board_rows), [written]
            if BOARD in call.buffers:
                own[BOARD] = board_row(self._code, row)
                writes.append(own[BOARD])
            places = [own[key] if isinstance(key, str) else self._place(key) for key in call.buffers]
            entry = Library.load(self._code, call.name)
            sizes = [self._size(row if size == ROW.dim else size) for size in call.sizes]
            if further := sizes[MOST_ARGUMENTS:]:
                slot = self._take_slot(8 * len(further))
                places.append(self._reserve(slot, self._size(8 * len(further))))
                self._commands.write(further, places[-1])
                self._free_slots.append(slot)
            groups, spare = self._size(call.groups), None
            if step == 0 and node in self._reusable:  # it copies the input, unless that is the result's buffer
                same = f"util.cmp.eq {self._places[self._reusable[node]].buffer}, {written.buffer} : {BUFFER}"
                groups = self._code.where(self._code.effect(same, BOOL), 0, groups)
            elif BUSY in call.buffers:
                spare = self._size(dims.maximum(dims.minimum(call.groups, THREADS.dim) - 1, 0))
            self._commands.dispatch(entry, groups, sizes[:MOST_ARGUMENTS], places, *writes, spare_groups=spare)

    def _copy_to_slots(self, tensors: Sequence[Tensor], slots: Sequence[int]) -> None:
        for tensor, slot in zip(tensors, slots, strict=True):
            length = self._size(_bytes(tensor))
            self._commands.copy(self._place(underlying(tensor)), self._reserve(slot, length), length)

    def _in_slots(self, slots: Sequence[int]) -> list[Place]:
        return [self._reserve(slot, self._code.constant(0)) for slot in slots]

    def _branch(self, flow: Branch) -> list[Place]:
        commands = self._commands
        slots = [self._take_slot(_bytes(result)) for result in flow.bodies[0].results]
        commands.barrier()
        before = commands.current

        def arm(body: Block) -> list[Value]:
            commands.current = before
            held = self._block(body)
            self._copy_to_slots(body.results, slots)
            self._free_slots += held
            commands.barrier()
            return [commands.current, *(self._size(body.results[s.position].shape[s.axis]) for s in flow.varying)]

        condition = self._size.holds(flow.condition)
        commands.current, *sizes = self._code.branch(
            condition, lambda: arm(flow.bodies[0]), lambda: arm(flow.bodies[1])
        )
        self._code.known.update({size.outer: value for size, value in zip(flow.varying, sizes, strict=True)})
        return self._in_slots(slots)

    def _loop(self, flow: Loop, initial: Sequence[Tensor]) -> list[Place]:
        code, commands, [body] = self._code, self._commands, flow.bodies
        slots = [self._take_slot(_bytes(result)) for result in body.results]
        carried, stacked = body.results[: len(initial)], body.results[len(initial) :]
        carried_slots, stack_slots = slots[: len(initial)], slots[len(initial) :]
        self._copy_to_slots(initial, carried_slots)
        commands.barrier()
        trips = self._size(flow.trips)

        def iteration(current: Value, index: Value, proceed: Value, *sizes: Value) -> list[Value]:
            commands.current, code.known[flow.index] = current, index
            code.known.update({size.inner: value for size, value in zip(flow.varying, sizes, strict=True)})
            self._places.update(zip(body.parameters, self._in_slots(carried_slots), strict=True))
            held = self._block(body)
            for tensor, slot in zip(stacked, stack_slots, strict=True):
                self._append(tensor, slot, index)
            self._free_slots += held + self._carry(body.parameters, carried, carried_slots)
            commands.barrier()
            recorded = commands.current

            def flush() -> list[Value]:
                commands.flush()
                self._let_signals_in()
                return [commands.current]

            due = code.equal((index + 1) & (self._iterations_per_submission - 1), 0)
            [current] = code.branch(due, flush, lambda: [recorded])
            new_sizes = [self._size(carried[size.position].shape[size.axis]) for size in flow.varying]
            return [current, index + 1, self._size(flow.proceed), *new_sizes]

        start = [commands.current, code.constant(0), self._size(flow.enter)]
        start += [self._size(initial[size.position].shape[size.axis]) for size in flow.varying]
        commands.current, code.known[flow.count], _, *sizes = code.repeat(
            lambda current, index, proceed, *sizes: (index < trips) & (proceed > 0), iteration, start
        )
        code.known.update({size.outer: value for size, value in zip(flow.varying, sizes, strict=True)})
        return self._in_slots(slots)

    def _let_signals_in(self) -> None:
        code, place = self._code, self._code.index(STATUS_SIGNALS * I32.itemsize)

        def is_wanted() -> Value:
            return code.effect(f"hal.buffer.load<{self._status.buffer} : {BUFFER}>[{place}] : i32", I32) > 0

        def call_sink() -> None:
            code.emit('"hal.buffer_view.trace"() {key = "signals"} : () -> ()')
            code.emit(f'cf.assert {is_wanted()}, "interrupted"')

        code.branch(is_wanted(), call_sink)

    def _carry(self, parameters: Sequence[Tensor], results: Sequence[Tensor], slots: Sequence[int]) -> list[int]:
        """Makes an iteration's results the next one's parameters. Returns the spare slots that this took."""
        moves, spare = [], []
        for parameter, result, slot in zip(parameters, results, slots, strict=True):
            if underlying(result) is parameter:
                continue
            source, length = self._place(underlying(result)), self._size(_bytes(result))
            if source.memory in slots:  # another parameter, which is about to be overwritten
                spare.append(self._take_slot(_bytes(result)))
                self._commands.copy(source, source := self._reserve(spare[-1], length), length)
            moves.append((source, slot, length))
        for source, slot, length in moves:
            self._commands.copy(source, self._reserve(slot, length), length)
        return spare

    def _append(self, tensor: Tensor, slot: int, index: Value) -> None:
        """The stack's room doubles whenever the index reaches a power of two."""
        code, length = self._code, self._size(_bytes(tensor))
        full = code.equal(index & (index - 1), 0)
        [old] = self._in_slots([slot])
        new = self._reserve(slot, code.where(full, code.apply("max", 2 * index, 1), 0) * length)
        same = code.effect(f"util.cmp.eq {old.buffer}, {new.buffer} : {BUFFER}", BOOL)
        self._commands.copy(old, new, code.where(same, 0, index * length))
        self._commands.copy(self._place(underlying(tensor)), new, length, index * length)
