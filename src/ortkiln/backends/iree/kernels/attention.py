"""The kernel for `attention`. It takes the keys in blocks with a running softmax, so the scores never reach memory.

The lanes hold neighbouring queries. Softmax then needs no reduction across lanes, and keys and values are read one
number at a time, wherever they lie, with no packing.
"""

from __future__ import annotations

import numpy as np

from ortkiln.backends.iree.kernels.attention_query import SingleQuery
from ortkiln.backends.iree.kernels.kernel import RESULT, Kernel
from ortkiln.backends.iree.kernels.memory import Memory
from ortkiln.backends.iree.kernels.microkernel import Axis, accumulate, scalar_readers
from ortkiln.backends.iree.kernels.rows import greater_of
from ortkiln.backends.iree.mlir import Value
from ortkiln.backends.iree.transcendental import exp_nonpositive
from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I32, Tensor
from ortkiln.graph.fused import extras_of
from ortkiln.graph.indexing import ravel, unravel

_KEY_TILES = 8  # in a block
_MOST_VECTORS = 3


def pack(g: Graph, node: Tensor) -> Tensor:
    """The same node, with the extras' last two axes swapped, so that they too are contiguous along the queries."""
    extras = [g.reshape(extra, (1,) * (2 - extra.rank) + extra.shape) for extra in extras_of(node)]
    extras = [g.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) for x in extras]
    return g.node("attention", [*node.args[:3], *extras], node.shape, node.dtype, **node.attrs)


