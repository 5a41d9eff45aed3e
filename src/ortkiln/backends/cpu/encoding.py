"""Writes a step list as the executor's instructions. `native/executor/format.h` describes them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce

import numpy as np

from ortkiln.graph import dims
from ortkiln.graph.dims import Atom, Dim
from ortkiln.native import shim
from ortkiln.steps.records import (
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

_FUNCTIONS = {
    "div": shim.KILN_DIV,
    "min": shim.KILN_MIN,
    "max": shim.KILN_MAX,
    "less": shim.KILN_LESS,
    "equal": shim.KILN_EQUAL,
    "select": shim.KILN_SELECT,
}
_NO_FAILURE = -1


def encode_program(
    steps: StepList,
    kernels: Sequence[str],
    libraries: Sequence[bytes],
    scratch_bytes: int,
    notes: Callable[[Dispatch], Sequence[Dim]],
) -> bytes:
    """`kernels` are the libraries' exports, in order. `notes` gives what a profile records beside the times."""
    encoder = _Encoder(steps, {name: number for number, name in enumerate(kernels)}, notes)
    encoder.program()
    counts = {
        shim.KILN_HEADER_WEIGHTS: steps.weights,
        shim.KILN_HEADER_INPUTS: len(steps.guard.input_shapes),
        shim.KILN_HEADER_OUTPUTS: len(steps.output_lengths),
        shim.KILN_HEADER_SLOTS: steps.slots,
        shim.KILN_HEADER_KERNELS: len(kernels),
        shim.KILN_HEADER_SCRATCH: scratch_bytes,
        shim.KILN_HEADER_LIBRARIES: len(libraries),
        shim.KILN_HEADER_REGISTERS: len(encoder.registers),
        shim.KILN_HEADER_INSTRUCTIONS: len(encoder.words),
    }
    header = [counts[position] for position in range(shim.KILN_HEADER_WORDS)]
    words = [*header, *map(len, libraries), *encoder.registers, *encoder.words]
    return b"".join([np.array(words, "<i8").tobytes(), *libraries])


class _Assembler:
    """Instructions, and the registers that hold sizes. Each size is worked out once, where it is first needed."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.is_in_guard = True
        self.registers = [0] * (shim.KILN_THREADS_REGISTER + 1)  # their first values
        self._constants: dict[int, int] = {}
        self._known: dict[Hashable, int] = {THREADS: shim.KILN_THREADS_REGISTER}  # in the enclosing blocks

    def emit(self, opcode: int, *operands: int | Sequence[int]) -> None:
        self.words.append(opcode)
        for operand in operands:
            self.words += [len(operand), *operand] if isinstance(operand, Sequence) else [operand]

    def new_register(self, symbol: Atom | None = None) -> int:
        self.registers.append(0)
        if symbol:
            self._known[symbol] = len(self.registers) - 1
        return len(self.registers) - 1

    def size(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return self._constant(dim)
        if dim not in self._known:
            for atom in dims.inside_out([dim], self._known.__contains__):
                self._known[atom] = self._function(atom)
            terms = (self._term(monomial, coefficient) for monomial, coefficient in dim.terms.items())
            self._known[dim] = reduce(lambda a, b: self.compute(shim.KILN_ADD, a, b), terms)
        return self._known[dim]

    def sizes(self, sizes: Sequence[Dim]) -> list[int]:
        return [self.size(size) for size in sizes]

    def compute(self, opcode: int, *operands: int) -> int:
        if (key := (opcode, *operands)) not in self._known:
            self._known[key] = self.new_register()
            self.emit(opcode, self._known[key], *operands)
        return self._known[key]

    def assign(self, targets: Sequence[int], values: Sequence[int]) -> None:
        """All at once, as a value may be another's target."""
        copies = [self.compute(shim.KILN_MOVE, value) if value in targets else value for value in values]
        for target, value in zip(targets, copies, strict=True):
            self.emit(shim.KILN_MOVE, target, value)

    @contextmanager
    def block(self) -> Iterator[None]:
        """For instructions that may be skipped or repeated: what they work out is forgotten afterwards."""
        before = len(self._known)
        yield
        while len(self._known) > before:
            self._known.popitem()

    def jump_ahead(self, unless: int | None = None) -> Callable[[], None]:
        """Returns a function to call where the jump lands."""
        self.emit(*((shim.KILN_JUMP, 0) if unless is None else (shim.KILN_JUMP_UNLESS, unless, 0)))
        operand = len(self.words) - 1
        return lambda: self.words.__setitem__(operand, len(self.words))

    def _constant(self, number: int) -> int:
        if number not in self._constants:
            wrapped = (number - dims.INT64_MIN) % 2**64 + dims.INT64_MIN
            self._constants[number] = self.new_register()
            self.registers[-1] = wrapped
        return self._constants[number]

    def _term(self, monomial: dims.Monomial, coefficient: int) -> int:
        factors = [self._known[atom] for atom in monomial]
        if coefficient != 1 or not factors:
            factors.append(self._constant(coefficient))
        return reduce(lambda a, b: self.compute(shim.KILN_MUL, a, b), factors)

    def _function(self, atom: Atom) -> int:
        assert atom.kind != "symbol", f"{atom} is not bound"
        if atom.kind == "wrap":
            return self._wrap(*atom.args)
        operands = self.sizes(atom.args)
        if atom.kind != "broadcast":
            return self.compute(_FUNCTIONS[atom.kind], *operands)
        one = self._constant(1)
        return reduce(
            lambda a, b: self.compute(shim.KILN_SELECT, self.compute(shim.KILN_EQUAL, a, one), b, a), operands
        )

    def _wrap(self, value: Dim, bits: Dim) -> int:
        """Only here does a guard bear overflow, so nothing that is worked out for it is reused."""
        assert isinstance(bits, int)
        if self.is_in_guard:
            self.emit(shim.KILN_ACCEPT)
        with self.block():
            return self.compute(shim.KILN_WRAP, self.size(value), bits)


