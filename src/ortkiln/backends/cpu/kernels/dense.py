"""The kernel for `dense`: matrix products and, as its left operand may be any view, convolutions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.dots import accumulate_matrix
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.microkernel import Axis, accumulate, free_registers, scalar_readers, unrolling
from ortkiln.backends.cpu.kernels.tiles import LINE, Tiles
from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I32, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.indexing import ravel
from ortkiln.targets import MOST_ROWS, Dot, InstructionSet

_CHUNK = 48 * 1024  # words of weights
_SHALLOW = 256  # words of depth, up to which the epilogue's memory is fetched ahead
_LOW = 3  # rows. Such a tile is busy loading, so prefetches only delay it, even with weights from memory.
_STEPS_AHEAD = 8  # how early weights are fetched from the second-level cache

Readers: TypeAlias = Sequence[Callable[[], Value]]


def pack(g: Graph, node: Tensor, isa: InstructionSet) -> Tensor:
    """The same node, with its right operand in panels as wide as a tile: `[batch..., panel, depth..., column, word]`.

    The last depth axis counts words, and a word's elements are the last axis. For products of matrices, a
    word is twice as long.
    """
    a, b, *extras = node.args
    batch, columns = node.get(ops.ContractAttrs).batch, b.shape[-1]
    width = tile_width(isa, columns)
    panels = dims.ceil_div(columns, width)
    padding = [0] * (b.rank - 1) + [dims.maximum(panels * width - columns, 0)]
    b = g.pad(b, [0] * b.rank, padding)
    dot = node.get(ops.ContractAttrs).dot
    in_matrices = isa.has_matrices and dot is not Dot.FLOAT and a.dtype != I32 and b.shape[-2] % (2 * dot.group) == 0
    group = dot.group * (2 if in_matrices else 1)
    b = g.node(ops.RESHAPE, [b], (*b.shape[:-2], b.shape[-2] // group, group, panels, width), b.dtype)
    b = g.transpose(b, [*range(batch), b.rank - 2, *range(batch, b.rank - 3), b.rank - 1, b.rank - 3])
    return g.like(node, [a, b, *extras])


def tile_width(isa: InstructionSet, columns: Dim) -> int:
    """The width that wastes the least on padding, on streaming weights, and on broadcasts."""

    def time(vectors: int) -> float:
        rows = isa.tile_rows(vectors)
        return -(-dims.estimate(columns) // (vectors * isa.lanes)) * vectors * (1 + 1.5 / rows + 0.35 / vectors)

    return min(range(isa.tile_vectors, 0, -1), key=time) * isa.lanes


def _chunks(sizes: Sequence[Dim], width: int) -> int:
    """Into how many equal parts to cut the first axis of the depth."""
    depth, first = dims.product(sizes), sizes[0]
    if not isinstance(depth, int) or not isinstance(first, int):
        return 1
    least = -(-depth * width // _CHUNK)
    return next((count for count in range(min(least, first), 2 * least + 1) if first % count == 0), 1)


class DenseTiles(Tiles):
    def __init__(self, k: CpuKernel, node: Tensor, *, height: int = 0) -> None:
        """`height` is for a subclass with a tile of its own, which takes no chunks."""
        assert k.target.isa
        a, packed = node.args[:2]
        self.dot: Dot = node.get(ops.ContractAttrs).dot
        group = 1 if a.dtype == I32 else dims.static(packed.shape[-1])  # the left operand may be words already
        sizes = [*a.shape[a.rank - node.get(ops.ContractAttrs).depth : -1], a.shape[-1] // group]
        width = dims.estimate(packed.shape[-2])
        super().__init__(
            k,
            node,
            width=width,
            height=height or k.target.isa.tile_rows(width // k.lanes),
            depth=dims.product(sizes),
            sums=F32 if self.dot in (Dot.FLOAT, Dot.BFLOAT16) else I32,
            chunks=1 if height else _chunks(sizes, width),
        )
        sizes[0] //= self.chunks
        self.depth = [Axis(k.symbol(), size) for size in sizes]
        self.chunk_number = self.chunk.dim if self.chunks > 1 else 0
        places: list[Dim] = [axis.symbol.dim for axis in self.depth]
        places[0] += self.chunk_number * sizes[0]
        *outer, word = places
        self.left = k.expressions.element(a, (*self.index, *outer, word * group))
        self.right = k.expressions.element(packed, (0,) * packed.rank)

    def _tile(self, left: Value, place: Dim, per_block: Dim) -> None:
        """A last, partial tile runs on the lowest variant that covers it, and repeats its last row."""
        k, rest = self.k, self.rows % self.height
        sums = k.size(place * self.height * self.width if self.chunks > 1 else 0)
        if isinstance(rest, int):
            heights = sorted({rest or self.height, self.height})
        else:
            heights = sorted({1, (self.height + 1) // 2, self.height})

        def variant(choices: list[int]) -> Callable[[], None]:
            def emit() -> None:
                if len(choices) == 1:
                    with k.shareable():
                        self._multiply(self._rows(choices[0], exact=isinstance(rest, int)), sums, place, per_block)
                else:
                    self.k.code.branch(left > choices[0], variant(choices[1:]), variant(choices[:1]))

            return emit

        height = k.code.apply(ops.MIN, left, self.height)
        if dims.estimate(self.depth_size) <= _SHALLOW:
            self._prefetch_epilogue(height)
        variant(heights)()
        is_last = k.size.holds(dims.equal(self.chunk_number, self.chunks - 1))
        k.code.branch(is_last, lambda: self._finish(height, sums))

    def _rows(self, height: int, *, exact: bool) -> list[Dim]:
        rows = [self.first_row.dim + row for row in range(height)]
        if not exact:
            rows[1:] = [dims.minimum(row, dims.maximum(self.rows - 1, 0)) for row in rows[1:]]
        return rows

    def _multiply(self, rows: Sequence[Dim], sums: Value, place: Dim, per_block: Dim) -> None:
        k, code, width, height = self.k, self.k.code, self.width, len(rows)
        scalars = scalar_readers(k, self.left, self.row, rows, self.depth, self.dot)
        weights, depth = k.buffer(self.right.payload, self.right.dtype), self.depth_size // self.chunks
        group = self.dot.group  # positions count words
        start = k.size(
            ((self.batch.dim * self.panels + self.panel.dim) * self.chunks + self.chunk_number) * depth * width
        )
        step = ravel([axis.symbol.dim for axis in self.depth], [axis.size for axis in self.depth])

        # The tiles of a panel share out the fetching of the next one, or of its next chunk, from memory.
        share = dims.ceil_div(width, dims.maximum(per_block, 1))
        ahead, pace = start + k.size((width + place * share) * depth), k.size(share)
        lines = max(unrolling(self.depth[-1].size) * width // LINE // 2, 1)
        fetches = height > _LOW

        def prefetch() -> None:
            position = ahead + k.size(step) * pace
            for line in range(lines):
                weights.prefetch((position + line * LINE) * group, locality=2)

        def columns() -> list[Value]:
            position = start + k.size(step * width)
            for line in range(0, width if fetches else 0, LINE):
                weights.prefetch((position + (_STEPS_AHEAD * width + line)) * group, locality=3)
            return [weights.load_words((position + at) * group, self.dot, k.lanes) for at in range(0, width, k.lanes)]

        free_registers(k)
        places = [sums + at for at in range(0, height * width, k.lanes)]
        totals = zeros = [code.constant(0, self.tile.dtype, k.lanes)] * len(places)
        if self.chunks > 1:
            resumes = k.size(self.chunk_number) > 0
            totals = code.branch(resumes, lambda: [self.tile.load(at, k.lanes) for at in places], lambda: zeros)
        totals = accumulate(k, self.depth, scalars, columns, totals, prefetch if fetches else None, self.dot)
        for at, total in zip(places, totals, strict=True):
            self.tile.store(total, at)


class _MatrixTiles(DenseTiles):
    """For Arm's products of matrices. A register holds the sums of two rows and two columns."""

    def _multiply(self, rows: Sequence[Dim], sums: Value, place: Dim, per_block: Dim) -> None:
        k, code, isa, width, dot = self.k, self.k.code, self.k.target.isa, self.width, self.dot
        assert isa
        readers = scalar_readers(k, self.left, self.row, rows, self.depth, dot, words=2)
        weights, pairs = k.buffer(self.right.payload, self.right.dtype), range(0, len(rows), 2)
        start = k.size((self.batch.dim * self.panels + self.panel.dim) * self.depth_size * width)
        step = ravel([axis.symbol.dim for axis in self.depth], [axis.size for axis in self.depth])

        def nest(level: int, *carried: Value) -> list[Value]:
            if level < len(self.depth):
                return k.loop(
                    self.depth[level].symbol, 0, k.size(self.depth[level].size), partial(nest, level + 1), carried
                )
            words, position = [read() for read in readers], start + k.size(step * width)
            lines = [code.shuffle(words[row], words[min(row + 1, len(rows) - 1)], range(4)) for row in pairs]
            columns = [weights.load_words((position + at) * (2 * dot.group), dot, 4) for at in range(0, width, 2)]
            operands = zip(carried, itertools.product(columns, lines), strict=True)
            return [accumulate_matrix(code, isa, dot, total, line, column) for total, (column, line) in operands]

        free_registers(k)
        totals = nest(0, *[code.constant(0, self.tile.dtype, 4)] * (len(pairs) * width // 2))
        for row, column in itertools.product(range(len(rows)), range(0, width, 4)):
            low, high = (totals[(column // 2 + half) * len(pairs) + row // 2] for half in (0, 1))
            self.tile.store(code.shuffle(low, high, [2 * (row % 2) + at for at in (0, 1, 4, 5)]), row * width + column)


def dense(k: CpuKernel, node: Tensor) -> None:
    if node.args[1].shape[-1] == node.get(ops.ContractAttrs).dot.group:
        DenseTiles(k, node).emit()
    else:
        _MatrixTiles(k, node, height=MOST_ROWS).emit()
