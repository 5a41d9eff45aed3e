"""Kernels for `block_dense`. Its weights stay packed, and are read as 32-bit words."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ortkiln.backends.codegen.arithmetic import instruction
from ortkiln.backends.codegen.expressions import LITERAL, LOAD, SIZE, Expression
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.gpu.kernels.kernel import GpuKernel
from ortkiln.backends.gpu.kernels.products import Product, store_finished
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.core import F32, I32, Tensor
from ortkiln.graph.dims import Dim

_TWO_TO_THE_23 = 0x4B000000  # as a float, whose last bit is worth 1
_BUSY_TEAMS = 512


class _BlockProduct(Product):
    def __init__(self, k: GpuKernel, node: Tensor) -> None:
        a, self._steps, self._scales, self._zeros = node.args[:4]
        attrs = node.get(fused.BlockDenseAttrs)
        contraction = ops.ContractAttrs(batch=0, depth=1, precision=attrs.precision)
        super().__init__(k, a, self._steps, contraction, partial(store_finished, k, node))
        self.columns, self._blocks, length = self._steps.shape
        self._bits, self._per_word, self._block_words = attrs.bits, 32 // attrs.bits, length // 4
        self._parts: dict[tuple[Dim, Dim], tuple[Expression, ...]] = {}

    def _word(self, column: Dim, word: Dim) -> tuple[Expression, ...]:
        """A word of a column's steps, and the scale and the zero point of its block."""
        make, element = self.k.expressions.make, self.k.expressions.element
        if (column, word) not in self._parts:
            byte = element(self._steps, (0, 0, 0))
            if byte.kind is LITERAL:
                steps = make(LITERAL, I32, payload=int(byte.payload) * 0x01010101)
            else:
                assert (byte.kind, byte.dim) == (LOAD, 0)
                steps = make(LOAD, I32, dim=column * self._blocks * self._block_words + word, payload=byte.payload)
            block = column, word // self._block_words
            scale, zero = make(ops.CAST, F32, [element(self._scales, block)]), element(self._zeros, block)
            self._parts[column, word] = steps, scale, make(ops.CAST, I32, [zero])
        return self._parts[column, word]

    def right(self, batch: Dim, column: Dim, depth: Dim) -> Expression:
        make, (steps, scale, zero) = self.k.expressions.make, self._word(column, depth // self._per_word)
        step = make(
            ops.SHR, I32, [steps, make(ops.CAST, I32, [make(SIZE, I32, dim=depth % self._per_word * self._bits)])]
        )
        step = make(ops.AND, I32, [step, make(LITERAL, I32, payload=2**self._bits - 1)])
        return make(ops.MUL, F32, [make(ops.CAST, F32, [make(ops.SUB, I32, [step, zero])]), scale])

    def _share(self) -> tuple[int, int, bool]:
        """A word of each of several columns, which then share the loads of the activations."""
        width = next((width for width in (8, 4) if dims.static(self.columns) >= width * _BUSY_TEAMS), 2)
        return width, self._per_word if self.depth % self._per_word == 0 else 1, False

    def _add_products(
        self, left: Sequence[Value], batch: Dim, columns: Sequence[Dim], depths: Sequence[Dim], totals: Sequence[Value]
    ) -> list[Value]:
        """Steps become floats by their bits, as GPUs convert integers several times more slowly than they add."""
        if len(depths) != self._per_word:
            return super()._add_products(left, batch, columns, depths, totals)
        code, sums = self.k.code, []
        exponent = code.hidden(code.constant(_TWO_TO_THE_23))
        for column, total in zip(columns, totals, strict=True):
            steps, scale, zero = map(self.k.value, self._word(column, depths[0] // self._per_word))
            offset, part = code.bitcast(zero | exponent, F32), code.constant(0, F32)
            for at, activation in enumerate(left):
                step = code.bitcast(((steps >> at * self._bits) & (2**self._bits - 1)) | exponent, F32)
                part = code.add_product(activation, instruction(code, ops.SUB, step, offset), part)
            sums.append(code.add_product(part, scale, total))
        return sums


def thin_block_product(k: GpuKernel, node: Tensor) -> None:
    _BlockProduct(k, node).in_teams()


def tiled_block_product(k: GpuKernel, node: Tensor) -> None:
    _BlockProduct(k, node).in_tiles()
