"""Products of bytes and constant weights on x86 without VNNI, by `vpmaddubsw`.

Widening each of its results to 32 bits would take a second multiplication, and gain nothing over 16-bit operands. So a
run of them is first summed in 16 bits, which `outliers.py` makes exact. Each run starts from -128 times the sum of its
weights, as if the bytes were signed, which centres its sum on 0.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ortkiln.backends.codegen.memory import Memref
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels import dense
from ortkiln.backends.cpu.kernels.dots import add_halves, multiply_pairs, retyped
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.microkernel import Axis, free_registers, scalar_readers, settled
from ortkiln.backends.cpu.kernels.outliers import MOVED, plan_runs
from ortkiln.backends.cpu.kernels.tiles import LINE
from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import I8, I32, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.indexing import ravel
from ortkiln.graph.op import Op, OpKind
from ortkiln.targets import MOST_ROWS, InstructionSet

_I16 = np.dtype(np.int16)
_SHORT_RUN = 4  # words
_FEW_TILES = 5  # that can still fetch all of the next panel

# Its operands are the bytes, the runs, each column's first sum, each vector's first outlier, and the outliers' places
# in the depth and their weights.
PAIRED_DENSE = Op("paired_dense", OpKind.FUSED, ops.ContractAttrs, main_operands=6, products=ops.contraction_products)


def pack(g: Graph, node: Tensor, isa: InstructionSet) -> Tensor | None:
    """For a `dense` whose operands are bytes in whole words. None if too many weights are outliers.

    The runs are `[batch..., panel, run, word, column, byte]`, and each one's first word is what its sums start from.
    """
    a, b, *extras = node.args
    shape, batch, lanes = [dims.static(size) for size in b.shape], node.get(ops.ContractAttrs).batch, isa.lanes
    width, words = dense.tile_width(isa, shape[-1]), (*shape[batch:-2], shape[-2] // 4)
    count, depth, columns = (dims.static(dims.product(part)) for part in (shape[:batch], words, shape[-1:]))
    b = g.pad(g.reshape(b, (count, 4 * depth, columns)), [0] * 3, [0, 0, -columns % width])
    weights = constant_value(b)
    if (plan := plan_runs(weights, words[-1], lanes)) is None:
        return None
    (run, outliers), vectors = plan, weights.shape[-1] // lanes

    kept = b = g.reshape(b, (count, depth, 4, vectors, lanes))
    if outliers.any():
        limits = g.constant(np.where(outliers, MOVED, 0)[:, :, None, :, None], I8)
        kept = b - g.minimum(g.maximum(b, -limits), limits)
    kept = g.reshape(kept, (count, depth // run, run, 2, 2, vectors * lanes))
    sums = g.reduce(ops.ADD, g.cast(kept, _I16), [2, 4])
    starts = g.concat([g.cast(sums * -128 >> shift, I8) for shift in (0, 8)], 4)
    runs = g.reshape(
        g.concat([starts, kept], 2), (*shape[:batch], depth // run, run + 1, 4, -(-columns // width), width)
    )
    runs = g.transpose(runs, [*range(batch), batch + 3, batch, batch + 1, batch + 4, batch + 2])

    found = np.nonzero(outliers.transpose(0, 2, 1))
    firsts = np.searchsorted(found[0] * vectors + found[1], np.arange(count * vectors + 1))
    # Two spare outliers keep these tensors from being empty, or literals.
    matrix, vector, word = (np.append(part, [0, 0]) for part in found)
    index = [g.constant(part[:, None, None]) for part in (matrix, word, vector)]
    moved = g.gather(b, [*index[:2], g.iota(4, 2, 3), index[2], g.iota(lanes, 1, 3)])
    taken = weights.reshape(count, depth, 4, vectors, lanes)[found[0], found[2], :, found[1]].clip(-MOVED, MOVED)
    totals = weights.sum(1, I32).reshape(-1, lanes)
    np.subtract.at(totals, found[0] * vectors + found[1], taken.sum(1, I32))
    tables = [g.constant(table, I32) for table in (128 * totals, firsts, np.stack(np.unravel_index(word, words), -1))]
    operands = [a, runs, *tables, g.minimum(g.maximum(moved, -MOVED), MOVED), *extras]
    return g.node(PAIRED_DENSE, operands, node.shape, node.dtype, node.attrs, node.epilogue)


class _PairedDense(dense.DenseTiles):
    """The int32 sums are in scratch memory, as a run needs the registers."""

    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        assert k.target.isa
        run, width, _ = map(dims.static, node.args[1].shape[-3:])
        self.run = run - 1
        super().__init__(
            k, node, height=MOST_ROWS if self.run <= _SHORT_RUN else k.target.isa.tile_rows(width // k.lanes)
        )

    def _table(self, position: int) -> Memref:
        tensor = self.node.args[position]
        return self.k.buffer(self.k.expressions.element(tensor, (0,) * tensor.rank).payload, tensor.dtype)

    def _multiply(self, rows: Sequence[Dim], sums: Value, place: Dim, per_block: Dim) -> None:
        k, first = self.k, (self.batch.dim * self.panels + self.panel.dim) * self.vectors
        free_registers(k)
        for vector in range(self.vectors):
            start = self._table(2).load(k.size((first + vector) * k.lanes), k.lanes)
            for row in range(len(rows)):
                self.tile.store(start, row * self.width + vector * k.lanes)
        readers = scalar_readers(k, self.left, self.row, rows, self.depth, self.dot)
        self._add_runs(readers, place, per_block)
        k.code.loop(0, self.vectors, 1, lambda vector: self._add_outliers(readers, k.size(first), vector))

    def _add_runs(self, readers: dense.Readers, place: Dim, per_block: Dim) -> None:
        k, (*outer, last), length = self.k, self.depth, (self.run + 1) * self.width
        axes, runs = [*outer, Axis(k.symbol(), last.size // self.run)], self.depth_size // self.run
        step = ravel([axis.symbol.dim for axis in axes], [axis.size for axis in axes])
        start = k.size((self.batch.dim * self.panels + self.panel.dim) * runs * length)
        # The tiles of a panel share out the fetching of the next one from memory.
        share = dims.ceil_div(length, dims.maximum(per_block, 1))
        ahead, pace = start + k.size((length + place * share) * runs), k.size(share)

        def nest(level: int) -> None:
            if level < len(axes):
                k.loop(axes[level].symbol, 0, k.size(axes[level].size), lambda: nest(level + 1))
                return
            for line in range(0, length // _FEW_TILES, LINE):
                self._table(1).prefetch((ahead + k.size(step) * pace + line) * 4, locality=2)
            add = self._add_short_run if self.run <= _SHORT_RUN else self._add_long_run
            add(readers, start + k.size(step * length), k.size(axes[-1].symbol.dim * self.run))

        nest(0)

    def _add_short_run(self, readers: dense.Readers, position: Value, first: Value) -> None:
        """Its weights take the registers, and the rows pass by them one by one."""
        starts, *words = (self._weights(position + number * self.width) for number in range(self.run + 1))
        ones = self._ones()
        for row, read in enumerate(readers):
            halves = starts
            for offset, weights in enumerate(words):
                halves = self._add_word([read], first + offset, weights, halves)
            self._widen(halves, row * self.width, ones)

    def _add_long_run(self, readers: dense.Readers, position: Value, first: Value) -> None:
        """The sums of all rows take the registers."""

        def two_words(number: Value, *halves: Value) -> Sequence[Value]:
            sums: Sequence[Value] = halves
            for at in (number, number + 1):
                sums = self._add_word(readers, first + at, self._weights(position + (at + 1) * self.width), sums)
            return sums

        self._widen(
            self.k.code.loop(0, self.run, 2, two_words, self._weights(position) * len(readers)), 0, self._ones()
        )

    def _weights(self, position: Value) -> list[Value]:
        k, places = self.k, range(0, self.width, self.k.lanes)
        return [self._table(1).load_words((position + at) * 4, self.dot, k.lanes) for at in places]

    def _add_word(
        self, readers: dense.Readers, word: Value, weights: Sequence[Value], halves: Sequence[Value]
    ) -> list[Value]:
        code = self.k.code
        sums: list[Value] = []
        with self.k.bound({self.depth[-1].symbol: word}):
            for read in readers:
                spread = code.spread(read(), self.k.lanes)
                for weight in weights:
                    half = retyped(code, halves[len(sums)], _I16)
                    sums.append(retyped(code, settled(code, half + multiply_pairs(code, spread, weight)), I32))
        return sums

    def _ones(self) -> Value:
        """LLVM would load a constant anew for each use."""
        return settled(self.k.code, self.k.code.constant(1, _I16, 2 * self.k.lanes))

    def _widen(self, halves: Sequence[Value], start: int, ones: Value) -> None:
        k = self.k
        for at, half in zip(itertools.count(start, k.lanes), halves):
            self.tile.store(self.tile.load(at, k.lanes) + add_halves(k.code, retyped(k.code, half, _I16), ones), at)

    def _add_outliers(self, readers: dense.Readers, first: Value, vector: Value) -> None:
        k, code, firsts, places, moved = self.k, self.k.code, *map(self._table, (3, 4, 5))
        ones = self._ones()
        spots = [vector * k.lanes + row * self.width for row in range(len(readers))]

        def one_outlier(number: Value, *totals: Value) -> list[Value]:
            weights = moved.load_words(number * (4 * k.lanes), self.dot, k.lanes)
            place = (code.cast(places.load(number * len(self.depth) + at), np.int64) for at in range(len(self.depth)))
            with k.bound({axis.symbol: at for axis, at in zip(self.depth, place, strict=True)}):
                products = (multiply_pairs(code, code.spread(read(), k.lanes), weights) for read in readers)
                pairs = zip(totals, products, strict=True)
                return [settled(code, total + add_halves(code, product, ones)) for total, product in pairs]

        start, stop = (code.cast(firsts.load(first + vector + at), np.int64) for at in (0, 1))
        totals = code.loop(start, stop, 1, one_outlier, [self.tile.load(at, k.lanes) for at in spots])
        for at, total in zip(spots, totals, strict=True):
            self.tile.store(total, at)


def paired_dense(k: CpuKernel, node: Tensor) -> None:
    _PairedDense(k, node).emit()