class _Attention:
    """Attention for one block of queries, `vectors` wide. The stack buffers have the queries as their last axis."""

    def __init__(self, k: Kernel, node: Tensor) -> None:
        assert k.target.isa
        self.k, self.node = k, node
        q, key, value = node.args[:3]
        self.queries, self.keys = q.shape[-2], key.shape[-2]
        self.head, self.value_head = dims.estimate(q.shape[-1]), dims.estimate(value.shape[-1])
        self.most_vectors = min(k.target.isa.tile_vectors, _MOST_VECTORS)
        self.height = k.target.isa.tile_rows(self.most_vectors)
        self.block = _KEY_TILES * self.height
        self.batch, self.query, self.first_key, self.key, self.feature = (k.symbol() for _ in range(5))
        self.batch_shape = q.shape[:-2]
        self.batch_index = unravel(self.batch.dim, self.batch_shape)
        self.width = self.most_vectors * k.lanes
        padded_head = -(-self.value_head // self.height) * self.height
        self.packed, self.scores, self.totals = (
            Memory.on_stack(k.code, F32, rows * self.width) for rows in (self.head, self.block, padded_head)
        )

    def emit(self) -> None:
        k, code, width = self.k, self.k.code, self.width
        number = k.symbol()
        space = (dims.product(self.batch_shape), dims.ceil_div(self.queries, width))
        batch, block = unravel(number.dim, space)
        single, few = SingleQuery(k, self.node, self.batch_index, self.query, self.scores), k.lanes // 4
        rest = self.queries % k.lanes
        has_few = single.is_possible and (not isinstance(rest, int) or 0 < rest <= few)

        def one_block() -> None:
            first = k.size(block * width)
            stop = code.apply("min", first + width, k.size(self.queries))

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
        self._pack_queries()
        zero = code.constant(0, F32, k.lanes)
        code.loop(0, dims.estimate(self.totals.length or 0), k.lanes, lambda at: self.totals.store(zero, at))
        count = k.symbol(self.block)

        def one_block(*state: Value) -> list[Value]:
            with k.bound({count: code.apply("min", k.size(self.keys - self.first_key.dim), self.block)}):
                self._score(count.dim)
                tops, sums, fading = self._weigh(k.size(count.dim), state[:vectors], state[vectors:])
                self._mix(count.dim, fading)
                return [*tops, *sums]

        initial = [code.constant(-np.inf, F32, k.lanes)] * vectors + [zero] * vectors
        state = k.loop(self.first_key, 0, k.size(self.keys), one_block, initial, self.block)
        self._write(first, state[vectors:])

    def _row(self, memory: Memory, row: Value) -> list[Value]:
        return [memory.load(row * self.width + part * self.k.lanes, self.k.lanes) for part in range(len(self.parts))]

    def _set_row(self, memory: Memory, row: Value, values: list[Value]) -> None:
        for part, value in enumerate(values):
            memory.store(value, row * self.width + part * self.k.lanes)

    def _pack_queries(self) -> None:
        k = self.k
        index = (*self.batch_index, self.query.dim + k.lane.dim, self.feature.dim)
        element = k.expressions.element(self.node.args[0], index)

        def one_feature() -> None:
            values = []
            for part in self.parts:
                with k.bound(*part):
                    values.append(k.vector(element))
            self._set_row(self.packed, k.size(self.feature.dim), values)

        k.loop(self.feature, 0, self.head, one_feature)

    def _score(self, count: dims.Dim) -> None:
        k, vectors, tile = self.k, len(self.parts), self.k.symbol()
        element = k.expressions.element(self.node.args[1], (*self.batch_index, self.key.dim, self.feature.dim))
        depth = [Axis(self.feature, self.head)]
        rows = [self.first_key.dim + dims.minimum(tile.dim + row, count - 1) for row in range(self.height)]

        def one_tile() -> None:
            scalars = scalar_readers(k, element, self.key, rows, depth)
            zeros = [k.code.constant(0, F32, k.lanes)] * (self.height * vectors)
            sums = accumulate(k, depth, scalars, lambda: self._row(self.packed, k.size(self.feature.dim)), zeros)
            for row in range(self.height):
                self._set_row(self.scores, k.size(tile.dim + row), sums[row * vectors : (row + 1) * vectors])

        k.loop(tile, 0, k.size(count), one_tile, step=self.height)

    def _weigh(
        self, count: Value, old_tops: tuple[Value, ...], old_sums: tuple[Value, ...]
    ) -> tuple[list[Value], list[Value], list[Value]]:
        """Turns scores into weights. Returns the running maxima and sums, and the factors for earlier weights."""
        k, code, key = self.k, self.k.code, self.key
        index = (*self.batch_index, self.first_key.dim + key.dim, self.query.dim + k.lane.dim)
        extras = [k.expressions.operand(extra, index) for extra in extras_of(self.node)]

        def finish_scores(*tops: Value) -> list[Value]:
            for extra in extras:
                k.hoist(extra, self.query, k.lane)
            scores = []
            for part, score in zip(self.parts, self._row(self.scores, k.size(key.dim)), strict=True):
                with k.bound(*part):
                    scores.append(k.finish(self.node.attrs["formula"], score, extras))
            self._set_row(self.scores, k.size(key.dim), scores)
            return [greater_of(code, top, score) for top, score in zip(tops, scores, strict=True)]

        tops = k.loop(key, 0, count, finish_scores, old_tops)
        # While every key so far is masked, the weights are 0, not NaN: a later key may be visible.
        shifts = [code.where(top > -np.inf, top, 0) for top in tops]
        fading = [exp_nonpositive(code, old - shift) for old, shift in zip(old_tops, shifts, strict=True)]

        def exponentiate(row: Value, *sums: Value) -> list[Value]:
            pairs = zip(self._row(self.scores, row), shifts, strict=True)
            weights = [exp_nonpositive(code, score - shift) for score, shift in pairs]
            self._set_row(self.scores, row, weights)
            return [total + weight for total, weight in zip(sums, weights, strict=True)]

        faded = [total * factor for total, factor in zip(old_sums, fading, strict=True)]
        return tops, code.loop(0, count, 1, exponentiate, faded), fading

    def _mix(self, count: dims.Dim, fading: list[Value]) -> None:
        k, vectors, tile = self.k, len(self.parts), self.k.symbol()
        index = (*self.batch_index, self.first_key.dim + self.key.dim, self.feature.dim)
        element, depth = k.expressions.element(self.node.args[2], index), [Axis(self.key, count)]
        rows = [tile.dim + row for row in range(self.height)]
        if self.value_head % self.height:
            rows = [dims.minimum(row, self.value_head - 1) for row in rows]

        def one_tile() -> None:
            places = [k.size(tile.dim + row) for row in range(self.height)]
            faded = [a * b for place in places for a, b in zip(self._row(self.totals, place), fading, strict=True)]
            scalars = scalar_readers(k, element, self.feature, rows, depth)
            sums = accumulate(k, depth, scalars, lambda: self._row(self.scores, k.size(self.key.dim)), faded)
            for row, place in enumerate(places):
                self._set_row(self.totals, place, sums[row * vectors : (row + 1) * vectors])

        k.loop(tile, 0, self.value_head, one_tile, step=self.height)

    def _write(self, first: Value, sums: list[Value]) -> None:
        """Divides by the sums, and transposes into the result."""
        k, code, width = self.k, self.k.code, self.width
        scales = [1 / total for total in sums]
        # No visible key gives NaN, but no key at all gives 0.
        keeps = [total > 0 if self.node.attrs["zero_nan"] else k.size(self.keys) > 0 for total in sums]

        def divide(row: Value) -> None:
            parts = zip(self._row(self.totals, row), scales, keeps, strict=True)
            self._set_row(self.totals, row, [code.where(keep, total * scale, 0) for total, scale, keep in parts])

        code.loop(0, self.value_head, 1, divide)
        steps = code.constant([lane * width for lane in range(k.lanes)], I32, k.lanes)
        index = (*self.batch_index, self.query.dim, self.feature.dim + k.lane.dim)
        offset = ravel([index[axis] for axis in self.node.attrs["order"]], self.node.shape)

        def one_vector() -> None:
            base = k.size(self.feature.dim) * width + (k.size(self.query.dim) - first)
            k.store(k.buffer(RESULT, F32), offset, self.totals.gather(base, steps, k.mask))

        def one_query() -> None:
            k.vector_loop(self.feature, self.value_head, one_vector)

        k.loop(self.query, first, code.apply("min", first + len(sums) * k.lanes, k.size(self.queries)), one_query)


def attention(k: Kernel, node: Tensor) -> None:
    _Attention(k, node).emit()
