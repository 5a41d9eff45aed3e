"""The kernel for `attention`. It takes the keys in blocks with a running softmax, so the scores never reach memory.

The lanes hold neighbouring queries. Softmax then needs no reduction across lanes, and keys and values are read one
number at a time, wherever they lie, with no packing.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from ortkiln.backends.codegen.expressions import LITERAL, LOAD
from ortkiln.backends.codegen.memory import Memref
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.codegen.transcendental import exp_nonpositive
from ortkiln.backends.cpu.kernels.attention_masks import replaces_scores
from ortkiln.backends.cpu.kernels.attention_query import merge_segments, segments_of, shift_for, without_weights
from ortkiln.backends.cpu.kernels.dots import accumulate_dot
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.microkernel import Axis, accumulate, scalar_readers
from ortkiln.backends.cpu.kernels.rows import greater_of
from ortkiln.backends.cpu.operands import nearest_bfloat16
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.core import BOOL, F32, I32, Tensor
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.steps.calls import RESULT
from ortkiln.targets import Dot

_KEY_TILES = 8  # in a block
_VECTORS = 3  # of queries in a block
_BFLOAT16_ONES = 0x3F803F80
_INFINITY_BITS = 0x7F800000
_NO_WEIGHT = -105  # a score this far below the greatest has an exponential of exactly 0


class _Attention:
    """Attention for one block of queries, `vectors` wide. Scratch memory has the queries as its last axis."""

    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        assert k.target.isa
        self.k, self.node, self.dot = k, node, node.get(fused.AttentionAttrs).dot
        q, key, value = node.args[:3]
        self.queries, self.keys = q.shape[-2], key.shape[-2]
        self.head, self.value_head = dims.static(q.shape[-1]), dims.static(value.shape[-1])
        self.height = k.target.isa.tile_rows(_VECTORS)
        self.block = _KEY_TILES * self.height
        self.batch, self.query, self.first_key, self.key, self.feature = (k.symbol() for _ in range(5))
        self.batch_shape = q.shape[:-2]
        self.batch_index = unravel(self.batch.dim, self.batch_shape)
        index = (*self.batch_index, self.first_key.dim + self.key.dim, self.query.dim + k.lane.dim)
        unused = k.expressions.make(LITERAL, F32, payload=0)
        self.extras = [unused if x is segments_of(node) else k.expressions.operand(x, index) for x in node.extras]
        self.has_mask = any(self.key in extra.symbols for extra in self.extras)
        self.width = _VECTORS * k.lanes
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
        segments = segments_of(self.node)
        many = self.queries - (0 if segments is None else segments.shape[-3])

        def one_block() -> None:
            first = k.size(block * width)
            stop = code.apply(ops.MIN, first + width, k.size(many))

            def narrow() -> None:
                code.loop(first, stop, k.lanes, lambda start: self._attend(start, 1))

            with k.bound({self.batch: k.size(batch)}):
                for place in self.batch_index:  # Divisions would keep the parts below from being shared.
                    k.size(place)
                if dims.bounds(many)[1] > width - k.lanes:
                    code.branch(stop - first > width - k.lanes, lambda: self._attend(first, _VECTORS), narrow)
                elif many != 0:
                    narrow()
                if segments is not None:
                    merge = partial(merge_segments, k, self.node, segments, self.batch_index, self.query.dim)
                    k.loop(self.query, stop, code.apply(ops.MIN, first + width, k.size(self.queries)), merge)

        cost = dims.select(dims.less(0, many), self.keys * (self.head + self.value_head), self.keys // 2)
        k.loop(number, *k.share(dims.product(space), cost, per_worker=3), one_block)

    def _attend(self, first: Value, vectors: int) -> None:
        k, code = self.k, self.k.code
        starts = [first + vector * k.lanes for vector in range(vectors)]
        masks = [None] * (vectors - 1) + [k.first_lanes(k.size(self.queries) - starts[-1])]
        self.parts = [({self.query: start}, mask) for start, mask in zip(starts, masks, strict=True)]
        is_choice = replaces_scores(self.node)
        # Looking for blocks to skip pays only where a mask can hide one.
        may_skip = self.has_mask and vectors > 1 and self.dot is Dot.FLOAT and dims.bounds(self.keys)[1] > self.block
        with k.shareable():
            self._pack_queries(first, vectors)
        zero = code.constant(0, F32, k.lanes)
        code.loop(0, self.total_rows * self.width, k.lanes, lambda at: self.totals.store(zero, at))
        count = k.symbol(self.block)

        def one_block(*state: Value) -> list[Value]:
            old_tops, old_sums, keys = state[:vectors], state[vectors:], k.size(count.dim)

            def take_in(tops: list[Value]) -> list[Value]:
                tops = [greater_of(code, old, top) for old, top in zip(old_tops, tops, strict=True)]
                sums, fading = self._weigh(keys, tops, old_tops, old_sums)
                with k.shareable():
                    self._mix(count.dim, fading)
                return [*tops, *sums]

            def attend() -> list[Value]:
                with k.shareable():
                    self._score(count.dim)
                tops = self._finish_scores(keys)
                if not may_skip or is_choice:
                    return take_in(tops)
                return code.branch(self._is_faint(keys, tops, old_tops), lambda: state, lambda: take_in(tops))

            return code.branch(self._is_hidden(keys), lambda: state, attend) if may_skip and is_choice else attend()

        def next_block(*state: Value) -> list[Value]:
            with k.bound({count: code.apply(ops.MIN, k.size(self.keys - self.first_key.dim), self.block)}):
                return one_block(*state)

        initial = [code.constant(-np.inf, F32, k.lanes)] * vectors + [zero] * vectors
        state = k.loop(self.first_key, 0, k.size(self.keys), next_block, initial, self.block)
        with k.shareable():
            self._write(first, state[vectors:])

    def _row(self, memory: Memref, row: Value) -> list[Value]:
        return [memory.load(row * self.width + part * self.k.lanes, self.k.lanes) for part in range(len(self.parts))]

    def _set_row(self, memory: Memref, row: Value, values: list[Value]) -> None:
        for part, value in enumerate(values):
            memory.store(self.k.code.bitcast(value, F32), row * self.width + part * self.k.lanes)

    def _result_offset(self, feature: dims.Dim) -> dims.Dim:
        index = (*self.batch_index, self.query.dim, feature)
        return ravel([index[axis] for axis in self.node.get(fused.AttentionAttrs).order], self.node.shape)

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
                    # One head's rows lie too far apart for the processor to foresee them.
                    k.buffer(RESULT, F32).prefetch(k.size(self._result_offset(self.feature.dim)), locality=2)
                    if element.kind is LOAD and k.lane_stride(element.dim) is not None:  # no gather
                        ahead = dims.substitute(element.dim, {self.query: self.query.dim + self.width, k.lane: 0})
                        k.buffer(element.payload, element.dtype).prefetch(k.size(ahead), locality=2)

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

    def _finish_scores(self, count: Value) -> list[Value]:
        """Applies the epilogue, and returns the block's greatest scores."""
        k, code, key = self.k, self.k.code, self.key

        def one_key(*tops: Value) -> list[Value]:
            for extra in self.extras:
                k.hoist(extra, self.query, k.lane)
            scores = []
            for part, score in zip(self.parts, self._row(self.scores, k.size(key.dim)), strict=True):
                with k.bound(*part):
                    scores.append(k.finish(self.node.epilogue, score, self.extras))
            self._set_row(self.scores, k.size(key.dim), scores)
            return [greater_of(code, top, score) for top, score in zip(tops, scores, strict=True)]

        return k.loop(key, 0, count, one_key, [code.constant(-np.inf, F32, k.lanes)] * len(self.parts))

    def _is_hidden(self, count: Value) -> Value:
        """Whether a mask that `replaces_scores` makes all of a block's minus infinity."""
        k, code, epilogue = self.k, self.k.code, self.node.epilogue

        def is_hidden(key: Value) -> Value:
            shown = code.constant(False, BOOL)
            for values, mask in self.parts:
                with k.bound(values | {self.key: code.apply(ops.MIN, key, count - 1)}, mask):
                    lanes = ~code.equal(k.finish(epilogue, code.constant(np.nan, F32, k.lanes), self.extras), -np.inf)
                    shown |= code.any(lanes & mask if mask else lanes)
            return (key < count) & ~shown

        [hidden] = code.repeat(is_hidden, lambda key: [key + 1], [code.constant(0)])
        return self._and_values_are_finite(hidden >= count, count)

    def _is_faint(self, count: Value, tops: Sequence[Value], old_tops: Sequence[Value]) -> Value:
        """Whether all of a block's weights will be exactly 0."""
        code = self.k.code

        def all_faint(scores: Sequence[Value]) -> Value:
            # A difference of NaN, from two infinities, makes a block count.
            return ~code.any(
                reduce(operator.or_, (~(a - b < _NO_WEIGHT) for a, b in zip(scores, old_tops, strict=True)))
            )

        def has_no_nan() -> list[Value]:
            return code.loop(0, count, 1, lambda key, holds: [holds & all_faint(self._row(self.scores, key))], [holds])

        holds = all_faint(tops)
        return self._and_values_are_finite(code.branch(holds, has_no_nan, lambda: [holds])[0], count)

    def _and_values_are_finite(self, condition: Value, count: Value) -> Value:
        """A value of NaN or infinity reaches the result even with a weight of 0."""
        k, code = self.k, self.k.code
        index = (*self.batch_index, self.first_key.dim + self.key.dim, self.feature.dim + k.lane.dim)
        element = k.expressions.element(self.node.args[2], index)

        def greatest(top: Value) -> list[Value]:
            return [code.apply(ops.MAX, top, code.bitcast(abs(k.vector(element)), I32))]

        def check() -> list[Value]:
            one_key = partial(k.vector_loop, self.feature, self.value_head, greatest)
            [top] = k.loop(self.key, 0, count, lambda top: one_key([top]), [code.constant(0, I32, k.lanes)])
            return [~code.any(top >= _INFINITY_BITS)]

        return code.branch(condition, check, lambda: [condition])[0]

    def _weigh(
        self, count: Value, tops: Sequence[Value], old_tops: Sequence[Value], old_sums: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        """Turns scores into weights. Returns the running sums, and the factors for earlier weights."""
        k, code = self.k, self.k.code
        shifts = [shift_for(top) for top in tops]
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
            return code.loop(0, count, 1, exponentiate, faded), fading
        hidden = [code.constant(-np.inf, F32, k.lanes)] * len(self.parts)
        code.branch(count & 1 > 0, lambda: self._set_row(self.scores, count, hidden))
        return code.loop(0, (count + 1) >> 1, 1, exponentiate_pair, faded), fading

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
        scales, zero_nan = [1 / total for total in sums], self.node.get(fused.AttentionAttrs).zero_nan
        # No visible key gives NaN, but no key at all gives 0.
        keeps = [total > 0 if zero_nan else k.size(self.keys) > 0 for total in sums]
        if zero_nan:
            code.branch(code.any(~reduce(operator.and_, keeps)), self._stage_unweighted)

        def divide(row: Value) -> None:
            other = self.scores.load(row) if zero_nan else 0
            parts = zip(self._row(self.totals, row), scales, keeps, strict=True)
            self._set_row(self.totals, row, [code.where(keep, total * scale, other) for total, scale, keep in parts])

        code.loop(0, self.value_head, 1, divide)
        offset, part = self._result_offset(self.feature.dim + k.lane.dim), k.symbol()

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

    def _stage_unweighted(self) -> None:
        """Leaves in `scores` the result of a query whose weights are all 0."""
        k, at = self.k, self.feature

        def some_features() -> None:
            self.scores.store(without_weights(k, self.node, self.batch_index, at.dim), k.size(at.dim))

        k.vector_loop(at, self.value_head, some_features)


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
