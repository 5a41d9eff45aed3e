"""The kernels for `block_dense`, whose weights stay 4 or 8 bits wide in memory.

The depth is taken in chunks. A single row unpacks the weights in registers, and runs at the speed of memory. Many rows
share the unpacking: it goes to scratch memory, and they pass by it a few at a time.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np

from ortkiln.backends.codegen.memory import Memref
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.cpu.kernels import dots
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.loops import cost_of
from ortkiln.backends.cpu.kernels.microkernel import settled
from ortkiln.backends.cpu.kernels.tiles import LINE, Tiles
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import F16, F32, I8, I32, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT
from ortkiln.targets import AVX2, Dot, InstructionSet

_HEIGHT = 144  # whole groups of rows, of every size
_ROWS, _VECTORS = 4, 2  # of the integer sums that are held in registers
_SINGLE_ROWS = 2  # so many are sooner done one by one than as a group
_CHUNK = 32  # the most products that are summed as integers; with 4-bit weights, half of them fit in 16 bits
_AHEAD = 4096  # how many bytes early weights are fetched from memory
_BFLOAT16 = np.dtype("uint16")
_WHOLE, _WHOLE_BITS = 1.5 * 2**23, 0x4B400000  # the lowest bits of a float near this one are its distance from it

_Sums: TypeAlias = Callable[[int], Value]  # by row and then vector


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
    width = min(_VECTORS, -(-columns // isa.lanes)) * isa.lanes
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
    zeros = in_panels(zeros) if zero is None else g.constant(zero, F32)
    operands = [a, in_panels(words), in_panels(_narrowed(g, scales)), zeros]
    return g.like(node, [*operands, *extras], node.get(fused.BlockDenseAttrs)._replace(dot=dot))


def _narrowed(g: Graph, scales: Tensor) -> Tensor:
    """As bfloat16 or float16 if that changes none, as is usual where the weights were trained in such a type."""
    values = constant_value(scales)
    if not (values.view(I32) & 0xFFFF).any():
        return g.cast(g.bitcast(scales, I32) >> 16, _BFLOAT16)
    with np.errstate(all="ignore"):
        fits = not (values.view(I32) & 0x1FFF).any() and np.array_equal(values.astype(F16), values)
    return g.cast(scales, F16) if fits else scales


def _integer_dot(isa: InstructionSet, bits: int) -> Dot:
    """Without a dot product of bytes, x86 can still multiply them in pairs, which are summed in 16 bits.

    8-bit weights fit there only without their signs, and AVX-512 has no instruction that moves those.
    """
    if Dot.UINT8_INT8 in isa.dots or (bits == 4 and Dot.INT16 in isa.dots):
        return Dot.UINT8_INT8
    return Dot.INT8 if Dot.INT8 in isa.dots or (Dot.INT16 in isa.dots and isa.lanes == AVX2.lanes) else Dot.FLOAT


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
            result.store(dots.retyped(code, code.shuffle(narrow, narrow, order), I32), start)
            result.store(code.bitcast(scale, I32), start + words)
            result.store(k.fold_lanes(ops.ADD, reduce(Value.__add__, own)) * factor, start + (words + 1))

    k.loop(number, *k.share(dims.product(space), len(elements) * (cost_of(elements[0]) + 6) + 24), one_block)


def _joined(code: Code, vectors: Sequence[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    low, high = _joined(code, vectors[: len(vectors) // 2]), _joined(code, vectors[len(vectors) // 2 :])
    return code.shuffle(low, high, range(2 * low.lanes))


class _Chunk(NamedTuple):
    number: Value
    scales: list[Value]
    zeros: list[Value]
    weights: Callable[[Value | int], Iterable[list[Value]]]  # of one of its words, as `_unpack` gives them


class _BlockDense(Tiles):
    """A step of the depth is one multiplication for each vector: of floats, or of words of four bytes."""

    weights_cost = 8  # they must be unpacked, and a language model's come from main memory

    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        assert k.target.isa
        attrs = node.get(fused.BlockDenseAttrs)
        self.isa, self.bits, self.dot = k.target.isa, attrs.bits, attrs.dot
        _, words, width = map(dims.static, node.args[1].shape)
        depth = words * 32 // self.bits
        super().__init__(k, node, width=width, height=_HEIGHT, depth=depth, sums=F32)
        self.block = depth // dims.static(node.args[2].shape[1])
        self.size = min(self.block, _CHUNK)
        self.count = depth // self.size  # of chunks
        self.words, self.steps = self.size * self.bits // 32, self.size // self.dot.group  # in each
        self.zero = scalar_value(node.args[3])
        self.group = min(self.isa.tile_rows(_VECTORS) if self.dot is Dot.FLOAT else _ROWS, self.height)
        # So many rows may be missing from a last group, which is written whole.
        self.missing = max(self.group - _SINGLE_ROWS - 1, 0) if self.dot is Dot.FLOAT else 0
        if self.missing and self.height % self.group:
            self.tile = k.scratch(F32, (self.height + self.group) * width)

    @abstractmethod
    def _unpack(self, words: list[Value], zeros: list[Value]) -> list[list[Value]]:
        """For each of the steps in a word of the weights, its vectors."""

    @abstractmethod
    def _each_word(self, body: Callable[..., list[Value]], carried: Sequence[Value] = ()) -> list[Value]:
        """`carried = body(word, *carried)` for the words of a chunk."""

    @abstractmethod
    def _add_chunk(self, chunk: _Chunk, first: Value, rows: int, sums: _Sums) -> list[Value]:
        """The sums of some rows, from `first` on, with the products of one more chunk."""

    def _tile(self, left: Value, place: Dim, per_block: Dim) -> None:
        code = self.k.code
        height = code.apply(ops.MIN, left, self.height)
        if self.height <= _SINGLE_ROWS:
            code.loop(0, height, 1, self._one_row)
        else:
            grouped = (height + self.missing) / self.group * self.group
            code.branch(grouped > 0, lambda: self._many_rows(grouped))
            code.loop(grouped, height, 1, self._one_row)
        self._finish(height)

    def _one_row(self, row: Value) -> None:
        code, lanes, first = self.k.code, self.k.lanes, self.k.size(self.first_row.dim) + row

        def one_chunk(number: Value, *sums: Value) -> list[Value]:
            return self._add_chunk(self._chunk(number), first, 1, sums.__getitem__)

        sums = code.loop(0, self.count, 1, one_chunk, [code.constant(0, F32, lanes)] * self.vectors)
        for vector, total in enumerate(sums):
            self.tile.store(total, row * self.width + vector * lanes)

    def _many_rows(self, height: Value) -> None:
        k, code, lanes, width = self.k, self.k.code, self.k.lanes, self.width
        unpacked = k.scratch(F32 if self.dot is Dot.FLOAT else I32, self.steps * width)
        per_word = self.steps // self.words

        def places(word: Value | int) -> list[list[Value | int]]:
            first = word * (per_word * width)
            return [[first + (step * width + at) for at in range(0, width, lanes)] for step in range(per_word)]

        def weights(word: Value | int) -> Iterator[list[Value]]:
            return ([unpacked.load(at, lanes) for at in step] for step in places(word))

        def one_chunk(number: Value) -> None:
            packed = self._chunk(number)
            chunk = packed._replace(weights=weights)

            def put(word: Value | int) -> list[Value]:
                for vector, at in zip(chain(*self._shared(packed.weights(word))), chain(*places(word)), strict=True):
                    unpacked.store(vector, at)
                return []

            def some_rows(row: Value) -> None:
                first, start = k.size(self.first_row.dim) + row, row * width
                sums = self._add_chunk(chunk, first, self.group, lambda at: self.tile.load(start + at * lanes, lanes))
                for at, total in enumerate(sums):
                    self.tile.store(total, start + at * lanes)

            self._each_word(put)
            code.loop(0, height, self.group, some_rows)

        code.loop(0, height * width, lanes, partial(self.tile.store, code.constant(0, F32, lanes)))
        code.loop(0, self.count, 1, one_chunk)

    def _shared(self, steps: Iterable[list[Value]]) -> Iterable[list[Value]]:
        """A word's unpacked weights, as groups of rows read them."""
        return steps

    def _operand(self, position: int) -> Memref:
        tensor = self.node.args[position]
        return self.k.buffer(self.k.expressions.element(tensor, (0,) * tensor.rank).payload, tensor.dtype)

    def _across(self, position: int, step: Value) -> list[Value]:
        """One row of this panel of a packed operand. All are fetched ahead by the same number of blocks."""
        k, memory, length = self.k, self._operand(position), dims.static(self.node.args[position].shape[1])
        start = k.size(self.panel.dim * length * self.width) + step * self.width
        ahead = max(_AHEAD // 4 * length // (self.count * self.words), self.width)
        for line in range(0, self.width, 4 * LINE // memory.dtype.itemsize):
            memory.prefetch(start + (ahead + line), locality=2)
        return [memory.load(start + at, k.lanes) for at in range(0, self.width, k.lanes)]

    def _chunk(self, number: Value) -> _Chunk:
        code, block = self.k.code, number >> (self.block // self.size).bit_length() - 1
        scales = [
            code.bitcast(code.cast(scale, I32) << 16, F32) if scale.dtype == _BFLOAT16 else code.cast(scale, F32)
            for scale in self._across(2, block)
        ]
        if self.zero is None:
            zeros = [code.cast(code.cast(zero, I32), F32) for zero in self._across(3, block)]
        else:
            zeros = [code.constant(self.zero, F32, self.k.lanes)] * self.vectors
        first = number * self.words
        return _Chunk(number, scales, zeros, lambda word: self._unpack(self._across(1, first + word), zeros))


class _FloatBlocks(_BlockDense):
    def _each_word(self, body: Callable[..., list[Value]], carried: Sequence[Value] = ()) -> list[Value]:
        return self.k.code.loop(0, self.words, 1, body, carried)

    def _unpack(self, words: list[Value], zeros: list[Value]) -> list[list[Value]]:
        code, bits = self.k.code, self.bits
        if self.zero == 2 ** (bits - 1):  # With its top bit flipped, a field is a signed number.
            signed = [x ^ sum(1 << at for at in range(bits - 1, 32, bits)) for x in words]
            return [[code.cast(x << at >> 32 - bits, F32) for x in signed] for at in range(32 - bits, -1, -bits)]
        pairs = list(zip(words, zeros, strict=True))
        return [[code.cast(x >> at & 2**bits - 1, F32) - zero for x, zero in pairs] for at in range(0, 32, bits)]

    def _add_chunk(self, chunk: _Chunk, first: Value, rows: int, sums: _Sums) -> list[Value]:
        k, code, left, depth = self.k, self.k.code, self._operand(0), self.count * self.size
        inside = [first, *(code.apply(ops.MIN, first + at, k.size(self.rows - 1)) for at in range(1, rows))]
        starts, count = [row * depth + chunk.number * self.size for row in inside], rows * self.vectors
        ways = 2 if rows == 1 else 1  # or each multiplication would wait for the last

        def one_word(word: Value, *carried: Value) -> list[Value]:
            totals, offset = list(carried), word * (32 // self.bits)
            for step, vectors in enumerate(chunk.weights(word)):
                for line, start in enumerate(starts):
                    a = left.load(start + offset + step)
                    for at, weight in enumerate(vectors, step % ways * count + line * self.vectors):
                        totals[at] = code.multiply_add(a, weight, totals[at])
            return totals

        totals = self._each_word(one_word, [code.constant(0, F32, k.lanes)] * (ways * count))
        return [
            code.multiply_add(reduce(Value.__add__, totals[at::count]), scale, sums(at))
            for at, scale in enumerate(chunk.scales * rows)
        ]


class _IntegerBlocks(_BlockDense):
    @property
    def _in_pairs(self) -> bool:
        return self.dot not in self.isa.dots and dots.has_instruction(self.isa, Dot.INT16)

    @property
    def _has_short_sums(self) -> bool:
        """Whether a chunk's products are summed in 16 bits first."""
        return self._in_pairs and self.bits == 4

    def _each_word(self, body: Callable[..., list[Value]], carried: Sequence[Value] = ()) -> list[Value]:
        return reduce(lambda values, word: body(word, *values), range(self.words), list(carried))

    def _unpack(self, words: list[Value], zeros: list[Value]) -> list[list[Value]]:
        code = self.k.code
        if self.bits == 8:
            return [[x ^ 0x80808080 if _excess(self.dot, self.bits) else x for x in words]]
        high = [code.bitcast(code.bitcast(x, "u4") >> 4, I32) for x in words]
        return [[x & 0x0F0F0F0F for x in half] for half in (words, high)]

    def _add_chunk(self, chunk: _Chunk, first: Value, rows: int, sums: _Sums) -> list[Value]:
        k, code, left, length = self.k, self.k.code, self._operand(0), self.steps + 2
        starts = [(chunk.number * k.size(self.rows) + first) * length + at * length for at in range(rows)]

        def word_of(line: int, at: int) -> Value:
            return code.spread(left.load(starts[line] + at), k.lanes)

        def start(line: int) -> Value:
            return code.constant(0, I32, k.lanes) if self.zero is None else word_of(line, self.steps + 1)

        nothing = code.constant(0, np.int16, 2 * k.lanes)
        firsts = [nothing if self._has_short_sums else start(line) for line in range(rows)]
        result: list[Value] = []
        for line, own in enumerate(self._sum_chunk(chunk, starts, firsts)):
            if self._has_short_sums:
                own = [self._add_pairs(start(line), total) for total in own]
            exact, own_scale = [code.cast(total, F32) for total in own], code.bitcast(word_of(line, self.steps), F32)
            if self.zero is None:
                negated, excess = code.cast(word_of(line, self.steps + 1), F32), _excess(self.dot, self.bits)
                exact = [
                    code.multiply_add(zero - excess, negated, x) for zero, x in zip(chunk.zeros, exact, strict=True)
                ]
            for x, scale in zip(exact, chunk.scales, strict=True):
                result.append(code.multiply_add(x, scale * own_scale, sums(len(result))))
        return result

    def _sum_chunk(self, chunk: _Chunk, starts: Sequence[Value], firsts: Sequence[Value]) -> list[list[Value]]:
        """The integer sums of each row, which lies at one of `starts` and begins with one of `firsts`."""
        totals = [[first] * self.vectors for first in firsts]
        for step, vectors in enumerate(chain.from_iterable(map(chunk.weights, range(self.words)))):
            for line, old in enumerate(totals):
                a = dots.spread_word(self.k.code, self.isa, self.dot, self._operand(0).load(starts[line] + step))
                totals[line] = [self._dot(total, weight, a) for total, weight in zip(old, vectors, strict=True)]
        return totals

    def _add_pairs(self, total: Value, pairs: Value) -> Value:
        code = self.k.code
        ones = code.constant(0x10001, I32, total.lanes)
        return dots.accumulate_dot(code, self.isa, Dot.INT16, total, dots.retyped(code, pairs, I32), ones)

    def _dot(self, total: Value, weights: Value, a: Value) -> Value:
        code = self.k.code
        if not self._in_pairs:
            return dots.accumulate_dot(code, self.isa, self.dot, total, weights, a)
        weights, a = dots.retyped(code, weights, I8), dots.retyped(code, a, I8)
        if self.bits == 8:
            weights, a = abs(weights), dots.intrinsic(code, "x86.avx2.psign.b", a, a, weights)
        name = "x86.avx2.pmadd.ub.sw" if self.k.lanes == AVX2.lanes else "x86.avx512.pmaddubs.w.512"
        pairs = dots.intrinsic(code, name, code.constant(0, np.int16, a.lanes // 2), weights, a)
        total = total + pairs if self._has_short_sums else self._add_pairs(total, pairs)
        return settled(code, total)


class _MatrixBlocks(_IntegerBlocks):
    """4-bit weights on Arm. In a group of rows, an instruction multiplies two steps of two columns and two rows."""

    def _shared(self, steps: Iterable[list[Value]]) -> Iterable[list[Value]]:
        low, high = steps
        return [
            [self.k.code.shuffle(*pair, [at, at + 4, at + 1, at + 5]) for pair in zip(low, high, strict=True)]
            for at in (0, 2)
        ]

    def _sum_chunk(self, chunk: _Chunk, starts: Sequence[Value], firsts: Sequence[Value]) -> list[list[Value]]:
        if len(starts) == 1:
            return super()._sum_chunk(chunk, starts, firsts)
        code, left, result = self.k.code, self._operand(0), list[list[Value]]()
        for line in range(0, len(starts), 2):
            pair = (line, min(line + 1, len(starts) - 1))
            halves = [[code.shuffle(firsts[pair[0]], firsts[pair[1]], [0, 4, 0, 4])] * self.vectors] * 2
            for word in range(self.words):
                upper, lower = (left.load(starts[at] + 2 * word, 2) for at in pair)
                a = code.shuffle(upper, lower, range(4))
                halves = [
                    [dots.accumulate_matrix(code, self.isa, self.dot, *each, a) for each in zip(*half, strict=True)]
                    for half in zip(halves, chunk.weights(word), strict=True)
                ]
            result += [[code.shuffle(x, y, range(row, 8, 2)) for x, y in zip(*halves, strict=True)] for row in (0, 1)]
        return result[: len(starts)]


def block_dense(k: CpuKernel, node: Tensor) -> None:
    attrs, isa = node.get(fused.BlockDenseAttrs), k.target.isa
    integers = _MatrixBlocks if isa and isa.has_matrices and attrs.bits == 4 else _IntegerBlocks
    (_FloatBlocks if attrs.dot is Dot.FLOAT else integers)(k, node).emit()
