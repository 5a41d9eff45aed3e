"""What the kernels for products share: dividing the result into tiles, and applying the epilogue to a tile's sums."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from ortkiln.backends.codegen.expressions import LOAD, Expression
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.graph import dims, ops
from ortkiln.graph.core import DType, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.indexing import unravel
from ortkiln.steps.calls import RESULT
from ortkiln.steps.records import THREADS

LINE = 16  # words in a cache line
# The rows of a block stay in the second-level cache while every panel passes. This is their number of words.
_BLOCK = 64 * 1024
_CHUNKED_TILES = 16  # that share a chunk of weights


class Tiles(ABC):
    """Tiles are numbered by batch, block of rows, panel and then row. Each workgroup takes a run of them.

    A panel too deep for the second-level cache is taken in chunks, and a block's sums then wait in scratch memory.
    """

    weights_cost = 2  # of fetching a vector of weights, in rows; a tile of fewer waits for that

    def __init__(
        self, k: CpuKernel, node: Tensor, *, width: int, height: int, depth: Dim, sums: DType, chunks: int = 1
    ) -> None:
        self.k, self.node = k, node
        batch = node.get(ops.ContractAttrs).batch if node.op.attrs is ops.ContractAttrs else 0
        self.batch_shape, row_shape = node.shape[:batch], node.shape[batch:-1]
        self.rows, self.columns = dims.product(row_shape), node.shape[-1]
        self.panels, self.width, self.vectors = node.args[1].shape[batch], width, width // k.lanes
        self.height, self.depth_size = min(height, max(dims.bounds(self.rows)[1], 1)), depth
        self.chunks = chunks if dims.bounds(self.rows)[1] > self.height else 1
        self.chunk, self.batch, self.panel, self.first_row, self.row, self.column = (k.symbol() for _ in range(6))
        self.index = unravel(self.batch.dim, self.batch_shape) + unravel(self.row.dim, row_shape)
        self.tile = k.scratch(sums, self.height * width * (1 if self.chunks == 1 else _CHUNKED_TILES))

    @abstractmethod
    def _tile(self, left: Value, place: Dim, per_block: Dim) -> None:
        """Computes tile `place` of a block. `left` rows remain from `first_row` on."""

    def emit(self) -> None:
        k, code, height = self.k, self.k.code, self.height
        tiles = dims.ceil_div(self.rows, height)
        most = dims.maximum(_BLOCK // (height * dims.maximum(self.depth_size, 1)), 4)
        blocks = dims.ceil_div(tiles, most if self.chunks == 1 else _CHUNKED_TILES)
        # Workers that divide the rows find them where their last kernel left them, but each reads all the weights.
        even = dims.ceil_div(blocks, THREADS.dim) * THREADS.dim
        blocks = dims.select(
            dims.all_of(dims.less(self.columns, 4 * self.rows), dims.at_most(4 * even, tiles)), even, blocks
        )
        per_block = dims.ceil_div(tiles, dims.maximum(blocks, 1))
        space = (dims.product(self.batch_shape), blocks, self.panels)
        number, place = k.symbol(), k.symbol()
        batch, block, panel = unravel(number.dim, space)

        cost = self.depth_size * self.vectors * dims.maximum(dims.minimum(self.rows, height), self.weights_cost) + 200
        # With few rows, time goes to waiting for weights, and each workgroup starts with none of them fetched.
        per_worker = dims.clamp(tiles // 4, 1, 4)
        first, last = k.share(dims.product(space) * per_block, dims.ceil_div(cost, 2), per_worker)
        length = k.size(per_block)

        def one_tile() -> None:
            start = k.size((block * per_block + place.dim) * height)
            with k.bound({self.first_row: start}):
                self._tile(k.size(self.rows) - start, place.dim, per_block)

        def one_panel() -> None:
            before = k.size(number.dim) * length
            start = code.apply(ops.MAX, first - before, 0)
            stop = code.apply(ops.MIN, last - before, k.size(dims.minimum(per_block, tiles - block * per_block)))
            with k.bound({self.batch: k.size(batch), self.panel: k.size(panel)}):
                self._each_chunk(lambda: k.loop(place, start, stop, one_tile))

        k.loop(number, k.quotient(first, length), k.quotient(last + length - 1, length), one_panel)

    def _each_chunk(self, body: Callable[[], list[Value]]) -> None:
        if self.chunks == 1:
            body()
        else:
            self.k.loop(self.chunk, 0, self.chunks, body)

    def _finish(self, height: Value, sums: Value | int = 0) -> None:
        """Applies the epilogue in a loop over the tile, which keeps the code small and costs next to nothing."""
        # Whole vectors, where the columns allow: AVX2 has no masks for bytes.
        whole = (
            self.columns // self.k.lanes if isinstance(self.columns, int) and self.columns % self.k.lanes == 0 else 0
        )
        with self.k.widened(math.gcd(self.vectors, 4, whole)):
            self._apply_epilogue(height, sums)

    def _epilogue_operands(self, column: Dim) -> tuple[list[Expression], Dim]:
        """The extras at a column of the current row, and the result's offset there."""
        extras = [self.k.expressions.operand(extra, (*self.index, column)) for extra in self.node.extras]
        return extras, (self.batch.dim * self.rows + self.row.dim) * self.columns + column

    def _prefetch_epilogue(self, height: Value) -> None:
        """A shallow product would spend much of its time waiting for the result's memory and a residual's."""
        k, first = self.k, self.k.size(self.first_row.dim)
        extras, offset = self._epilogue_operands(self.panel.dim * self.width)
        places = [(k.buffer(RESULT, self.node.dtype), offset)]
        for extra in extras:
            if extra.kind is LOAD and extra.dim == offset:
                places.append((k.buffer(extra.payload, extra.dtype), offset))

        def one_row() -> None:
            for memory, start in places:
                for at in range(0, self.width, 4 * LINE // memory.dtype.itemsize):
                    memory.prefetch(k.size(start + at), locality=2)

        k.loop(self.row, first, first + height, one_row)

    def _apply_epilogue(self, height: Value, sums: Value | int) -> None:
        k, code, node = self.k, self.k.code, self.node
        extras, offset = self._epilogue_operands(self.column.dim + k.lane.dim)
        first_row, first_column = k.size(self.first_row.dim), k.size(self.panel.dim * self.width)
        stop = code.apply(ops.MIN, first_column + self.width, k.size(self.columns))

        def one_vector() -> None:
            inside = (k.size(self.row.dim) - first_row) * self.width + (k.size(self.column.dim) - first_column)
            value = k.finish(node.epilogue, self.tile.load(inside + sums, k.lanes), extras)
            k.store(k.buffer(RESULT, node.dtype), offset, value)

        def one_row() -> None:
            for extra in extras:
                k.hoist(extra, self.column, k.lane)
            k.vector_loop(self.column, self.columns, one_vector, part=(first_column, stop))

        k.loop(self.row, first_row, first_row + height, one_row)
