"""The kernel for `dense`: matrix products and, as its left operand may be any view, convolutions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ortkiln.backends.iree.kernels.expressions import Expression
from ortkiln.backends.iree.kernels.kernel import RESULT, Kernel
from ortkiln.backends.iree.kernels.memory import Memory
from ortkiln.backends.iree.kernels.microkernel import Axis, accumulate, scalar_readers, unrolling
from ortkiln.backends.iree.mlir import Value
from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I32, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.fused import extras_of
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.targets import Dot, InstructionSet

_LINE = 16  # words in a cache line
# The rows of a block stay in the second-level cache while every panel passes. This is their number of words.
_BLOCK = 64 * 1024
_CHUNK, _CHUNKED_TILES = 48 * 1024, 16  # the words of weights in a chunk, and the tiles that share it
_SHALLOW = 256  # words of depth
_STEPS_AHEAD = 8  # how early weights are fetched from the second-level cache


def pack(g: Graph, node: Tensor, isa: InstructionSet) -> Tensor:
    """The same node, with its right operand in panels as wide as a tile: `[batch..., panel, depth..., column, word]`.

    The last depth axis counts words, and a word's elements are the last axis.
    """
    a, b, *extras = node.args
    batch, columns = node.attrs["batch"], b.shape[-1]
    width = _tile_vectors(isa, columns) * isa.lanes
    panels = dims.ceil_div(columns, width)
    padding = [0] * (b.rank - 1) + [dims.maximum(panels * width - columns, 0)]
    b = g.pad(b, [0] * b.rank, padding)
    group = node.attrs["dot"].group
    b = g.node("reshape", [b], (*b.shape[:-2], b.shape[-2] // group, group, panels, width), b.dtype)
    b = g.transpose(b, [*range(batch), b.rank - 2, *range(batch, b.rank - 3), b.rank - 1, b.rank - 3])
    return g.node("dense", [a, b, *extras], node.shape, node.dtype, **node.attrs)


def _tile_vectors(isa: InstructionSet, columns: Dim) -> int:
    """The width that wastes the least on padding, on streaming weights, and on broadcasts."""

    def time(vectors: int) -> float:
        rows = isa.tile_rows(vectors)
        return -(-dims.estimate(columns) // (vectors * isa.lanes)) * vectors * (1 + 1.5 / rows + 0.35 / vectors)

    return min(range(isa.tile_vectors, 0, -1), key=time)


def _chunks(sizes: Sequence[Dim], width: int) -> int:
    """Into how many equal parts to cut the first axis of the depth."""
    depth, first = dims.product(sizes), sizes[0]
    if not isinstance(depth, int) or not isinstance(first, int):
        return 1
    least = -(-depth * width // _CHUNK)
    return next((count for count in range(min(least, first), 2 * least + 1) if first % count == 0), 1)


class Dense:
    """Tiles are numbered by batch, block of rows, panel and then row. Each workgroup takes a run of them.

    A panel too deep for the second-level cache is taken in chunks. The sums of a block's tiles then wait on the stack.
    """

    chunks = 1

    def __init__(self, k: Kernel, node: Tensor) -> None:
        assert k.target.isa
        self.k, self.node = k, node
        a, packed = node.args[:2]
        batch = node.attrs["batch"]
        self.batch_shape, self.row_shape = node.shape[:batch], node.shape[batch:-1]
        self.rows, self.columns = dims.product(self.row_shape), node.shape[-1]
        self.panels, self.width = packed.shape[batch], dims.estimate(packed.shape[-2])
        self.vectors = self.width // k.lanes
        self.height = min(k.target.isa.tile_rows(self.vectors), max(dims.bounds(self.rows)[1], 1))
        sizes = list(packed.shape[batch + 1 : -2])
        self.depth_size = dims.product(sizes)
        self.chunks = _chunks(sizes, self.width) if dims.bounds(self.rows)[1] > self.height else 1
        sizes[0] //= self.chunks
        self.chunk, self.depth = k.symbol(), [Axis(k.symbol(), size) for size in sizes]
        self.chunk_number = self.chunk.dim if self.chunks > 1 else 0

        self.batch, self.panel, self.first_row, self.row, self.column = (k.symbol() for _ in range(5))
        self.index = unravel(self.batch.dim, self.batch_shape) + unravel(self.row.dim, self.row_shape)
        self.dot: Dot = node.attrs["dot"]
        places: list[Dim] = [axis.symbol.dim for axis in self.depth]
        places[0] += self.chunk_number * sizes[0]
        *outer, word = places
        self.left = k.expressions.element(a, (*self.index, *outer, word * self.dot.group))
        self.right = k.expressions.element(packed, (0,) * packed.rank)
        self.tile = Memory.on_stack(
            k.code,
            F32 if self.dot in (Dot.FLOAT, Dot.BFLOAT16) else I32,
            self.height * self.width * (1 if self.chunks == 1 else _CHUNKED_TILES),
        )

    def emit(self) -> None:
        k, code, height = self.k, self.k.code, self.height
        tiles = dims.ceil_div(self.rows, height)
        most = dims.maximum(_BLOCK // (height * dims.maximum(self.depth_size, 1)), 4)
        blocks = dims.ceil_div(tiles, most if self.chunks == 1 else _CHUNKED_TILES)
        per_block = dims.ceil_div(tiles, dims.maximum(blocks, 1))
        space = (dims.product(self.batch_shape), blocks, self.panels)
        number, place = k.symbol(), k.symbol()
        batch, block, panel = unravel(number.dim, space)

        cost = self.depth_size * (height * self.vectors // 2) + 100
        # With few rows, time goes to waiting for weights, and each workgroup starts with none of them fetched.
        per_worker = dims.clamp(tiles // 4, 1, 4)
        first, last = k.share(dims.product(space) * per_block, dims.ceil_div(cost, 4), per_worker)
        length = k.size(per_block)

        def one_tile() -> None:
            start = k.size((block * per_block + place.dim) * height)
            with k.bound({self.first_row: start}):
                self._tile(k.size(self.rows) - start, place.dim, per_block)

        def one_panel() -> None:
            before = k.size(number.dim) * length
            start = code.apply("max", first - before, 0)
            stop = code.apply("min", last - before, k.size(dims.minimum(per_block, tiles - block * per_block)))
            with k.bound({self.batch: k.size(batch), self.panel: k.size(panel)}):
                self._each_chunk(lambda: k.loop(place, start, stop, one_tile))

        k.loop(number, k.pinned(first / length), (last + length - 1) / length, one_panel)

    def _each_chunk(self, body: Callable[[], list[Value]]) -> None:
        if self.chunks == 1:
            body()
        else:
            self.k.loop(self.chunk, 0, self.chunks, body)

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
                    self._multiply(choices[0], sums, place, per_block, exact=isinstance(rest, int))
                else:
                    self.k.code.branch(left > choices[0], variant(choices[1:]), variant(choices[:1]))

            return emit

        height = k.code.apply("min", left, self.height)
        if dims.estimate(self.depth_size) <= _SHALLOW:
            self._prefetch_epilogue(height)
        variant(heights)()
        is_last = k.size.holds(dims.equal(self.chunk_number, self.chunks - 1))
        k.code.branch(is_last, lambda: self._finish(height, sums))

    def _multiply(self, height: int, sums: Value, place: Dim, per_block: Dim, *, exact: bool) -> None:
        k, code, width = self.k, self.k.code, self.width
        rows = [self.first_row.dim + row for row in range(height)]
        if not exact:
            rows[1:] = [dims.minimum(row, dims.maximum(self.rows - 1, 0)) for row in rows[1:]]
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
        lines = max(unrolling(self.depth[-1].size) * width // _LINE // 2, 1)

        def prefetch() -> None:
            position = ahead + k.size(step) * pace
            for line in range(lines):
                weights.prefetch((position + line * _LINE) * group, locality=2)

        def columns() -> list[Value]:
            position = start + k.size(step * width)
            for line in range(0, width, _LINE):
                weights.prefetch((position + (_STEPS_AHEAD * width + line)) * group, locality=3)
            return [weights.load_words((position + at) * group, self.dot, k.lanes) for at in range(0, width, k.lanes)]

        places = [sums + at for at in range(0, height * width, k.lanes)]
        totals = zeros = [code.constant(0, self.tile.dtype, k.lanes)] * len(places)
        if self.chunks > 1:
            resumes = k.size(self.chunk_number) > 0
            totals = code.branch(resumes, lambda: [self.tile.load(at, k.lanes) for at in places], lambda: zeros)
        totals = accumulate(k, self.depth, scalars, columns, totals, prefetch, self.dot)
        for at, total in zip(places, totals, strict=True):
            self.tile.store(total, at)

    def _finish(self, height: Value, sums: Value | int = 0) -> None:
        """Applies the formula in a loop over the tile, which keeps the code small and costs next to nothing."""
        with self.k.widened(math.gcd(self.vectors, 4)):
            self._apply_formula(height, sums)

    def _epilogue_operands(self, column: Dim) -> tuple[list[Expression], Dim]:
        """The extras at a column of the current row, and the result's offset there."""
        extras = [self.k.expressions.operand(extra, (*self.index, column)) for extra in extras_of(self.node)]
        return extras, (self.batch.dim * self.rows + self.row.dim) * self.columns + column

    def _prefetch_epilogue(self, height: Value) -> None:
        """A shallow product would spend much of its time waiting for the result's memory and a residual's."""
        k, first = self.k, self.k.size(self.first_row.dim)
        extras, offset = self._epilogue_operands(self.panel.dim * self.width)
        places = [(k.buffer(RESULT, self.node.dtype), offset)]
        for extra in extras:
            if extra.kind == "load" and extra.dim == offset:
                places.append((k.buffer(extra.payload, extra.dtype), offset))

        def one_row() -> None:
            for memory, start in places:
                for at in range(0, self.width, 4 * _LINE // memory.dtype.itemsize):
                    memory.prefetch(k.size(start + at), locality=2)

        k.loop(self.row, first, first + height, one_row)

    def _apply_formula(self, height: Value, sums: Value | int) -> None:
        k, code, node = self.k, self.k.code, self.node
        extras, offset = self._epilogue_operands(self.column.dim + k.lane.dim)
        first_row, first_column = k.size(self.first_row.dim), k.size(self.panel.dim * self.width)
        stop = code.apply("min", first_column + self.width, k.size(self.columns))

        def one_vector() -> None:
            inside = (k.size(self.row.dim) - first_row) * self.width + (k.size(self.column.dim) - first_column)
            value = k.finish(node.attrs["formula"], self.tile.load(inside + sums, k.lanes), extras)
            k.store(k.buffer(RESULT, node.dtype), offset, value)

        def one_row() -> None:
            for extra in extras:
                k.hoist(extra, self.column, k.lane)
            k.vector_loop(self.column, self.columns, one_vector, part=(first_column, stop))

        k.loop(self.row, first_row, first_row + height, one_row)


def dense(k: Kernel, node: Tensor) -> None:
    Dense(k, node).emit()
