"""A workgroup's tile of a matrix product, summed in registers from slabs of the operands in shared memory.

A slab is eight 32-bit words deep, and its *lines*, the rows or the columns of the tile, lie side by side.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ortkiln.backends.codegen.expressions import Expression
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.gpu import matrix_units
from ortkiln.backends.gpu.kernels.functions import to_bfloat16_bits, to_tf32_bits
from ortkiln.backends.gpu.kernels.kernel import RUN, DeviceMemref, GpuKernel
from ortkiln.backends.gpu.targets import WORKGROUP_SIZE
from ortkiln.graph import dims, ops
from ortkiln.graph.core import F16, F32, I32, DType
from ortkiln.graph.dims import Dim

_WORDS = 8


class Operand(NamedTuple):
    element: Callable[[Dim, Dim], Expression]  # of a line and a depth
    first: Dim  # the tile's first line
    lines: Dim  # Past them the last are repeated, and their sums are dropped.
    depth: Dim  # Past it the elements count as 0.


class WorkgroupTile:
    """Each thread multiplies runs of four rows by runs of four columns."""

    per_word = 1  # elements
    _PADDING = 4  # keeps runs aligned, and spreads a line over the banks

    def __init__(self, k: GpuKernel, dtype: DType, rows: int, columns: int) -> None:
        self.k, self.dtype, self.rows, self.columns = k, dtype, rows, columns
        self.slab_words = _WORDS * (rows + columns + 2 * self._PADDING)  # of both operands
        self.places = self._places()  # the row and the column of each of this thread's sums

    def _places(self) -> list[tuple[Dim, Dim]]:
        across = 16 if self.columns > self.rows and self.columns % 64 == 0 else 8
        down, right = self.k.split(self.k.thread, WORKGROUP_SIZE // across, across)

        def lines(own: Dim, threads: int, count: int) -> list[Dim]:
            return [first + own * RUN + at for first in range(0, count, threads * RUN) for at in range(RUN)]

        rows = lines(down, WORKGROUP_SIZE // across, self.rows)
        return [(row, column) for row in rows for column in lines(right, across, self.columns)]

    def zeros(self) -> list[Value]:
        return [self.k.code.constant(0, self.dtype)] * len(self.places)

    def offset(self, side: int, line: Dim, word: Dim) -> Dim:
        """Within a pair of slabs, whose left one is side 0."""
        left, right = self.rows + self._PADDING, self.columns + self._PADDING
        return (_WORDS * left + word * right if side else word * left) + line

    def word(self, elements: Sequence[Value]) -> Value:
        return self.k.code.bitcast(self.k.apply(ops.CAST, self.dtype, elements), I32)

    def _multiply_slabs(self, shared: DeviceMemref, start: Dim, sums: Sequence[Value]) -> list[Value]:
        k = self.k

        def operands(side: int, word: Dim) -> dict[Dim, Value]:
            lines = list(dict.fromkeys(place[side] for place in self.places))
            words = k.load_all(shared, [start + self.offset(side, line, word) for line in lines])
            return {line: k.code.bitcast(bits, self.dtype) for line, bits in zip(lines, words, strict=True)}

        totals = list(sums)
        for word in range(_WORDS):  # unrolled, so that a compiler can load ahead
            left, right = operands(0, word), operands(1, word)
            pairs = zip(self.places, totals, strict=True)
            totals = [k.code.add_product(left[row], right[column], total) for (row, column), total in pairs]
        return totals

    def multiply(
        self, shared: DeviceMemref, left: Operand, right: Operand, depth: Dim, sums: Sequence[Value]
    ) -> list[Value]:
        """Adds the operands' product to `sums`. With room for two pairs of slabs, a step needs only one barrier."""
        k, code = self.k, self.k.code
        assert shared.length
        pairs = min(shared.length // self.slab_words, 2)
        slabs = [_Slab(self, 0, left), _Slab(self, 1, right)]

        def step(number: Dim, *before: Value) -> list[Value]:
            """Multiplies the slabs of the step before, while its own are on their way."""
            fetched = [slab.fetch(number) for slab in slabs]
            own = k.let(number % pairs, pairs - 1)
            earlier = (pairs - 1 - own) * self.slab_words
            sums = code.branch(
                k.size(number) > 0, lambda: self._multiply_slabs(shared, earlier, before), lambda: before
            )
            if pairs == 1:
                code.barrier()
            for slab, elements in zip(slabs, fetched, strict=True):
                slab.put(shared, own * self.slab_words, number, elements)
            code.barrier()
            return sums

        return k.loop(0, dims.ceil_div(depth, _WORDS * self.per_word) + 1, 1, step, sums)

    def hand_out(self, shared: DeviceMemref, sums: Sequence[Value], write: Callable[[Value, Dim, Dim], None]) -> None:
        """Calls `write(sum, row, column)` for the whole tile, a band of rows at a time.

        The sums pass through shared memory, so that an epilogue is written once and neighbours store neighbours.
        """
        k, code, pitch = self.k, self.k.code, self.columns + RUN
        assert shared.length
        height = min(1 << (shared.length // pitch).bit_length() - 1, self.rows)
        bands: dict[Dim, dict[Dim, Value]] = defaultdict(dict)
        for (row, column), total in zip(self.places, sums, strict=True):
            bands[row // height][row % height * pitch + column] = code.bitcast(total, I32)

        def one_band(band: Dim) -> None:
            def one_element(start: Dim) -> None:
                row, column = k.split(start + k.thread, height, self.columns)
                write(code.bitcast(shared.load(k.size(row * pitch + column)), self.dtype), band * height + row, column)

            for own, words in bands.items():
                k.when(dims.equal(own, band), partial(k.store_all, shared, words))
            code.barrier()
            k.loop(0, height * self.columns, WORKGROUP_SIZE, one_element)
            code.barrier()

        k.loop(0, self.rows // height, 1, one_band)


class _Slab:
    """A thread's share in fetching one operand: runs along whichever axis is contiguous."""

    def __init__(self, tile: WorkgroupTile, side: int, operand: Operand) -> None:
        self._tile, self._side, self._operand = tile, side, operand
        k, anywhere, lines = tile.k, tile.k.symbol().dim, (tile.rows, tile.columns)[side]
        along_lines = k.is_contiguous(lambda line: operand.element(line, anywhere))
        self._runs: list[list[tuple[Dim, Dim]]] = []  # of lines and depths within the slab
        shares = lines * _WORDS // RUN  # Spare threads repeat the first ones.
        for start in range(0, shares, WORKGROUP_SIZE):
            share = (start + k.thread) % shares
            if along_lines:
                word, run = k.split(share, _WORDS, lines // RUN)
                depths = [word * tile.per_word + at for at in range(tile.per_word)]
                self._runs += [[(run * RUN + at, depth) for at in range(RUN)] for depth in depths]
            else:
                line, run = k.split(share, lines, _WORDS // RUN)
                depths = [(run * tile.per_word + at) * RUN for at in range(tile.per_word)]
                self._runs += [[(line, depth + at) for at in range(RUN)] for depth in depths]
        self._lines = [self._within([operand.first + line for line, _ in run], operand.lines) for run in self._runs]

    def _within(self, run: Sequence[Dim], count: Dim) -> list[Dim]:
        """The positions, held below `count`. A run moves as a whole if it can, and so remains one."""
        k = self._tile.k
        if run[0] != run[1] and count % RUN == 0:
            first = k.let(dims.minimum(run[0] // RUN, count // RUN - 1)) * RUN
            return [first + at for at in range(RUN)]
        held = {at: k.let(dims.minimum(at, count - 1)) for at in dict.fromkeys(run)}
        return [held[at] for at in run]

    def fetch(self, number: Dim) -> dict[tuple[Dim, Dim], Expression]:
        """Starts the loads for that slab. Whatever is computed from them would wait, and is left to `put`."""
        start, elements = number * _WORDS * self._tile.per_word, dict[tuple[Dim, Dim], Expression]()
        for run, lines in zip(self._runs, self._lines, strict=True):
            depths = self._within([start + depth for _, depth in run], self._operand.depth)
            expressions = list(map(self._operand.element, lines, depths))
            self._tile.k.fetch(expressions)
            elements.update(zip(run, expressions, strict=True))
        return elements

    def put(self, shared: DeviceMemref, start: Dim, number: Dim, elements: dict[tuple[Dim, Dim], Expression]) -> None:
        tile, k, end = self._tile, self._tile.k, self._operand.depth
        deep, words = _WORDS * tile.per_word, defaultdict[Dim, list[Value]](list)
        for (line, depth), element in elements.items():
            value = k.value(element)
            if end % deep != 0:
                value = k.code.where(k.size(number * deep + depth) < k.size(end), value, 0)
            words[start + tile.offset(self._side, line, depth // tile.per_word)].append(value)
        k.store_all(shared, {offset: tile.word(parts) for offset, parts in words.items()})


class _MatrixTile(WorkgroupTile):
    """Each subgroup multiplies blocks of rounded operands, with one instruction for each pair."""

    _PADDING = 8  # the lanes of a subgroup read eight lines at each of four depths

    def __init__(self, k: GpuKernel, precision: str, rows: int, columns: int) -> None:
        self._precision, self._unit = precision, k.target.matrix_units[precision]
        self.per_word, lanes = self._unit.per_word, k.target.subgroup_size
        across = WORKGROUP_SIZE // 2 // lanes  # the subgroups that share a half of the rows
        subgroup, self._lane = k.split(k.thread, 2 * across, lanes)
        down, right = k.split(subgroup, 2, across)
        height, width = rows // 2, columns // across
        self._tops = [down * height + at for at in range(0, height, matrix_units.ROWS)]
        self._lefts = [right * width + at for at in range(0, width, self._unit.columns)]
        super().__init__(k, F32, rows, columns)

    def _places(self) -> list[tuple[Dim, Dim]]:
        own = self._unit.sums(self._lane)
        return [(top + row, left + column) for top in self._tops for left in self._lefts for row, column in own]

    def word(self, elements: Sequence[Value]) -> Value:
        k, code = self.k, self.k.code
        if self._precision == "tf32":
            return to_tf32_bits(k.apply(ops.CAST, F32, elements))
        if self._precision == "bf16":
            halves = [to_bfloat16_bits(k.apply(ops.CAST, F32, [x])) for x in elements]
        else:
            halves = [k.apply(ops.CAST, F16, [x]) for x in elements]
        low, high = (code.cast(code.bitcast(half, np.uint16), I32) for half in halves)
        return low | (high << 16)

    def _multiply_slabs(self, shared: DeviceMemref, start: Dim, sums: Sequence[Value]) -> list[Value]:
        k = self.k

        def block(side: int, first: Dim, layout: matrix_units.Layout) -> list[Value]:
            places = layout(self._lane)[:: self.per_word]
            offsets = [start + self.offset(side, first + line, depth // self.per_word) for line, depth in places]
            words = k.load_all(shared, offsets)
            if self.per_word == 1:
                return words
            return [k.code.cast(half, np.int16) for word in words for half in (word, word >> 16)]

        lefts = [block(0, top, self._unit.left) for top in self._tops]
        rights = [block(1, left, self._unit.right) for left in self._lefts]
        count, results = len(self._unit.sums(0)), list[Value]()
        for a in lefts:
            for b in rights:
                results += multiply_blocks(k, self._precision, a, b, sums[len(results) : len(results) + count])
        return results


def make_tile(k: GpuKernel, dtype: DType, precision: str, rows: int, columns: int) -> WorkgroupTile:
    """`rows` is 64 or 128, and `columns` a multiple of 32."""
    return WorkgroupTile(k, dtype, rows, columns) if precision == "exact" else _MatrixTile(k, precision, rows, columns)


def multiply_blocks(
    k: GpuKernel, precision: str, a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]
) -> list[Value]:
    """One instruction of the matrix unit, on what this lane holds of each block."""
    code, unit = k.code, k.target.matrix_units[precision]

    def vector(values: Sequence[Value], element: str, row: int) -> Value:
        shape = f"{len(values) // row}x{row}" if unit.paired else len(values)
        held, wanted = f"vector<{shape}x{values[0].type}>", f"vector<{shape}x{element}>"
        made = code.pure(f"vector.from_elements {', '.join(map(str, values))} : {held}", opaque=held)
        return made if held == wanted else code.pure(f"arith.bitcast {made} : {held} to {wanted}", opaque=wanted)

    element = {"fp16": "f16", "bf16": "bf16", "tf32": "f32"}[precision]
    x, y, z = vector(a, element, unit.per_word), vector(b, element, unit.per_word), vector(sums, "f32", 2)
    result = code.effect(
        f'"{unit.operation}"({x}, {y}, {z}) <{{{unit.properties}}}> : ({x.type}, {y.type}, {z.type}) -> {z.type}'
    )
    positions = (f"{at // 2}, {at % 2}" if unit.paired else at for at in range(len(sums)))
    return [code.pure(f"vector.extract {result}[{position}] : f32 from {z.type}", F32) for position in positions]
