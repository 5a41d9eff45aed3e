"""The kernel for `attention`. It takes the keys in blocks with a running softmax, so the scores never reach memory.

The lanes hold neighbouring queries. Softmax then needs no reduction across lanes, and keys and values are read one
number at a time, wherever they lie, with no packing.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ortkiln.backends.codegen.memory import Memref
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.codegen.transcendental import exp_nonpositive
from ortkiln.backends.cpu.kernels.attention_query import SingleQuery
from ortkiln.backends.cpu.kernels.dots import accumulate_dot
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.microkernel import Axis, accumulate, scalar_readers
from ortkiln.backends.cpu.kernels.rows import greater_of
from ortkiln.backends.cpu.operands import nearest_bfloat16
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I32, Tensor
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.steps.calls import RESULT
from ortkiln.steps.kernels import read_with_strides
from ortkiln.targets import Dot

_KEY_TILES = 8  # in a block
_MOST_VECTORS = 3
_BFLOAT16_ONES = 0x3F803F80


def pack(g: Graph, node: Tensor) -> Tensor:
    """The same node, with the extras' last two axes swapped, so that they too are contiguous along the queries."""
    extras = [g.reshape(extra, (1,) * (2 - extra.rank) + extra.shape) for extra in node.extras]
    extras = [g.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) for x in extras]
    return g.like(node, [*node.args[:3], *extras])


def stores(node: Tensor) -> Iterator[Tensor]:
    yield from read_with_strides(*node.args[1:3])
    yield from (extra for extra in node.extras if 1 not in extra.shape[-2:] and _reads_matrix(extra))


def _reads_matrix(tensor: Tensor, budget: int = 8) -> bool:
    """Whether a mask is more than a few operations on rows and columns, as a causal mask is."""
    if sum(size != 1 for size in tensor.shape[-2:]) < 2:
        return False
    if not (tensor.op.is_elementwise or tensor.op in (ops.BROADCAST, ops.TRANSPOSE)) or not budget:
        return True
    return any(_reads_matrix(arg, budget - 1) for arg in tensor.args)


