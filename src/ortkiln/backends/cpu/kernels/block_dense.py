"""The kernels for `block_dense`, whose weights stay 4 or 8 bits wide in memory.

A few steps of the depth are unpacked into registers, and then all rows of a tile pass by them, with their sums in
scratch memory. So one row runs at the speed of memory, and many rows share the unpacking.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ortkiln.backends.codegen.memory import Memref
from ortkiln.backends.codegen.mlir import Code, Value, type_text
from ortkiln.backends.cpu.kernels import dots
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.loops import cost_of
from ortkiln.backends.cpu.kernels.tiles import LINE, Tiles
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import F32, I8, I32, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT
from ortkiln.targets import Dot, InstructionSet

_HEIGHT = 32
_CHUNK = 32  # the most products that are summed as integers; with 4-bit weights, half of them fit in 16 bits
_FLOAT_STEPS = 4  # of the depth, held in registers at a time
_AHEAD = 1024  # how many words early weights are fetched from memory
_WHOLE, _WHOLE_BITS = 1.5 * 2**23, 0x4B400000  # the lowest bits of a float near this one are its distance from it


class QuantizeAttrs(NamedTuple):
    block: int
    evens_first: bool
    factor: int


QUANTIZE_BLOCKS = Op("quantize_blocks", OpKind.KERNEL, QuantizeAttrs)


def pack(g: Graph, node: Tensor, isa: InstructionSet) -> Tensor:
    """The same node, with weights, scales and zero points as `[panel, depth, column]`, and its rows quantized."""
    a, steps, scales, zeros, *extras = node.args
    bits, (columns, blocks, length) = node.get(fused.BlockDenseAttrs).bits, map(dims.static, steps.shape)
    block = length * 8 // bits
    dot = _integer_dot(isa, bits) if node.get(fused.BlockDenseAttrs).rounds else Dot.FLOAT
    # The unpacked weights take half the registers.
    held = _FLOAT_STEPS if dot is Dot.FLOAT else _CHUNK // dot.group
    width = min(isa.registers // 2 // held, -(-columns // isa.lanes)) * isa.lanes
    panels = -(-columns // width)

    def in_panels(x: Tensor) -> Tensor:
        x = g.pad(x, [0, 0], [panels * width - columns, 0])
        return g.transpose(g.reshape(x, (panels, width, x.shape[1])), [0, 2, 1])

    # Whole words are moved, and the kernel makes do with the order of the weights in them.
    words = g.constant(np.ascontiguousarray(constant_value(steps)).reshape(columns, -1).view(I32))
    a = g.pad(a, [0] * a.rank, [0] * (a.rank - 1) + [blocks * block - a.shape[-1]])
    zero = scalar_value(zeros)
    if dot is not Dot.FLOAT:
        chunk, factor = min(block, _CHUNK), -1 if zero is None else _excess(dot, bits) - int(zero)
        shape = (blocks * block // chunk, *a.shape[:-1], chunk // 4 + 2)
        a = g.node(QUANTIZE_BLOCKS, [a], shape, I32, QuantizeAttrs(block, evens_first=bits == 4, factor=factor))
    operands = [a, in_panels(words), in_panels(scales), in_panels(zeros) if zero is None else g.constant(zero, F32)]
    return g.like(node, [*operands, *extras], node.get(fused.BlockDenseAttrs)._replace(dot=dot))


def _integer_dot(isa: InstructionSet, bits: int) -> Dot:
    """Without a dot product of bytes, x86 can still multiply them in pairs, but that saturates with 8-bit weights."""
    if Dot.INT8 in isa.dots:
        return Dot.INT8
    return Dot.UINT8_INT8 if Dot.UINT8_INT8 in isa.dots or (bits == 4 and Dot.INT16 in isa.dots) else Dot.FLOAT


def _excess(dot: Dot, bits: int) -> int:
    """What is taken off each weight so that the instruction can read it."""
    return 128 if dot is Dot.INT8 and bits == 8 else 0


def quantize_blocks(k: CpuKernel, node: Tensor) -> None:
    """Rounds each block of a row to int8, as the CPU provider does.

    The result is `[chunk, rows..., word]`. A chunk's bytes are followed by its scale and by `factor` times its sum.
    """
    code, [x], (block, evens_first, factor), number = k.code, node.args, node.get(QuantizeAttrs), k.symbol()
    words, rows = dims.static(node.shape[-1]) - 2, dims.product(x.shape[:-1])
    chunk, space = 4 * words, (rows, x.shape[-1] // block)
    row, place = unravel(number.dim, space)
    first, index = place * block + k.lane.dim, unravel(row, x.shape[:-1])
    elements = [k.expressions.element(x, (*index, first + at)) for at in range(0, block, k.lanes)]
    # The low halves of a word of 4-bit weights are its even steps.
    within = (0, 2, 4, 6, 1, 3, 5, 7) if evens_first else range(8)
    order, result = [start + at for start in range(0, chunk, 8) for at in within], k.buffer(RESULT, I32)

    def one_block() -> None:
        values = [k.vector(element) for element in elements]
        # As integers, magnitudes keep their order and NaN is the greatest, so it reaches the result by the scale.
        magnitudes = [code.bitcast(abs(value), I32) for value in values]
        top = code.bitcast(k.fold_lanes(ops.MAX, reduce(lambda a, b: code.apply(ops.MAX, a, b), magnitudes)), F32)
        inverse = code.where(127 / top < np.inf, 127 / top, 0)
        # An infinity has no steps, so it gives NaN, as in the CPU provider.
        scale = code.where(top < np.inf, top / 127, np.nan)
        steps = [code.bitcast(value * inverse + _WHOLE, I32) - _WHOLE_BITS for value in values]
        count = chunk // k.lanes
        for part in range(block // chunk):
            own = steps[part * count : (part + 1) * count]
            narrow = code.cast(_joined(code, own), I8)
            start = k.size(ravel((place * (block // chunk) + part, row, 0), (node.shape[0], rows, words + 2)))
            result.store(_as_type(code, code.shuffle(narrow, narrow, order), I32), start)
            result.store(code.bitcast(scale, I32), start + words)
            result.store(k.fold_lanes(ops.ADD, reduce(Value.__add__, own)) * factor, start + (words + 1))

    k.loop(number, *k.share(dims.product(space), len(elements) * (cost_of(elements[0]) + 6) + 24), one_block)


def _joined(code: Code, vectors: Sequence[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    low, high = _joined(code, vectors[: len(vectors) // 2]), _joined(code, vectors[len(vectors) // 2 :])
    return code.shuffle(low, high, range(2 * low.lanes))


def _as_type(code: Code, vector: Value, dtype: np.dtype[np.generic]) -> Value:
    lanes = vector.lanes * vector.dtype.itemsize // dtype.itemsize
    return code.pure(f"vector.bitcast {vector} : {vector.type} to {type_text(dtype, lanes)}", dtype, lanes)


def _sum_of_pairs(code: Code, isa: InstructionSet, total: Value, weights: Sequence[Value], a: Sequence[Value]) -> Value:
    """`total` plus a chunk's products with 4-bit weights, on x86 without VNNI. They are summed in 16 bits first."""
    name = "x86.avx512.pmaddubs.w.512" if total.lanes == 16 else "x86.avx2.pmadd.ub.sw"
    ones = code.constant(1, np.int16, 2 * total.lanes)
    pairs = (
        dots.intrinsic(code, name, ones, _as_type(code, unsigned, I8), _as_type(code, signed, I8))
        for unsigned, signed in zip(weights, a, strict=True)
    )
    sums = reduce(Value.__add__, pairs)
    return dots.accumulate_dot(code, isa, Dot.INT16, total, _as_type(code, sums, I32), _as_type(code, ones, I32))


