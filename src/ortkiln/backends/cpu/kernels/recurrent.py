"""The kernel for `recurrence`: a step's product, with the gates and the new states made from its sums in the cache.

Directions and sequences do not depend on each other, so workers that divide only those run many steps in one dispatch.
Workers that divide the hidden units need a dispatch for each phase of a step, but keep their part of the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ortkiln.backends.codegen import transcendental
from ortkiln.backends.codegen.expressions import LOAD
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.microkernel import Axis, accumulate, free_registers
from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I32, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.op import Op
from ortkiln.graph.recurrence import Cell, Operands, RecurrenceAttrs, quantization, quantized, recurrence
from ortkiln.steps.calls import RESULT
from ortkiln.steps.records import ROUND, THREADS
from ortkiln.targets import Dot, InstructionSet

MOST_HIDDEN = 2**14  # whose states fit a workgroup's scratch memory

_SPAN = 4  # vectors of hidden units whose gates are worked out together, which hides latencies
_STAGED_BYTES, _STAGED_ROWS = 3 * 2**17, 48
_CACHED_BYTES = 2**19  # of weights that every worker may read whole
# Costs are in words of weights times rows.
_GATES, _GRAIN = 128, 2**16  # for each hidden unit and row; about a microsecond
_LEAST_PART = 2**16  # of a step, that is worth a barrier
_LARGE_PART = 2**22  # which is cut further, so that a slow worker can be helped
_DISPATCH = 2**28  # after which a run can be stopped


def pack(g: Graph, node: Tensor, isa: InstructionSet) -> Tensor:
    """The same node with each phase's weights as `[direction, panel, word of depth, vector, lane, element]`.

    The vectors of all panels count through the gates first, so any range of hidden units is one range of panels.
    """
    attrs, given = node.get(RecurrenceAttrs), Operands.of(node)
    weights, dot = given.weights, Dot.FLOAT
    sides, size, _ = map(dims.static, weights.shape)
    if given.scales is not None:
        dot = isa.byte_dot
        centered = g.cast(weights, I32)
        if given.zeros is not None:
            centered = centered - g.reshape(g.cast(given.zeros, I32), (sides, 1, 1))
        given = given._replace(column_sums=g.reduce(ops.ADD, centered, [1], keepdims=False))
    words, granule = -(-size // dot.group), _granule(isa, attrs.cell)
    vectors = -(-size // (granule * isa.lanes)) * granule

    def packed(gates: range) -> Tensor:
        x = g.slice(g.cast(weights, dot.right), 2, gates[0] * size, len(gates) * size)
        x = g.reshape(x, (sides, size, len(gates), size))
        x = g.pad(x, [0] * 4, [0, words * dot.group - size, 0, vectors * isa.lanes - size])
        x = g.transpose(g.reshape(x, (sides, words, dot.group, len(gates), vectors, isa.lanes)), [0, 4, 3, 1, 5, 2])
        width = _panel_width(isa, len(gates))
        x = g.reshape(x, (sides, vectors * len(gates) // width, width, words, isa.lanes, dot.group))
        return g.transpose(x, [0, 1, 3, 2, 4, 5])

    first, *second = map(packed, attrs.cell.phases)
    given = given._replace(weights=first, second_weights=second[0] if second else None)
    rows = recurrence(g, attrs._replace(dot=dot), given, spare_rows=3 if second else 0)
    return g.slice(rows, 0, 0, node.shape[0])


def stores(node: Tensor) -> list[Tensor]:
    given = Operands.of(node)
    return [weights for weights in (given.weights, given.second_weights) if weights is not None]


def _panel_width(isa: InstructionSet, gates: int) -> int:
    return 3 if gates == 3 else 4 if isa.registers >= 32 else 2


def _granule(isa: InstructionSet, cell: Cell) -> int:
    """The fewest vectors of hidden units that fill whole panels in every phase."""
    return max(1, *(_panel_width(isa, len(gates)) // len(gates) for gates in cell.phases))


class _Division(NamedTuple):
    """How the work is divided. A *pass* is one phase of one step."""

    together: Dim  # how many directions run side by side
    row_groups: Dim
    parts: Dim  # of the hidden units
    passes: Dim  # in each dispatch
    rounds: Dim  # the dispatches that a direction needs
    grains: Dim  # of each


def _divide(node: Tensor) -> _Division:
    attrs, weights, (_, batch, sides, size) = node.get(RecurrenceAttrs), stores(node), node.shape
    words = dims.static(weights[0].size // sides) // attrs.dot.group
    _, panels, _, width, *_ = map(dims.static, weights[-1].shape)
    granules = panels // max(len(attrs.cell.phases[-1]) // width, 1)
    # Directions take turns if they would push each other's weights out of the caches, or leave a thread idle.
    footprint = sum(x.size * x.dtype.itemsize for x in weights) // sides
    share = dims.maximum(THREADS.dim // sides, 1)
    is_even = dims.any_of(dims.equal(THREADS.dim % sides, 0), dims.less(words * batch, THREADS.dim * _LEAST_PART))
    together = dims.select(dims.all_of(dims.at_most(footprint, share * _CACHED_BYTES), is_even), sides, 1)
    threads = dims.maximum(THREADS.dim // together, 1)
    if attrs.dot is not Dot.FLOAT:  # The rows share their scale.
        row_groups: Dim = 1
    elif dims.static(footprint) <= _CACHED_BYTES:
        row_groups = dims.clamp(batch, 1, threads)
    else:
        row_groups = dims.clamp(dims.minimum(dims.ceil_div(threads, granules), batch // 4), 1, threads)
    # One row waits for its weights as long as two take to multiply them.
    rows = dims.ceil_div(batch, row_groups)
    cost = words * dims.maximum(rows, 2) + _GATES * size * rows
    parts = dims.clamp(dims.minimum(threads // row_groups, cost // _LEAST_PART), 1, granules)
    is_whole, total = dims.equal(parts, 1), node.args[0].shape[0] * len(weights)
    parts = dims.select(is_whole, 1, dims.minimum(parts * dims.clamp(cost // parts // _LARGE_PART, 1, 4), granules))
    passes = dims.select(is_whole, dims.maximum(_DISPATCH // cost, 1), 1)
    grains = dims.ceil_div(together * row_groups * cost * dims.minimum(passes, total), _GRAIN)
    return _Division(together, row_groups, parts, passes, dims.ceil_div(total, passes), grains)


def rounds(node: Tensor) -> Dim:
    division = _divide(node)
    return division.rounds * (node.shape[2] // division.together) * dims.minimum(node.shape[1], 1)


class _Registers:
    """`Arithmetic` on a kernel's values."""

    def __init__(self, k: CpuKernel) -> None:
        self._code = k.code

    def apply(self, op: Op, *operands: Any) -> Value:
        if op.is_transcendental:
            return transcendental.apply(self._code, op, operands)
        return self._code.apply(op, *operands)

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        return self._code.where(condition, a, b)