class _Encoder(_Assembler):
    def __init__(self, steps: StepList, kernels: Mapping[str, int], notes: Callable[[Dispatch], Sequence[Dim]]) -> None:
        super().__init__()
        self._list, self._kernels, self._notes = steps, kernels, notes
        first_input = 1 + steps.weights
        first_output = first_input + len(steps.guard.input_shapes)
        self._first = {
            Memory.STATUS: 0,
            Memory.WEIGHT: 1,
            Memory.INPUT: first_input,
            Memory.OUTPUT: first_output,
            Memory.SLOT: first_output + len(steps.output_lengths),
        }

    def program(self) -> None:
        self._guard()
        for position, shape in self._list.guard.in_place.items():
            self._allocate(position, shape)
        for source, target, is_bound in self._list.updates:
            ports = self._first[Memory.INPUT] + source, self._first[Memory.OUTPUT] + target
            self.emit(shim.KILN_UPDATE, *ports, self.new_register(is_bound))
        self.emit(shim.KILN_BIND)
        self._steps([step for step in self._list.steps if not isinstance(step, Output)])
        if late := [step for step in self._list.steps if isinstance(step, Output)]:
            self.emit(shim.KILN_WAIT)  # An output that exists cannot be taken back.
            self._steps(late)
        self.emit(shim.KILN_END)

    def _guard(self) -> None:
        """What `Guard.bind` does."""
        guard, given = self._list.guard, []
        for position, shape in enumerate(guard.input_shapes):
            given.append([dims.symbol(f"given{position}.{axis}", 0, dims.INT64_MAX) for axis in range(len(shape))])
            self.emit(shim.KILN_SHAPE, self._first[Memory.INPUT] + position, list(map(self.new_register, given[-1])))
        with self._when_changed([THREADS, *(size for shape in given for size in shape)]):
            self._check_shapes(given)
            self._hoist(self._list.steps)

    @contextmanager
    def _when_changed(self, symbols: Sequence[Atom]) -> Iterator[None]:
        """For instructions that depend only on these symbols. Registers keep their values from run to run."""
        current, earlier = [self._known[symbol] for symbol in symbols], [self.new_register() for _ in symbols]
        is_kept = is_same = self.new_register()
        for pair in zip(current, earlier, strict=True):
            is_same = self.compute(shim.KILN_MIN, is_same, self.compute(shim.KILN_EQUAL, *pair))
        end = self.jump_ahead(unless=self.compute(shim.KILN_EQUAL, is_same, self.size(0)))
        self.assign([is_kept], [self.size(0)])  # The run may end before all is worked out.
        yield
        self.assign([*earlier, is_kept], [*current, self.size(1)])
        end()

    def _check_shapes(self, given: Sequence[Sequence[Atom]]) -> None:
        guard = self._list.guard
        for symbol, (place, step) in zip(guard.symbols, guard.symbol_places, strict=True):
            self._known[symbol] = self.size(given[place[0]][place[1]].dim // step if place else 0)
        for condition in guard.conditions([[size.dim for size in shape] for shape in given]):
            if condition != 1:
                self.emit(shim.KILN_ASSUME, self.size(condition), _NO_FAILURE)
        self.emit(shim.KILN_ACCEPT)
        self.is_in_guard = False

    def _buffer(self, buffer: Buffer) -> int:
        return self._first[buffer.memory] + buffer.number

    def _allocate(self, position: int, shape: dims.Shape) -> None:
        length = self.size(self._list.output_lengths[position])
        self.emit(shim.KILN_ALLOCATE, self._first[Memory.OUTPUT] + position, length, self.sizes(shape))

    def _steps(self, steps: Steps) -> None:
        for step in steps:
            self._step(step)

    def _step(self, step: Step) -> None:
        match step:
            case Reserve():
                self.emit(shim.KILN_RESERVE, self._buffer(step.slot), *self.sizes([step.length, step.keep]))
            case Dispatch():
                head = self._kernels[step.kernel], step.node, *self.sizes([dims.product(step.grid), step.work])
                buffers = list(map(self._buffer, step.buffers))
                self.emit(shim.KILN_DISPATCH, *head, self.sizes(step.sizes), buffers, self.sizes(self._notes(step)))
            case Copy():
                span = self.sizes([step.length, step.offset])
                self.emit(shim.KILN_COPY, self._buffer(step.source), self._buffer(step.target), *span)
            case Fill():
                self.emit(shim.KILN_FILL, self._buffer(step.target), self.sizes(step.sizes))
            case Read():
                self.emit(shim.KILN_READ, self._buffer(step.source), list(map(self.new_register, step.symbols)))
            case Check():
                opcode = shim.KILN_ASSUME if self._list.guard.failures[step.failure].assumed else shim.KILN_CHECK
                self.emit(opcode, self.size(step.condition), step.failure)
            case Barrier():
                self.emit(shim.KILN_BARRIER)
            case Branch():
                self._branch(step)
            case Loop():
                self._loop(step)
            case Output():
                self._allocate(step.position, step.shape)
                self._step(Copy(step.source, Buffer(Memory.OUTPUT, step.position), step.length))

    def _branch(self, step: Branch) -> None:
        exports = [self.new_register(size.symbol) for size in step.exports]

        def arm(number: int) -> None:
            with self.block():
                self._steps(step.bodies[number])
                self.assign(exports, self.sizes([size.values[number] for size in step.exports]))

        otherwise = self.jump_ahead(unless=self.size(step.condition))
        arm(0)
        end = self.jump_ahead()
        otherwise()
        arm(1)
        end()

    def _hoist(self, steps: Steps) -> None:
        """Works out now those of the steps' sizes that can be."""
        for step in walk(steps):
            sizes: Sequence[Dim] = ()
            if isinstance(step, Dispatch):
                sizes = (*step.sizes, dims.product(step.grid), step.work)
            elif isinstance(step, Reserve | Copy | Output):
                sizes = (step.length,)
            for size in sizes:
                if size not in self._known and all(symbol in self._known for symbol in dims.symbols_of([size])):
                    self.size(size)

    def _loop(self, step: Loop) -> None:
        trips, first = self.size(step.trips), self.sizes([0, step.enter, *(size.first for size in step.varying)])
        index, proceed, *sizes = carried = [self.new_register() for _ in first]
        self.assign(carried, first)
        self._hoist(step.bodies[0])
        start = len(self.words)
        with self.block():
            self._known |= {step.index: index, **{size.inner: at for size, at in zip(step.varying, sizes, strict=True)}}
            goes_on = self.compute(shim.KILN_MIN, self.compute(shim.KILN_LESS, index, trips), proceed)
            end = self.jump_ahead(unless=goes_on)
            self._steps(step.bodies[0])
            for pair in step.swaps:
                self.emit(shim.KILN_SWAP, *map(self._buffer, pair))
            following = [step.index.dim + 1, step.proceed, *(size.following for size in step.varying)]
            self.assign(carried, self.sizes(following))
            self.emit(shim.KILN_JUMP, start)
        end()
        self._known |= {step.count: index, **{size.outer: at for size, at in zip(step.varying, sizes, strict=True)}}
