"""Attention for queries that are too few to fill a vector, as in decoding. The lanes hold features instead.

The keys are cut into *segments*, which `attend_segments` takes each by itself, so that one head can occupy many
workers. The main kernel then merges the segments' results.
"""

from __future__ import annotations

import numpy as np

from ortkiln.backends.codegen.expressions import LOAD
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.codegen.transcendental import exp_nonpositive
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.rows import greater_of
from ortkiln.backends.cpu.kernels.tiles import LINE
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.epilogue import NO_EPILOGUE
from ortkiln.graph.indexing import offset_beneath_views, ravel, unravel
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT
from ortkiln.targets import Dot

_SEGMENT = 64  # keys at most; with their values, they stay in the cache for all the heads that share them
_MOST_TOTALS = 8  # vectors of values that are summed at a time

# Its operands are attention's. It gives `[batch..., last query, segment, feature]`: the weighted values, then a
# vector of the greatest score, then one whose lanes add up to the sum of the weights.
ATTEND_SEGMENTS = Op("attend_segments", OpKind.KERNEL, fused.AttentionAttrs, main_operands=3)


def with_segments(g: Graph, node: Tensor, lanes: int) -> Tensor:
    """The same node, with an `attend_segments` as its last operand if a few queries may be left after whole vectors."""
    q, keys, values = node.args[:3]
    rest = q.shape[-2] % lanes
    few = dims.select(dims.at_most(rest, lanes // 4), rest, 0)
    is_regular = all(x.shape[-1] % lanes == 0 and _has_adjacent_features(x) for x in (keys, values))
    if few == 0 or not is_regular or node.get(fused.AttentionAttrs).dot is not Dot.FLOAT:
        return node
    shape = (*q.shape[:-2], few, dims.ceil_div(keys.shape[-2], _SEGMENT), values.shape[-1] + 2 * lanes)
    segments = g.node(ATTEND_SEGMENTS, node.args, shape, F32, node.attrs, node.epilogue)
    epilogue = node.epilogue.then(NO_EPILOGUE, len(node.extras), 1)
    return g.node(node.op, [*node.args, segments], node.shape, F32, node.attrs, epilogue)


def segments_of(node: Tensor) -> Tensor | None:
    return node.args[-1] if node.args[-1].op is ATTEND_SEGMENTS else None


def _counters(x: Tensor) -> list[Dim]:
    return [dims.symbol(f"axis{axis}").dim for axis in range(x.rank)]


def _has_adjacent_features(x: Tensor) -> bool:
    index = _counters(x)
    return dims.symbols_of(index[-1:]).isdisjoint(dims.symbols_of([offset_beneath_views(x, index) - index[-1]]))


def _group_size(keys: Tensor) -> int:
    """How many neighbouring heads have the same keys."""
    heads, index = keys.shape[-3] if keys.rank > 2 else 1, _counters(keys)
    if not isinstance(heads, int):
        return 1

    def is_shared(size: int) -> bool:
        first, last = (
            offset_beneath_views(keys, [*index[:-3], index[-3] * size + at, *index[-2:]]) for at in (0, size - 1)
        )
        return first == last

    return next((size for size in range(min(heads, _SEGMENT), 1, -1) if heads % size == 0 and is_shared(size)), 1)


class _Segment:
    """One segment for one query. The heads that share a segment follow each other."""

    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        self.k, self.node, (self.q, self.keys, self.values) = k, node, node.args[:3]
        *batch_shape, few, segments, _ = node.shape
        self.group, self.length = _group_size(self.keys), dims.ceil_div(self.keys.shape[-2], dims.maximum(segments, 1))
        self.space = (dims.product(batch_shape) // self.group, segments, few, self.group)
        self.batch, self.segment, self.query, self.member, self.next_batch, self.next_segment = (
            k.symbol() for _ in range(6)
        )
        self.index, self.next_index = (unravel(batch.dim, batch_shape) for batch in (self.batch, self.next_batch))
        self.first, self.row = self.segment.dim * self.length, self.q.shape[-2] - few + self.query.dim
        self.weights = k.scratch(F32, _SEGMENT)

    def emit(self) -> None:
        k, number, following = self.k, self.k.symbol(), self.k.symbol()
        cost = dims.minimum(self.keys.shape[-2], _SEGMENT) * (self.q.shape[-1] + self.node.shape[-1]) // k.lanes * 4
        first, last = k.share(dims.product(self.space), cost, per_worker=2)

        def one_item() -> None:
            shared, segment, query, member = unravel(number.dim, self.space)
            next_shared, next_segment, *_ = unravel(following.dim, self.space)
            places = {
                self.batch: shared * self.group + member,
                self.segment: segment,
                self.query: query,
                self.member: member,
                self.next_batch: next_shared * self.group,
                self.next_segment: next_segment,
            }
            # What another worker will read is left in its own cache.
            ahead = k.code.apply(ops.MIN, k.size(number.dim + dims.product(self.space[2:])), last - 1)
            with k.bound({following: ahead}), k.bound({at: k.pinned(k.size(value)) for at, value in places.items()}):
                self._attend()

        k.loop(number, first, last, one_item)

    def _attend(self) -> None:
        k, code, lanes, width = self.k, self.k.code, self.k.lanes, dims.static(self.values.shape[-1])
        key, feature, result, zero = k.symbol(), k.symbol(), k.buffer(RESULT, F32), code.constant(0, F32, lanes)
        place = ravel((*self.index, self.query.dim, self.segment.dim, 0), self.node.shape)
        step = max(size for size in range(lanes, _MOST_TOTALS * lanes + 1, lanes) if width % size == 0)
        count = k.size(dims.minimum(self.keys.shape[-2] - self.first, self.length))
        top = self._score(count)
        shift = shift_for(top)

        def weigh(at: Value, total: Value) -> list[Value]:
            self.weights.store(weight := exp_nonpositive(code, self.weights.load(at, lanes) - shift), at)
            return [total + weight]

        def mix(*totals: Value) -> list[Value]:
            weight, parts = self.weights.load(k.size(key.dim)), self._read(self.values, key.dim, feature.dim, step)
            return [code.multiply_add(weight, part, total) for part, total in zip(parts, totals, strict=True)]

        def some_features() -> None:
            for at, total in enumerate(k.loop(key, 0, count, mix, [zero] * (step // lanes))):
                result.store(total, k.size(place + feature.dim + at * lanes))

        result.store(top, k.size(place + width))
        result.store(code.loop(0, count, lanes, weigh, [zero])[0], k.size(place + width + lanes))
        k.loop(feature, 0, width, some_features, step=step)

    def _score(self, count: Value) -> Value:
        """Leaves the scores in `weights`, and returns the greatest in every lane."""
        k, code, lanes, head = self.k, self.k.code, self.k.lanes, dims.static(self.q.shape[-1])
        start, key, products = k.symbol(), k.symbol(), k.scratch(F32, lanes * lanes)
        index = (*self.index, self.first + start.dim + k.lane.dim, self.row)
        extras = [k.expressions.operand(extra, index) for extra in self.node.extras]
        query = self._features(self.q, self.row, 0, head)

        def multiply() -> None:
            total = code.constant(0, F32, lanes)
            for a, b in zip(query, self._read(self.keys, start.dim + key.dim, 0, head), strict=True):
                total = code.multiply_add(a, b, total)
            products.store(total, k.size(key.dim * lanes))

        def some_keys(top: Value) -> list[Value]:
            left = code.apply(ops.MIN, count - k.size(start.dim), lanes)
            k.loop(key, 0, left, multiply)
            sums = _sums_of_lanes(code, [products.load(at * lanes, lanes) for at in range(lanes)])
            with k.bound({}, mask := k.first_lanes(left)):
                sums = code.where(mask, sums, 0)  # stale scratch memory is often subnormal, which is slow
                scores = code.where(mask, k.finish(self.node.epilogue, sums, extras), -np.inf)
            self.weights.store(scores, k.size(start.dim))
            return [greater_of(code, top, scores)]

        [tops] = k.loop(start, 0, count, some_keys, [code.constant(-np.inf, F32, lanes)], lanes)
        return code.spread(k.fold_lanes(ops.MAX, tops), lanes)

    def _features(self, x: Tensor, token: Dim, start: Dim, count: int) -> list[Value]:
        k, places = self.k, range(0, count, self.k.lanes)
        return [k.vector(k.expressions.element(x, (*self.index, token, start + at + k.lane.dim))) for at in places]

    def _read(self, x: Tensor, key: Dim, start: Dim, count: int) -> list[Value]:
        """Of one of the segment's keys or values. The heads of a group share out the fetching of the next segment."""
        k, token = self.k, self.next_segment.dim * self.length + (self.member.dim * self.length + key) // self.group
        ahead = k.expressions.element(x, (*self.next_index, token, start))
        for line in range(0, count, LINE) if ahead.kind is LOAD else ():
            k.buffer(ahead.payload, F32).prefetch(k.size(ahead.dim) + line, locality=2)
        return self._features(x, self.first + key, start, count)


def attend_segments(k: CpuKernel, node: Tensor) -> None:
    _Segment(k, node).emit()


def merge_segments(k: CpuKernel, node: Tensor, segments: Tensor, batch: Shape, query: Dim) -> None:
    """Writes attention's result for one of the last queries."""
    code, lanes, memory, segment = k.code, k.lanes, k.buffer(segments, F32), k.symbol()
    few, count, width = segments.shape[-3], k.size(segments.shape[-2]), dims.static(node.args[2].shape[-1])
    place = ravel((*batch, query - (node.args[0].shape[-2] - few), segment.dim, 0), segments.shape)

    def load(at: int) -> Value:
        return memory.load(k.size(place) + at, lanes)

    [top] = k.loop(
        segment, 0, count, lambda top: [greater_of(code, top, load(width))], [code.constant(-np.inf, F32, lanes)]
    )
    shift, places = shift_for(top), [width + lanes, *range(0, width, lanes)]

    def add(*totals: Value) -> list[Value]:
        fading = exp_nonpositive(code, load(width) - shift)
        return [code.multiply_add(load(at), fading, total) for at, total in zip(places, totals, strict=True)]

    sums, *totals = k.loop(segment, 0, count, add, [code.constant(0, F32, lanes)] * len(places))
    weight, attrs = k.fold_lanes(ops.ADD, sums), node.get(fused.AttentionAttrs)

    def write(feature: Dim, value: Value) -> None:
        index = (*batch, query, feature + k.lane.dim)
        k.store(k.buffer(RESULT, F32), ravel([index[axis] for axis in attrs.order], node.shape), value)

    def weighted() -> None:
        for at, total in zip(places[1:], totals, strict=True):
            write(at, total * (1 / weight))

    def unweighted() -> None:
        k.vector_loop(at := k.symbol(), width, lambda: write(at.dim, without_weights(k, node, batch, at.dim)))

    # No visible key gives NaN, but no key at all gives 0.
    code.branch(weight > 0 if attrs.zero_nan else count > 0, weighted, unweighted)


def without_weights(k: CpuKernel, node: Tensor, batch: Shape, feature: Dim) -> Value:
    """A vector of the result of a query whose weights are all 0. It is NaN where a value is not finite."""
    code, values, key = k.code, node.args[2], k.symbol()
    element = k.expressions.element(values, (*batch, key.dim, feature + k.lane.dim))

    def add(total: Value) -> list[Value]:
        x = k.vector(element)
        parts = [x] if x.dtype == F32 else [code.bitcast(half, F32) for half in (x << 16, x & -(2**16))]  # bfloat16
        return [sum((part * 0 for part in parts), total)]

    return k.loop(key, 0, k.size(values.shape[-2]), add, [code.constant(0, F32, k.lanes)])[0]


def shift_for(top: Value) -> Value:
    """What is taken off the scores. While every key is masked, the weights are 0, not NaN: another may be visible."""
    return top.code.where(top > -np.inf, top, 0)


def _sums_of_lanes(code: Code, vectors: list[Value]) -> Value:
    """A vector whose lane `i` is the sum of `vectors[i]`."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    a, b = _sums_of_lanes(code, vectors[:half]), _sums_of_lanes(code, vectors[half:])
    return code.shuffle(a, b, range(0, 2 * a.lanes, 2)) + code.shuffle(a, b, range(1, 2 * a.lanes, 2))
