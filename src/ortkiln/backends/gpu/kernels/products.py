"""Kernels for matrix products, and so for convolutions: an operand may be any expression.

`product` is `dense` with operands that need not be stored. A program has two kernels for it, and the sizes pick one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from ortkiln.backends.codegen.expressions import Expression
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.gpu.kernels.kernel import RUN, GpuKernel
from ortkiln.backends.gpu.kernels.teams import Team
from ortkiln.backends.gpu.kernels.tiles import Operand, make_tile
from ortkiln.graph import dims, ops
from ortkiln.graph.core import I8, I32, U8, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.op import Op, OpKind

THIN, _SMALL = 4, 256  # a side and an area of a result that would leave a tile mostly empty
_BUSY_TILES = 256  # this many fill a GPU
_USUAL_ROWS = 512  # where their number is dynamic. Too large a tile costs more than too small a one.

PRODUCT = Op("product", OpKind.KERNEL, ops.ContractAttrs, main_operands=2, products=ops.contraction_products)


class Product:
    """A contraction as matrices. `store` takes a sum and its index."""

    def __init__(
        self, k: GpuKernel, a: Tensor, b: Tensor, attrs: ops.ContractAttrs, store: Callable[[Value, Shape], None]
    ) -> None:
        self.k, self._a, self._b, self._precision, self._store = k, a, b, attrs.precision, store
        inner = a.rank - attrs.depth
        self._shapes = a.shape[: attrs.batch], a.shape[attrs.batch : inner], a.shape[inner:]
        self.batches, self.rows, self.depth = map(dims.product, self._shapes)
        self.columns = b.shape[-1]
        self.dtype = I32 if (a.dtype, b.dtype) == (U8, I8) else a.dtype  # of the sums
        k.counts[self.depth] = None

    @property
    def is_thin(self) -> Dim:
        if self.dtype.itemsize != 4:
            return 1
        narrow = dims.at_most(dims.minimum(self.rows, self.columns), THIN)
        return dims.any_of(narrow, dims.at_most(self.rows * self.columns, _SMALL), dims.equal(self.depth, 0))

    def left(self, batch: Dim, row: Dim, depth: Dim) -> Expression:
        index = (
            at for flat, shape in zip((batch, row, depth), self._shapes, strict=True) for at in unravel(flat, shape)
        )
        return self.k.expressions.element(self._a, tuple(index))

    def right(self, batch: Dim, column: Dim, depth: Dim) -> Expression:
        index = (*unravel(batch, self._shapes[0]), *unravel(depth, self._shapes[2]), column)
        return self.k.expressions.element(self._b, index)

    def write(self, total: Value, batch: Dim, row: Dim, column: Dim) -> None:
        self._store(total, (*unravel(batch, self._shapes[0]), *unravel(row, self._shapes[1]), column))

    def in_teams(self) -> None:
        """A team for a few columns of a row. With few rows or columns, the time goes to reading the other operand."""
        if self.is_thin == 0:
            return
        k, code = self.k, self.k.code
        width, run, interleaved = self._share()
        shape, runs = (self.batches, self.rows, dims.ceil_div(self.columns, width)), self.depth // run
        team = Team(k, dims.product(shape), runs, interleaved=interleaved, width=width)

        def some_columns(number: Dim) -> None:
            batch, row, group = map(k.let, unravel(number, shape))
            columns = [group * width + at for at in range(width)]
            if self.columns % width != 0:
                columns = [k.let(dims.minimum(column, self.columns - 1)) for column in columns]

            def take_in(at: Dim, *totals: Value) -> list[Value]:
                depths = [at * run + offset for offset in range(run)]
                left = self._values([self.left(batch, row, depth) for depth in depths])
                return self._add_products(left, batch, columns, depths, totals)

            def write(at: Dim) -> None:
                total, column = totals[0], k.let(group * width + at)
                for other in range(1, width):
                    total = code.where(code.equal(k.size(at), other), totals[other], total)
                inside = dims.all_of(team.is_real, dims.less(column, self.columns))
                k.when(inside, lambda: self.write(total, batch, row, column))

            shares = k.loop(team.member, runs, team.size, take_in, [code.constant(0, self.dtype)] * width)
            totals = [team.join(ops.ADD, share) for share in shares]
            k.loop(team.member, width, team.size, write)

        team.launch(some_columns, enabled=self.is_thin)

    def _share(self) -> tuple[int, int, bool]:
        """The columns and the depths that a thread takes at once, and whether its team is interleaved."""
        anywhere = self.k.symbol().dim
        along_columns = self.k.is_contiguous(lambda column: self.right(anywhere, column, anywhere * 2))
        interleaved = along_columns and dims.estimate(self.columns) > THIN
        width = RUN if interleaved and self.columns % RUN == 0 and self.dtype.itemsize <= 4 else 1
        return width, RUN if self.depth % RUN == 0 else 1, interleaved

    def _values(self, elements: Sequence[Expression]) -> list[Value]:
        for at in range(0, len(elements), RUN):
            self.k.fetch(elements[at : at + RUN])
        return [self.k.apply(ops.CAST, self.dtype, [self.k.value(element)]) for element in elements]

    def _add_products(
        self, left: Sequence[Value], batch: Dim, columns: Sequence[Dim], depths: Sequence[Dim], totals: Sequence[Value]
    ) -> list[Value]:
        right, sums = self._values([self.right(batch, at, depth) for depth in depths for at in columns]), list(totals)
        for (a, at), b in zip(product(left, range(len(columns))), right, strict=True):
            sums[at] = self.k.code.add_product(a, b, sums[at])
        return sums

    def in_tiles(self) -> None:
        """A workgroup for each tile."""
        if self.is_thin == 1:
            return
        k = self.k
        tile = make_tile(k, self.dtype, self._precision, *self._tile_shape())
        shared = k.shared(I32, 2 * tile.slab_words)
        grid = self.batches, dims.ceil_div(self.rows, tile.rows), dims.ceil_div(self.columns, tile.columns)

        def one_tile(group: Dim) -> None:
            batch, down, right = map(k.let, unravel(group, grid))
            a = Operand(partial(self.left, batch), down * tile.rows, self.rows, self.depth)
            b = Operand(partial(self.right, batch), right * tile.columns, self.columns, self.depth)

            def write(total: Value, row: Dim, column: Dim) -> None:
                row, column = k.let(a.first + row), k.let(b.first + column)
                inside = dims.all_of(dims.less(row, self.rows), dims.less(column, self.columns))
                k.when(inside, lambda: self.write(total, batch, row, column))

            tile.hand_out(shared, tile.multiply(shared, a, b, self.depth, tile.zeros()), write)

        k.launch((1 - self.is_thin) * dims.product(grid), one_tile)

    def _tile_shape(self) -> tuple[int, int]:
        """A tall tile loads less for each multiplication, but there must be enough of them."""
        columns = 32 if dims.bounds(self.columns)[1] <= 32 else 64
        rows = self.rows if isinstance(self.rows, int) else max(dims.bounds(self.rows)[0], _USUAL_ROWS)
        tiles = max(dims.bounds(self.batches)[0], 1) * (rows // 128) * dims.ceil_div(self.columns, columns)
        return 128 if dims.estimate(tiles) >= _BUSY_TILES else 64, columns


def store_finished(k: GpuKernel, node: Tensor, total: Value, index: Shape) -> None:
    k.store(k.finish(node, total, index), ravel(index, node.shape))


def _product(k: GpuKernel, node: Tensor) -> Product:
    return Product(k, node.args[0], node.args[1], node.get(ops.ContractAttrs), partial(store_finished, k, node))


def thin_product(k: GpuKernel, node: Tensor) -> None:
    _product(k, node).in_teams()


def tiled_product(k: GpuKernel, node: Tensor) -> None:
    _product(k, node).in_tiles()