class _BlockDense(Tiles):
    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        assert k.target.isa
        attrs = node.get(fused.BlockDenseAttrs)
        self.isa, self.bits, self.dot = k.target.isa, attrs.bits, attrs.dot
        _, words, width = map(dims.static, node.args[1].shape)
        depth, self.blocks = words * 32 // self.bits, dims.static(node.args[2].shape[1])
        super().__init__(k, node, width=width, height=_HEIGHT, depth=depth, sums=F32)
        self.block = depth // self.blocks
        self.zero = scalar_value(node.args[3])

    def _operand(self, position: int) -> Memref:
        tensor = self.node.args[position]
        return self.k.buffer(self.k.expressions.element(tensor, (0,) * tensor.rank).payload, tensor.dtype)

    def _tile(self, left: Value, place: Dim, per_block: Dim) -> None:
        k, code = self.k, self.k.code
        height, zero = code.apply(ops.MIN, left, self.height), code.constant(0, F32, k.lanes)
        code.loop(0, height * self.width, k.lanes, lambda at: self.tile.store(zero, at))
        add = self._add_floats if self.dot is Dot.FLOAT else self._add_integers
        code.loop(0, self.blocks, 1, lambda block: add(block, height))
        self._finish(height)

    def _across(self, position: int, step: Value) -> list[Value]:
        """One step of the depth of this panel of a packed operand."""
        k, memory = self.k, self._operand(position)
        start = k.size(self.panel.dim * self.node.args[position].shape[1] * self.width) + step * self.width
        for line in range(0, self.width, LINE):
            memory.prefetch(start + (_AHEAD + line), locality=2)
        return [memory.load(start + at, k.lanes) for at in range(0, self.width, k.lanes)]

    def _zeros(self, block: Value) -> list[Value]:
        if self.zero is not None:
            return [self.k.code.constant(self.zero, F32, self.k.lanes)] * self.vectors
        return [self.k.code.cast(self.k.code.cast(zero, I32), F32) for zero in self._across(3, block)]

    def _update_rows(self, height: Value, start: Value, stride: Dim, new: Callable[[Value, int, Value], Value]) -> None:
        """Replaces each vector of sums by `new(the row's offset in the left operand, the vector's number, sums)`."""
        lanes, step = self.k.lanes, self.k.size(stride)

        def one_row(row: Value) -> None:
            places = [row * self.width + at for at in range(0, self.width, lanes)]
            sums = [new(start + row * step, vector, self.tile.load(at, lanes)) for vector, at in enumerate(places)]
            for total, at in zip(sums, places, strict=True):
                self.tile.store(total, at)

        self.k.code.loop(0, height, 1, one_row)

    def _add_floats(self, block: Value, height: Value) -> None:
        k, code, bits, left = self.k, self.k.code, self.bits, self._operand(0)
        scales, zeros = self._across(2, block), [zero + _WHOLE for zero in self._zeros(block)]
        per_word, first = 32 // bits, k.size(self.first_row.dim * self.depth_size)

        def add_fields(words: Sequence[Value], start: Value, fields: range) -> None:
            weights = [
                [(code.bitcast(word >> at * bits & 2**bits - 1 | _WHOLE_BITS, F32) - zero) * scale for at in fields]
                for word, zero, scale in zip(words, zeros, scales, strict=True)
            ]

            def new(row: Value, vector: int, total: Value) -> Value:
                for at, weight in zip(fields, weights[vector], strict=True):
                    total = code.multiply_add(left.load(row + at), weight, total)
                return total

            self._update_rows(height, start, self.depth_size, new)

        def one_word(step: Value) -> None:
            words = self._across(1, step)
            for field in range(0, per_word, _FLOAT_STEPS):
                add_fields(words, first + step * per_word, range(field, field + _FLOAT_STEPS))

        count = self.block // per_word
        code.loop(block * count, (block + 1) * count, 1, one_word)

    def _add_integers(self, block: Value, height: Value) -> None:
        k, code, left, excess = self.k, self.k.code, self._operand(0), _excess(self.dot, self.bits)
        scales, zeros = self._across(2, block), [zero - excess for zero in self._zeros(block)]
        size = min(self.block, _CHUNK)
        groups, words = size // 4, size * self.bits // 32

        def unpacked(word: Value) -> list[Value]:
            if self.bits == 4:
                return [word & 0x0F0F0F0F, code.bitcast(code.bitcast(word, "u4") >> 4, I32) & 0x0F0F0F0F]
            return [word ^ 0x80808080 if excess else word]

        def one_chunk(chunk: Value) -> None:
            columns = zip(*(self._across(1, chunk * words + word) for word in range(words)), strict=True)
            weights = [[part for word in column for part in unpacked(word)] for column in columns]

            def new(row: Value, vector: int, total: Value) -> Value:
                *a, scale, offset = (code.spread(left.load(row + at), k.lanes) for at in range(groups + 2))
                if self.zero is None:
                    products = self._dot(code.constant(0, I32, k.lanes), weights[vector], a)
                    exact = code.multiply_add(zeros[vector], code.cast(offset, F32), code.cast(products, F32))
                else:
                    exact = code.cast(self._dot(offset, weights[vector], a), F32)
                return code.multiply_add(exact, scales[vector] * code.bitcast(scale, F32), total)

            start = (chunk * k.size(self.rows) + k.size(self.first_row.dim)) * (groups + 2)
            self._update_rows(height, start, groups + 2, new)

        if (count := self.block // size) == 1:
            one_chunk(block)
        else:
            code.loop(block * count, (block + 1) * count, 1, one_chunk)

    def _dot(self, total: Value, weights: Sequence[Value], a: Sequence[Value]) -> Value:
        if self.dot not in self.isa.dots and dots.has_instruction(self.isa, Dot.INT16):
            return _sum_of_pairs(self.k.code, self.isa, total, weights, a)
        for weight, words in zip(weights, a, strict=True):
            total = dots.accumulate_dot(self.k.code, self.isa, self.dot, total, weight, words)
        return total


def block_dense(k: CpuKernel, node: Tensor) -> None:
    _BlockDense(k, node).emit()
