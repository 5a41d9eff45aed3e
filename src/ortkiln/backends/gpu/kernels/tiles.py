"""The kernel for large products. A workgroup makes a square tile, from slabs of the operands in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ortkiln.backends.codegen.expressions import LITERAL, Expression
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.gpu import matrix_units
from ortkiln.backends.gpu.kernels.functions import to_bfloat16_bits
from ortkiln.backends.gpu.kernels.kernel import GpuKernel
from ortkiln.backends.gpu.kernels.products import Product
from ortkiln.backends.gpu.targets import WORKGROUP_SIZE
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.core import F16, F32, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.indexing import unravel

_SIDE, _SLAB = 64, matrix_units.DEPTH
_HALF = _SIDE // 2
_PITCH = _SIDE + 4  # keeps rows aligned, and spreads a column over the banks
_I16 = np.dtype("i2")


class _Tile:
    """Each thread sums 8 x 4 elements, all in one half of the tile's rows."""

    def __init__(self, product: Product) -> None:
        self.product, self.k = product, product.k
        # It holds both slabs, and at the end half the tile at a time.
        self.shared = self.k.shared(product.dtype, max(2 * _SLAB, _HALF) * _PITCH)
        self.half = self.k.thread // (WORKGROUP_SIZE // 2)

    def places(self) -> list[tuple[Dim, Dim]]:
        """The row within its half, and the column, of each of this thread's sums."""
        thread = self.k.thread
        return [(thread // 16 % 4 * 8 + row, thread % 16 * 4 + column) for row in range(8) for column in range(4)]

    def fetch(self, operand: Expression) -> Value:
        return self.product.widened(operand)

    def put(self, value: Value, side: int, line: Dim, depth: Dim) -> None:
        """Stores an element of the left or the right slab, whose lines are rows or columns."""
        self.shared.store(value, self.k.size((side * _SLAB + depth) * _PITCH + line))

    def multiply(self, sums: Sequence[Value]) -> list[Value]:
        k, places = self.k, self.places()

        def step(depth: Dim, *sums: Value) -> list[Value]:
            rows, columns = (dict.fromkeys(lines) for lines in zip(*places, strict=True))
            left = {row: self.shared.load(k.size(depth * _PITCH + self.half * _HALF + row)) for row in rows}
            right = {column: self.shared.load(k.size((_SLAB + depth) * _PITCH + column)) for column in columns}
            pairs = zip(places, sums, strict=True)
            return [k.code.add_product(left[row], right[column], total) for (row, column), total in pairs]

        return k.loop(0, _SLAB, 1, step, sums)

    def emit(self, group: Dim) -> None:
        k, code, product = self.k, self.k.code, self.product
        batch, *corner = map(k.let, unravel(group, _grid(product)))
        top, left = (at * _SIDE for at in corner)
        slabs = [
            _Slab(self, lambda row, depth: product.left(batch, row, depth), top, product.rows),
            _Slab(self, lambda column, depth: product.right(batch, column, depth), left, product.columns),
        ]
        count = len(self.places())

        def step(start: Dim, *carried: Value) -> list[Value]:
            """Multiplies the slabs that the step before has fetched, while the next ones are on their way."""
            sums, fetched = list(carried[:count]), iter(carried[count:])
            for side, slab in enumerate(slabs):
                for line, depth in slab.places:
                    self.put(next(fetched), side, line, depth)
            code.barrier()
            ahead = [value for slab in slabs for value in slab.fetch(start)]
            sums = code.branch(k.size(start) > 0, lambda: self.multiply(sums), lambda: sums)
            code.barrier()
            return sums + ahead

        nothing = self.fetch(k.expressions.make(LITERAL, product.dtype, payload=0))
        zeros = [code.constant(0, product.dtype)] * count + [nothing] * sum(len(slab.places) for slab in slabs)
        sums = k.loop(0, product.depth + _SLAB, _SLAB, step, zeros)[:count]
        k.loop(0, 2, 1, lambda half: self._finish(sums, half, batch, top + half * _HALF, left))

    def _finish(self, sums: Sequence[Value], half: Dim, batch: Dim, top: Dim, left: Dim) -> None:
        """Through shared memory, so that the epilogue is written once and neighbours store neighbouring elements."""
        k, product = self.k, self.product

        def hand_in() -> None:
            for (row, column), total in zip(self.places(), sums, strict=True):
                self.shared.store(total, k.size(row * _PITCH + column))

        def one_element(start: Dim) -> None:
            down, right = start + k.thread // _SIDE, k.thread % _SIDE
            row, column = k.let(top + down), k.let(left + right)
            inside = dims.all_of(dims.less(row, product.rows), dims.less(column, product.columns))
            k.when(inside, lambda: product.write(self.shared.load(k.size(down * _PITCH + right)), batch, row, column))

        k.when(dims.equal(self.half, half), hand_in)
        k.code.barrier()
        k.loop(0, _HALF, WORKGROUP_SIZE // _SIDE, one_element)
        k.code.barrier()


class _Slab:
    """A thread's share in fetching one operand. Neighbouring threads read along whichever axis is contiguous."""

    def __init__(self, tile: _Tile, element: Callable[[Dim, Dim], Expression], first: Dim, lines: Dim) -> None:
        self._tile, self._element = tile, element
        k, anywhere = tile.k, tile.k.symbol().dim
        numbers = [k.thread + start for start in range(0, _SIDE * _SLAB, WORKGROUP_SIZE)]
        if k.is_contiguous(lambda line: element(line, anywhere)):
            self.places = [(number % _SIDE, number // _SIDE) for number in numbers]
        else:
            self.places = [(number // _SLAB, number % _SLAB) for number in numbers]
        # Past the edge the last line is repeated, and its sums are dropped.
        wanted = dict.fromkeys(line for line, _ in self.places)
        self._lines = {line: k.let(dims.minimum(first + line, lines - 1)) for line in wanted}

    def fetch(self, start: Dim) -> list[Value]:
        k, end = self._tile.k, self._tile.product.depth
        wanted = dict.fromkeys(depth for _, depth in self.places)
        depths = {depth: k.let(dims.minimum(start + depth, end - 1)) for depth in wanted}
        values = []
        for line, depth in self.places:
            value = self._tile.fetch(self._element(self._lines[line], depths[depth]))
            values.append(value if end % _SLAB == 0 else k.code.where(k.size(start + depth) < k.size(end), value, 0))
        return values


class _MatrixTile(_Tile):
    """The slabs hold the bits of 16-bit floats, and each subgroup multiplies blocks of them with one instruction."""

    _SLAB_PITCH = _SLAB + 8

    def __init__(self, product: Product, precision: str) -> None:
        super().__init__(product)
        k, self._precision = self.k, precision
        assert k.target.matrix_unit
        self._unit, lanes = k.target.matrix_unit, k.target.subgroup_size
        self._slabs = k.shared(_I16, 2 * _SIDE * self._SLAB_PITCH)
        self._lane = k.let(k.thread % lanes, lanes - 1)
        across = WORKGROUP_SIZE // 2 // lanes  # the subgroups that share a half
        width = _SIDE // across
        self._tops = range(0, _HALF, matrix_units.ROWS)
        self._lefts = [k.thread // lanes % across * width + at for at in range(0, width, self._unit.columns)]

    def places(self) -> list[tuple[Dim, Dim]]:
        own = self._unit.sums(self._lane)
        return [(top + row, left + column) for top in self._tops for left in self._lefts for row, column in own]

    def fetch(self, operand: Expression) -> Value:
        k = self.k
        if self._precision == "bf16":
            return to_bfloat16_bits(super().fetch(operand))
        return k.code.bitcast(k.apply(ops.CAST, F16, [k.value(operand)]), _I16)

    def _offset(self, side: int, line: Dim, depth: Dim) -> Value:
        return self.k.size((side * _SIDE + line) * self._SLAB_PITCH + depth)

    def put(self, value: Value, side: int, line: Dim, depth: Dim) -> None:
        self._slabs.store(value, self._offset(side, line, depth))

    def multiply(self, sums: Sequence[Value]) -> list[Value]:
        def block(side: int, first: Dim, layout: matrix_units.Layout) -> list[Value]:
            return [self._slabs.load(self._offset(side, first + line, depth)) for line, depth in layout(self._lane)]

        lefts = [block(0, self.half * _HALF + top, self._unit.left) for top in self._tops]
        rights = [block(1, left, self._unit.right) for left in self._lefts]
        count, results = len(self._unit.sums(0)), list[Value]()
        for a in lefts:
            for b in rights:
                results += multiply_blocks(self.k, self._precision, a, b, sums[len(results) : len(results) + count])
        return results


def multiply_blocks(
    k: GpuKernel, precision: str, a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]
) -> list[Value]:
    """One instruction of the matrix unit, on what this lane holds of each block."""
    code, unit = k.code, k.target.matrix_unit
    assert unit

    def vector(values: Sequence[Value], element: str) -> Value:
        shape = f"{len(values) // 2}x2" if unit.paired else len(values)
        held, wanted = f"vector<{shape}x{values[0].type}>", f"vector<{shape}x{element}>"
        made = code.pure(f"vector.from_elements {', '.join(map(str, values))} : {held}", opaque=held)
        return made if held == wanted else code.pure(f"arith.bitcast {made} : {held} to {wanted}", opaque=wanted)

    element = "f16" if precision == "fp16" else "bf16"
    x, y, z = vector(a, element), vector(b, element), vector(sums, "f32")
    result = code.effect(
        f'"{unit.operation}"({x}, {y}, {z}) <{{{unit.properties}}}> : ({x.type}, {y.type}, {z.type}) -> {z.type}'
    )
    positions = (f"{at // 2}, {at % 2}" if unit.paired else at for at in range(len(sums)))
    return [code.pure(f"vector.extract {result}[{position}] : f32 from {z.type}", F32) for position in positions]


def _grid(product: Product) -> dims.Shape:
    return product.batches, dims.ceil_div(product.rows, _SIDE), dims.ceil_div(product.columns, _SIDE)


def tiled_product(k: GpuKernel, node: Tensor) -> None:
    assert isinstance(node.attrs, (ops.ContractAttrs, fused.BlockDenseAttrs))
    product, precision = Product(k, node), node.attrs.precision
    if product.is_thin != 1:
        tile = _Tile(product) if precision == "exact" else _MatrixTile(product, precision)
        k.launch((1 - product.is_thin) * dims.product(_grid(product)), tile.emit)