class _Attention:
    """Attention for one block of queries, `vectors` wide. Scratch memory has the queries as its last axis."""

    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        assert k.target.isa
        self.k, self.node, self.dot = k, node, node.get(fused.AttentionAttrs).dot
        q, key, value = node.args[:3]
        self.queries, self.keys = q.shape[-2], key.shape[-2]
        self.head, self.value_head = dims.static(q.shape[-1]), dims.static(value.shape[-1])
        self.most_vectors = min(k.target.isa.tile_vectors, _MOST_VECTORS)
        self.height = k.target.isa.tile_rows(self.most_vectors)
        self.block = _KEY_TILES * self.height
        self.batch, self.query, self.first_key, self.key, self.feature = (k.symbol() for _ in range(5))
        self.batch_shape = q.shape[:-2]
        self.batch_index = unravel(self.batch.dim, self.batch_shape)
        self.width = self.most_vectors * k.lanes
        self.total_rows = -(-self.value_head // self.height) * self.height
        # Transposing takes whole squares.
        self.packed, self.scores, self.totals = (
            k.scratch(F32, -(-rows // k.lanes) * k.lanes * self.width)
            for rows in (self.head, self.block, self.total_rows)
        )

    def emit(self) -> None:
        k, code, width = self.k, self.k.code, self.width
        number = k.symbol()
        space = (dims.product(self.batch_shape), dims.ceil_div(self.queries, width))
        batch, block = unravel(number.dim, space)
        single, few = SingleQuery(k, self.node, self.batch_index, self.query, self.scores), k.lanes // 4
        rest = self.queries % k.lanes
        has_few = self.dot is Dot.FLOAT and single.is_possible and (not isinstance(rest, int) or 0 < rest <= few)

        def one_block() -> None:
            first = k.size(block * width)
            stop = code.apply(ops.MIN, first + width, k.size(self.queries))

            def one_vector(start: Value) -> None:
                def one_by_one() -> None:
                    k.loop(self.query, start, stop, single.attend)

                if has_few:
                    code.branch(stop - start > few, lambda: self._attend(start, 1), one_by_one)
                else:
                    self._attend(start, 1)

            def narrow() -> None:
                code.loop(first, stop, k.lanes, one_vector)

            with k.bound({self.batch: k.size(batch)}):
                if dims.bounds(self.queries)[1] <= width - k.lanes:
                    narrow()
                else:
                    code.branch(stop - first > width - k.lanes, lambda: self._attend(first, self.most_vectors), narrow)

        k.loop(
            number, *k.share(dims.product(space), self.keys * (self.head + self.value_head), per_worker=3), one_block
        )

    def _attend(self, first: Value, vectors: int) -> None:
        k, code = self.k, self.k.code
        starts = [first + vector * k.lanes for vector in range(vectors)]
        masks = [None] * (vectors - 1) + [k.first_lanes(k.size(self.queries) - starts[-1])]
        self.parts = [({self.query: start}, mask) for start, mask in zip(starts, masks, strict=True)]
        self._pack_queries(first, vectors)
        zero = code.constant(0, F32, k.lanes)
        code.loop(0, self.total_rows * self.width, k.lanes, lambda at: self.totals.store(zero, at))
        count = k.symbol(self.block)

        def one_block(*state: Value) -> list[Value]:
            with k.bound({count: code.apply(ops.MIN, k.size(self.keys - self.first_key.dim), self.block)}):
                self._score(count.dim)
                tops, sums, fading = self._weigh(k.size(count.dim), state[:vectors], state[vectors:])
                self._mix(count.dim, fading)
                return [*tops, *sums]

        initial = [code.constant(-np.inf, F32, k.lanes)] * vectors + [zero] * vectors
        state = k.loop(self.first_key, 0, k.size(self.keys), one_block, initial, self.block)
        self._write(first, state[vectors:])

    def _row(self, memory: Memref, row: Value) -> list[Value]:
        return [memory.load(row * self.width + part * self.k.lanes, self.k.lanes) for part in range(len(self.parts))]

    def _set_row(self, memory: Memref, row: Value, values: list[Value]) -> None:
        for part, value in enumerate(values):
            memory.store(self.k.code.bitcast(value, F32), row * self.width + part * self.k.lanes)

    def _pack_queries(self, first: Value, vectors: int) -> None:
        """Lanes past the last query repeat it."""
        k, code, q = self.k, self.k.code, self.node.args[0]
        part, element = (
            k.symbol(),
            k.expressions.element(q, (*self.batch_index, self.query.dim, self.feature.dim + k.lane.dim)),
        )

        def some_features() -> None:
            def fetch(row: Value) -> None:
                query = code.apply(ops.MIN, first + k.size(part.dim) + row, k.size(self.queries - 1))
                with k.bound({self.query: query}):
                    self.scores.store(k.vector(element), row * k.lanes)

            code.loop(0, k.lanes, 1, fetch)
            rows = [self.scores.load(row * k.lanes, k.lanes) for row in range(k.lanes)]
            rows = _transposed(code, rows)
            if self.dot is Dot.BFLOAT16:
                nearest = [nearest_bfloat16(code, x) for x in rows]
                rows = list(map(_as_words, nearest[::2], nearest[1::2]))
            for row, words in enumerate(rows):
                self.packed.store(
                    code.bitcast(words, F32), k.size((self.feature.dim // self.dot.group + row) * self.width + part.dim)
                )

        k.loop(part, 0, vectors * k.lanes, lambda: k.vector_loop(self.feature, self.head, some_features), step=k.lanes)

    def _score(self, count: dims.Dim) -> None:
        k, vectors, tile = self.k, len(self.parts), self.k.symbol()
        element = k.expressions.element(
            self.node.args[1], (*self.batch_index, self.key.dim, self.feature.dim * self.dot.group)
        )
        depth = [Axis(self.feature, self.head // self.dot.group)]
        rows = [self.first_key.dim + dims.minimum(tile.dim + row, count - 1) for row in range(self.height)]

        def one_tile() -> None:
            scalars = scalar_readers(k, element, self.key, rows, depth, self.dot)
            zeros = [k.code.constant(0, F32, k.lanes)] * (self.height * vectors)
            sums = accumulate(
                k, depth, scalars, lambda: self._row(self.packed, k.size(self.feature.dim)), zeros, dot=self.dot
            )
            for row in range(self.height):
                self._set_row(self.scores, k.size(tile.dim + row), sums[row * vectors : (row + 1) * vectors])

        k.loop(tile, 0, k.size(count), one_tile, step=self.height)

    def _weigh(
        self, count: Value, old_tops: tuple[Value, ...], old_sums: tuple[Value, ...]
    ) -> tuple[list[Value], list[Value], list[Value]]:
        """Turns scores into weights. Returns the running maxima and sums, and the factors for earlier weights."""
        k, code, key = self.k, self.k.code, self.key
        index = (*self.batch_index, self.first_key.dim + key.dim, self.query.dim + k.lane.dim)
        extras = [k.expressions.operand(extra, index) for extra in self.node.extras]

        def finish_scores(*tops: Value) -> list[Value]:
            for extra in extras:
                k.hoist(extra, self.query, k.lane)
            scores = []
            for part, score in zip(self.parts, self._row(self.scores, k.size(key.dim)), strict=True):
                with k.bound(*part):
                    scores.append(k.finish(self.node.epilogue, score, extras))
            self._set_row(self.scores, k.size(key.dim), scores)
            return [greater_of(code, top, score) for top, score in zip(tops, scores, strict=True)]

        tops = k.loop(key, 0, count, finish_scores, old_tops)
        # While every key so far is masked, the weights are 0, not NaN: a later key may be visible.
        shifts = [code.where(top > -np.inf, top, 0) for top in tops]
        fading = [exp_nonpositive(code, old - shift) for old, shift in zip(old_tops, shifts, strict=True)]

        def weights_of(row: Value) -> list[Value]:
            pairs = zip(self._row(self.scores, row), shifts, strict=True)
            return [exp_nonpositive(code, score - shift) for score, shift in pairs]

        def exponentiate(row: Value, *sums: Value) -> list[Value]:
            self._set_row(self.scores, row, weights := weights_of(row))
            return [total + weight for total, weight in zip(sums, weights, strict=True)]

        def exponentiate_pair(pair: Value, *sums: Value) -> list[Value]:
            """The sums are of the weights as they were cut to bfloat16, so cutting them adds no bias."""
            assert k.target.isa
            low, high = ([code.bitcast(weight, I32) for weight in weights_of(pair * 2 + at)] for at in (0, 1))
            words, ones = list(map(_as_words, low, high)), code.constant(_BFLOAT16_ONES, I32, k.lanes)
            self._set_row(self.scores, pair, words)
            isa = k.target.isa
            return [accumulate_dot(code, isa, self.dot, *parts, ones) for parts in zip(sums, words, strict=True)]

        faded = [total * factor for total, factor in zip(old_sums, fading, strict=True)]
        if self.dot is Dot.FLOAT:
            return tops, code.loop(0, count, 1, exponentiate, faded), fading
        hidden = [code.constant(-np.inf, F32, k.lanes)] * len(self.parts)
        code.branch(count & 1 > 0, lambda: self._set_row(self.scores, count, hidden))
        return tops, code.loop(0, (count + 1) >> 1, 1, exponentiate_pair, faded), fading

    def _mix(self, count: dims.Dim, fading: list[Value]) -> None:
        k, vectors, tile = self.k, len(self.parts), self.k.symbol()
        index = (*self.batch_index, self.first_key.dim // self.dot.group + self.key.dim, self.feature.dim)
        element = k.expressions.element(self.node.args[2], index)
        depth = [Axis(self.key, dims.ceil_div(count, self.dot.group))]
        rows = [tile.dim + row for row in range(self.height)]
        if self.value_head % self.height:
            rows = [dims.minimum(row, self.value_head - 1) for row in rows]

        def one_tile() -> None:
            places = [k.size(tile.dim + row) for row in range(self.height)]
            faded = [a * b for place in places for a, b in zip(self._row(self.totals, place), fading, strict=True)]
            scalars = scalar_readers(k, element, self.feature, rows, depth)
            sums = accumulate(
                k, depth, scalars, lambda: self._row(self.scores, k.size(self.key.dim)), faded, dot=self.dot
            )
            for row, place in enumerate(places):
                self._set_row(self.totals, place, sums[row * vectors : (row + 1) * vectors])

        k.loop(tile, 0, self.value_head, one_tile, step=self.height)

    def _write(self, first: Value, sums: list[Value]) -> None:
        """Divides by the sums, and transposes into the result."""
        k, code, width = self.k, self.k.code, self.width
        scales = [1 / total for total in sums]
        # No visible key gives NaN, but no key at all gives 0.
        keeps = [total > 0 if self.node.get(fused.AttentionAttrs).zero_nan else k.size(self.keys) > 0 for total in sums]

        def divide(row: Value) -> None:
            parts = zip(self._row(self.totals, row), scales, keeps, strict=True)
            self._set_row(self.totals, row, [code.where(keep, total * scale, 0) for total, scale, keep in parts])

        code.loop(0, self.value_head, 1, divide)
        index = (*self.batch_index, self.query.dim, self.feature.dim + k.lane.dim)
        order = self.node.get(fused.AttentionAttrs).order
        offset, part = ravel([index[axis] for axis in order], self.node.shape), k.symbol()

        def some_features() -> None:
            places = (k.size((self.feature.dim + row) * width + part.dim) for row in range(k.lanes))
            for row, query in enumerate(_transposed(code, [self.totals.load(at, k.lanes) for at in places])):
                self.scores.store(query, row * k.lanes)
            start = first + k.size(part.dim)

            def one_query() -> None:
                value = self.scores.load((k.size(self.query.dim) - start) * k.lanes, k.lanes)
                k.store(k.buffer(RESULT, F32), offset, value)

            k.loop(self.query, start, code.apply(ops.MIN, start + k.lanes, k.size(self.queries)), one_query)

        def one_part() -> None:
            k.vector_loop(self.feature, self.value_head, some_features)

        k.loop(part, 0, len(sums) * k.lanes, one_part, step=k.lanes)


def _as_words(low: Value, high: Value) -> Value:
    """Pairs of bfloat16, cut from the bits of float32."""
    return low.code.bitcast(low.code.bitcast(low, "u4") >> 16, I32) | high & -(2**16)


def _transposed(code: Code, rows: list[Value]) -> list[Value]:
    """Of a square. Gathering the columns from memory takes ten times as long on some processors."""
    count = len(rows)
    order = [lane + side for lane in range(count) for side in (0, count)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(rows[: count // 2], rows[count // 2 :], strict=True)
        rows = [code.shuffle(a, b, half) for a, b in pairs for half in (order[:count], order[count:])]
    return rows


def attention(k: CpuKernel, node: Tensor) -> None:
    _Attention(k, node).emit()
