"""Kernels for matrix products, and so for convolutions and attention: an operand may be any expression.

`product` is `dense` with operands that need not be stored. A program has two kernels for it, and the sizes pick one.
"""

from __future__ import annotations

from ortkiln.backends.codegen.expressions import LITERAL, SIZE, Expression
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.gpu.kernels.kernel import GpuKernel
from ortkiln.backends.gpu.kernels.teams import Team
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.core import F32, I8, I32, U8, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.op import Op, OpKind

_THIN, _SMALL = 4, 256  # a side and an area of a result that would leave a tile mostly empty
_PACKED_RUN = 8  # neighbouring quantized weights that a thread takes, which share their bytes and their scale

PRODUCT = Op("product", OpKind.KERNEL, ops.ContractAttrs, main_operands=2, products=ops.contraction_products)


class Product:
    """A `product` or a `block_dense` as matrices."""

    def __init__(self, k: GpuKernel, node: Tensor) -> None:
        self.k, self.node = k, node
        a, b = node.args[:2]
        batch, depth = node.get(ops.ContractAttrs)[:2] if node.op is PRODUCT else (0, 1)
        self._shapes = node.shape[:batch], node.shape[batch:-1], a.shape[a.rank - depth :]
        self.batches, self.rows, self.depth = map(dims.product, self._shapes)
        self.columns = node.shape[-1]
        self.dtype = I32 if (a.dtype, b.dtype) == (U8, I8) else a.dtype  # of the sums
        self.is_thin: Dim = 1
        if self.dtype.itemsize == 4:
            narrow = dims.at_most(dims.minimum(self.rows, self.columns), _THIN)
            self.is_thin = dims.any_of(
                narrow, dims.at_most(self.rows * self.columns, _SMALL), dims.equal(self.depth, 0)
            )
        k.counts[self.depth] = None

    def left(self, batch: Dim, row: Dim, depth: Dim) -> Expression:
        index = (
            at for flat, shape in zip((batch, row, depth), self._shapes, strict=True) for at in unravel(flat, shape)
        )
        return self.k.expressions.element(self.node.args[0], tuple(index))

    def right(self, batch: Dim, column: Dim, depth: Dim) -> Expression:
        if self.node.op is fused.BLOCK_DENSE:
            return self._dequantized(column, depth)
        index = (*unravel(batch, self._shapes[0]), *unravel(depth, self._shapes[2]), column)
        return self.k.expressions.element(self.node.args[1], index)

    def _dequantized(self, column: Dim, depth: Dim) -> Expression:
        make, element = self.k.expressions.make, self.k.expressions.element
        bits = self.node.get(fused.BlockDenseAttrs).bits
        steps, scales, zeros = self.node.args[1:4]
        per_byte = 8 // bits
        block, byte = unravel(depth // per_byte, steps.shape[1:])
        shift = make(ops.CAST, U8, [make(SIZE, I32, dim=depth % per_byte * bits)])
        step = make(ops.SHR, U8, [element(steps, (column, block, byte)), shift])
        step = make(ops.AND, U8, [step, make(LITERAL, U8, payload=2**bits - 1)])
        scale, zero = (make(ops.CAST, F32, [element(x, (column, block))]) for x in (scales, zeros))
        return make(ops.MUL, F32, [make(ops.SUB, F32, [make(ops.CAST, F32, [step]), zero]), scale])

    def widened(self, operand: Expression) -> Value:
        return self.k.apply(ops.CAST, self.dtype, [self.k.value(operand)])

    def write(self, total: Value, batch: Dim, row: Dim, column: Dim) -> None:
        index = (*unravel(batch, self._shapes[0]), *unravel(row, self._shapes[1]), column)
        self.k.store(self.k.finish(self.node, total, index), ravel(index, self.node.shape))


def thin_product(k: GpuKernel, node: Tensor) -> None:
    """A team for each element. With few rows or columns, the time goes to reading the other operand once."""
    product, anywhere = Product(k, node), k.symbol().dim
    if product.is_thin == 0:
        return
    run = _PACKED_RUN if node.op is fused.BLOCK_DENSE and product.depth % _PACKED_RUN == 0 else 1
    along_columns = k.is_contiguous(lambda column: product.right(anywhere, column, anywhere * 2))
    team = Team(
        k, node.size, product.depth // run, interleaved=along_columns and dims.estimate(product.columns) > _THIN
    )

    def one_element(number: Dim) -> None:
        batch, row, column = map(k.let, unravel(number, (product.batches, product.rows, product.columns)))

        def take_in(at: Dim, total: Value) -> list[Value]:
            for depth in (at * run + offset for offset in range(run)):
                a, b = product.left(batch, row, depth), product.right(batch, column, depth)
                total = k.code.add_product(product.widened(a), product.widened(b), total)
            return [total]

        zero = k.code.constant(0, product.dtype)
        total = team.join(ops.ADD, *k.loop(team.member, product.depth // run, team.size, take_in, [zero]))
        team.once(lambda: product.write(total, batch, row, column))

    team.launch(one_element, enabled=product.is_thin)