class _Recurrent:
    """A step reads the hidden states from the last step's row of the result, and keeps its others in the last rows."""

    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        assert k.target.isa
        self.k, self.isa, self.node, self.given = k, k.target.isa, node, Operands.of(node)
        self.cell, self.backwards, _, self.dot = node.get(RecurrenceAttrs)
        self.steps, self.batch, self.size = node.args[0].shape[0], node.shape[1], dims.static(node.shape[3])
        self.side, self.step, self.row, self.column, self.word = (k.symbol() for _ in range(5))
        self.length, self.time = k.symbol(), k.symbol()  # of the current row
        self.result, self.math, self.span = k.buffer(RESULT, F32), _Registers(k), _SPAN * k.lanes
        # An odd number of cache lines apart, so that rows do not meet in the cache's sets.
        self.pitch = (-(-self.size // 64) * 4 + 1) * 16
        self.most_rows = max(min(_STAGED_BYTES // (4 * self.pitch), _STAGED_ROWS, dims.bounds(self.batch)[1]), 1)
        self.staged = k.scratch(np.dtype(self.dot.left), self.most_rows * self.pitch)
        self.sums = k.scratch(F32 if self.dot is Dot.FLOAT else I32, self.most_rows * 4 * self.span)
        self.row_sums = k.scratch(I32, self.most_rows)
        self.scale_and_zero: list[Value] = []

    def emit(self) -> None:
        k, code, phases = self.k, self.k.code, len(self.cell.phases)
        together, row_groups, parts, passes, rounds, grains = _divide(self.node)
        space, item, total = (together, row_groups, parts), k.symbol(), self.steps * phases
        first, last = k.share(dims.product(space), 1)
        k.groups, k.grains = dims.product(space), grains
        side, row_group, part = unravel(item.dim, space)
        if len(self.backwards) > 1:
            side += ROUND.dim // rounds
        granule = _granule(self.isa, self.cell) * k.lanes
        granules = -(-self.size // granule)

        def one_item() -> None:
            rows = [k.pinned(k.size(self.batch * (row_group + end) // row_groups)) for end in (0, 1)]
            units = [k.pinned(k.size(granules * (part + end) // parts * granule)) for end in (0, 1)]

            def one_pass(number: Value) -> None:
                with k.bound({self.step: number >> (phases - 1)}):
                    opening, closing = (partial(self._pass, phase, rows, units) for phase in (0, 1))
                    if phases == 1:
                        opening()
                    else:
                        code.branch((number & 1) > 0, closing, opening)

            start = k.size(ROUND.dim % rounds) * k.size(passes)
            with k.bound({self.side: k.size(side)}):
                code.loop(start, code.apply(ops.MIN, start + k.size(passes), k.size(total)), 1, one_pass)

        k.loop(item, first, last, one_item)

    def _pass(self, phase: int, rows: Sequence[Value], units: Sequence[Value]) -> None:
        code = self.k.code
        spans = (units[1] - units[0] + (self.span - 1)) / self.span
        if self.dot is not Dot.FLOAT:
            self.scale_and_zero = self._measure()

        def some_rows(first: Value) -> None:
            count = code.apply(ops.MIN, rows[1] - first, self.most_rows)
            self._each_row(first, count, lambda place: self._stage(phase, place))

            def one_span(number: Value) -> None:
                start = units[0] + self._to_and_fro(number, spans) * self.span
                stop = code.apply(ops.MIN, start + self.span, units[1])
                self._multiply(phase, first, count, start, stop)
                stop = code.apply(ops.MIN, stop, self.size)
                self._each_row(first, count, lambda place: self._finish(phase, place, start, stop))

            code.loop(0, spans, 1, one_span)

        code.loop(rows[0], rows[1], self.most_rows, some_rows)

    def _to_and_fro(self, number: Value, count: Value) -> Value:
        """Every other step goes backwards, and so starts with the weights that the cache still has."""
        return self.k.code.where((self.k.size(self.step.dim) & 1) > 0, count - 1 - number, number)

    def _each_row(
        self, first: Value | int, count: Value, body: Callable[..., Any], carried: Sequence[Value] = ()
    ) -> list[Value]:
        k, code, lengths = self.k, self.k.code, self.given.lengths

        def one_row(place: Value, *values: Value) -> Any:
            with k.bound({self.row: place + first}):
                length = k.size(self.steps) if lengths is None else self._read(lengths, self.row.dim)
                with k.bound({self.length: code.apply(ops.MIN, length, k.size(self.steps))}):
                    return body(place, *values)

        return code.loop(0, count, 1, one_row, carried)

    def _time(self, step: Dim) -> Value:
        """Where the current row has a step. Those beyond its length stay where they are."""
        is_backwards = self.side.dim if len(self.backwards) == 2 else int(self.backwards[0])
        is_reversed = dims.all_of(dims.less(0, is_backwards), dims.less(step, self.length.dim))
        return self.k.size(dims.select(is_reversed, self.length.dim - 1 - step, step))

    def _read(self, tensor: Tensor, *index: Dim) -> Value:
        return self.k.value(self.k.expressions.element(tensor, index))

    def _at(self, time: Dim) -> Dim:
        """The offset of the current vector in a row of the result."""
        return ravel((time, self.row.dim, self.side.dim, self.column.dim + self.k.lane.dim), self.node.shape)

    def _state(self, initial: Tensor, time: Dim) -> Value:
        k, index = self.k, (self.row.dim, self.side.dim, self.column.dim + self.k.lane.dim)

        def first() -> list[Value]:
            return [k.code.spread(self._read(initial, *index), k.lanes)]

        return k.code.branch(k.size(self.step.dim) > 0, lambda: [k.load(self.result, self._at(time))], first)[0]

    def _each_vector(self, phase: int, body: Callable[..., Any], carried: Sequence[Value] = ()) -> list[Value]:
        """Calls `body` with each vector of the current row that the weights multiply. Lanes past its end are 0."""
        k, hidden = self.k, self.given.hidden

        def one_vector(*values: Value) -> Any:
            x = k.load(self.result, self._at(self.steps + 1)) if phase else self._state(hidden, self.time.dim)
            return body(k.code.where(k.mask, x, 0) if k.mask else x, *values)

        with k.bound({self.time: self._time(self.step.dim - 1)}):
            return k.vector_loop(self.column, self.size, one_vector, carried)

    def _measure(self) -> list[Value]:
        """The scale and the zero point of the whole batch's hidden states."""
        k, code = self.k, self.k.code

        def widen(x: Value, low: Value, high: Value) -> list[Value]:
            return [code.where(x < low, x, low), code.where(x > high, x, high)]

        zeros = [code.constant(0, F32, k.lanes)] * 2
        low, high = self._each_row(0, k.size(self.batch), lambda _, *span: self._each_vector(0, widen, span), zeros)
        return list(quantization(self.math, k.fold_lanes(ops.MIN, low), k.fold_lanes(ops.MAX, high)))

    def _stage(self, phase: int, place: Value) -> None:
        """Copies a row's state to scratch memory, as the multiplications take it."""
        k, code = self.k, self.k.code

        def copy(x: Value, *total: Value) -> list[Value]:
            if self.dot is not Dot.FLOAT:
                x = code.convert("fptosi", quantized(self.math, x, *self.scale_and_zero), I32) - self._offset
            self.staged.store(code.cast(x, self.staged.dtype), place * self.pitch + k.size(self.column.dim))
            return [sums + (code.where(k.mask, x, 0) if k.mask else x) for sums in total]

        zeros = [] if self.given.zeros is None else [code.constant(0, I32, k.lanes)]
        for total in self._each_vector(phase, copy, zeros):
            self.row_sums.store(k.fold_lanes(ops.ADD, total), place)

    @property
    def _offset(self) -> int:
        return 128 if self.dot is Dot.INT8 else 0

    def _multiply(self, phase: int, first_row: Value, rows: Value, start: Value, stop: Value) -> None:
        """Leaves the sums for a span of hidden units in scratch memory, as `[row, gate, unit]`."""
        k, code, gates = self.k, self.k.code, len(self.cell.phases[phase])
        packed = stores(self.node)[phase]
        _, panels, depth, width = map(dims.static, packed.shape[:4])
        weights, words = k.buffer(packed, packed.dtype), width * k.lanes
        tallest = min(self.isa.tile_rows(width), self.most_rows)
        count, first = (stop - start) * gates / words, start * gates / words

        def one_panel(number: Value) -> None:
            number = self._to_and_fro(number, count)
            base = k.pinned((k.size(self.side.dim) * panels + first + number) * (depth * words))
            vectors = [number * width + at for at in range(width)]
            places = [(at - at / gates * gates) * self.span + at / gates * k.lanes for at in vectors]

            def columns() -> list[Value]:
                offsets = [
                    (base + k.size(self.word.dim * words) + at) * self.dot.group for at in range(0, words, k.lanes)
                ]
                return [weights.load_words(offset, self.dot, k.lanes) for offset in offsets]

            def one_tile(row: Value) -> None:
                # Even tiles, as a last one of few rows would wait for its weights.
                height = code.apply(ops.MIN, rows - row, even)
                self._each_row(first_row + row, height, lambda _: self._prefetch(phase, start, vectors))

                def choose(heights: Sequence[int]) -> None:
                    if len(heights) == 1:
                        self._tile(heights[0], row, depth, columns, places)
                    else:
                        half = len(heights) // 2
                        code.branch(
                            height < heights[half], lambda: choose(heights[:half]), lambda: choose(heights[half:])
                        )

                choose(range(1, tallest + 1))

            code.loop(0, rows, even, one_tile)

        tiles = (rows + (tallest - 1)) / tallest
        even = k.quotient(rows + tiles - 1, tiles)
        code.loop(0, count, 1, one_panel)

    def _prefetch(self, phase: int, start: Value, vectors: Sequence[Value]) -> None:
        """Asks for the inputs that meet a row of a tile's sums, and for the memory of its result."""
        k, gates, gate = self.k, self.cell.phases[phase], self.k.symbol()
        side, unit = self.side.dim, self.column.dim
        column = (side * self.cell.phases[-1].stop + gates[0] + gate.dim) * self.size + unit
        element = k.expressions.element(self.given.projected, (self.time.dim, self.row.dim, column))
        with k.bound({self.time: self._time(self.step.dim)}):
            for at, vector in enumerate(vectors):
                place = vector / len(gates)
                with k.bound({self.column: start + place * k.lanes, gate: vector - place * len(gates)}):
                    if element.kind is LOAD:
                        k.buffer(element.payload, F32).prefetch(k.size(element.dim), locality=2)
                    if at % len(gates) == 0:
                        self.result.prefetch(k.size(self._at(self.time.dim) - k.lane.dim), locality=2)

    def _tile(
        self, height: int, row: Value, depth: int, columns: Callable[[], list[Value]], places: Sequence[Value]
    ) -> None:
        k, start = self.k, row * self.pitch

        def reader(at: int) -> Callable[[], Value]:
            offset = self.word.dim * self.dot.group
            return lambda: self.staged.load_words(start + k.size(offset) + at * self.pitch, self.dot)

        free_registers(k)
        zeros = [k.code.constant(0, self.sums.dtype, k.lanes)] * (height * len(places))
        totals = accumulate(k, [Axis(self.word, depth)], list(map(reader, range(height))), columns, zeros, dot=self.dot)
        for at, total in enumerate(totals):
            self.sums.store(total, (row + at // len(places)) * (4 * self.span) + places[at % len(places)])

    def _finish(self, phase: int, place: Value, start: Value, stop: Value) -> None:
        k, code = self.k, self.k.code

        def advance() -> None:
            def whole_span() -> None:
                with k.widened(_SPAN), k.bound({self.column: start}):
                    self._advance(phase, place, start)

            def vectors() -> None:
                k.vector_loop(self.column, self.size, lambda: self._advance(phase, place, start), part=(start, stop))

            code.branch(stop - start < self.span, vectors, whole_span if self.size >= self.span else None)

        def rest() -> None:
            zero = code.constant(0, F32)
            k.vector_loop(
                self.column, self.size, lambda: k.store(self.result, self._at(self.time.dim), zero), part=(start, stop)
            )

        with k.bound({self.time: self._time(self.step.dim)}):
            if self.given.lengths is None:
                advance()
            else:
                code.branch(k.size(self.step.dim) < k.size(self.length.dim), advance, rest)

    def _advance(self, phase: int, place: Value, start: Value) -> None:
        """Makes one vector of each state."""
        k, given, side, unit = self.k, self.given, self.side.dim, self.column.dim + self.k.lane.dim
        gates, column = self.cell.phases[phase], k.size(self.column.dim)
        sums = [self.sums.load((place * 4 + at) * self.span + (column - start), k.lanes) for at in range(len(gates))]
        if given.scales is not None:
            sums = [
                self._dequantize(total, place, gate * self.size + unit) for gate, total in zip(gates, sums, strict=True)
            ]
        first = side * self.cell.phases[-1].stop * self.size + unit
        inputs = [self._read(given.projected, self.time.dim, self.row.dim, first + gate * self.size) for gate in gates]
        vectors = []
        if given.vectors is not None:
            vectors = [self._read(given.vectors, side, at, unit) for at in range(dims.static(given.vectors.shape[1]))]
        old: list[Value | None]
        if given.memory is not None:
            old = [None, self._state(given.memory, self.steps + 1)]
        elif phase:
            old = [None, *(k.load(self.result, self._at(self.steps + at)) for at in (2, 3))]
        else:
            old = [self.staged.load(place * self.pitch + column, k.lanes)]
        new = self.cell.advance(self.math, phase, sums, inputs, vectors, *old)
        is_last = phase == len(self.cell.phases) - 1
        if is_last:
            k.store(self.result, self._at(self.time.dim), new[0])
        for at, state in enumerate(new, 0 if is_last else 1):
            k.store(self.result, self._at(self.steps + at), state)

    def _dequantize(self, sums: Value, place: Value, column: Dim) -> Value:
        code, given, side, (scale, zero) = self.k.code, self.given, self.side.dim, self.scale_and_zero
        assert given.scales is not None
        assert given.column_sums is not None
        sums = sums - (code.convert("fptosi", zero, I32) - self._offset) * self._read(given.column_sums, side, column)
        if given.zeros is not None:
            sums = sums - code.cast(self._read(given.zeros, side), I32) * self.row_sums.load(place)
        return code.cast(sums, F32) * (scale * self._read(given.scales, side, column))


def recurrent(k: CpuKernel, node: Tensor) -> None:
    _Recurrent(k, node).emit()
