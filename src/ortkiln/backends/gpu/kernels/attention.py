"""Attention with a running softmax, which stores no scores.

A few queries would leave its tiles empty and most of a GPU idle. Their weights are stored instead, which takes no
more memory than a few features of the keys do. With dynamic sizes a program holds both forms, and the sizes pick one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ortkiln.backends.codegen.expressions import Expression
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.codegen.transcendental import exp_nonpositive
from ortkiln.backends.gpu.kernels.kernel import RUN, SHARED, GpuKernel
from ortkiln.backends.gpu.kernels.products import THIN, Product
from ortkiln.backends.gpu.kernels.tiles import Operand, make_tile
from ortkiln.backends.gpu.targets import MOST_READS, WORKGROUP_SIZE
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I32, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.masks import is_matrix, with_masks_inlined
from ortkiln.graph.op import Op, OpKind

_QUERIES, _KEYS, _MOST_FEATURES = 64, 32, 128  # of a block
_PAIR = WORKGROUP_SIZE // _QUERIES  # the threads that share a query's softmax
# A row of scores ends with a number from each of those threads, and a factor for the query's sums.
_PITCH, _FACTOR = _KEYS + RUN, _KEYS + _PAIR


class RunningAttrs(NamedTuple):
    """As for `attention`. After the values come the weights of the queries, if those are few, or else of none."""

    zero_nan: bool
    order: tuple[int, ...]
    precision: str = "exact"


RUNNING_ATTENTION = Op(
    "running_attention", OpKind.KERNEL, RunningAttrs, main_operands=4, products=fused.ATTENTION.products
)


def expand(g: Graph, node: Tensor) -> Tensor:
    if len((inlined := with_masks_inlined(g, node, _is_cheap)).args) < MOST_READS:
        node = inlined
    (q, k, v), (zero_nan, order, _) = node.args[:3], node.get(fused.AttentionAttrs)
    batch, queries = q.rank - 2, q.shape[-2]
    few = dims.select(dims.at_most(queries, THIN), dims.minimum(queries, THIN), 0)

    def of_few(x: Tensor) -> Tensor:
        return x if x.rank < 2 or x.shape[-2] == 1 else g.slice(x, x.rank - 2, 0, few)

    shape = (*q.shape[:batch], few, k.shape[-2])
    if few == 0:
        weights = g.full(shape, 0, F32)
    else:
        operands = [of_few(q), g.transpose(k, [*range(batch), batch + 1, batch]), *map(of_few, node.extras)]
        scores = g.node(fused.DENSE, operands, shape, F32, ops.ContractAttrs(batch, depth=1), node.epilogue)
        weights = fused.softmax(g, scores)
    if zero_nan:
        weights = g.where(g.equal(weights, weights), weights, 0)
    attrs = RunningAttrs(zero_nan, order)
    return g.node(RUNNING_ATTENTION, [q, k, v, weights, *node.extras], node.shape, F32, attrs, node.epilogue)


def _is_cheap(mask: Tensor, depth: int = 4) -> bool:
    is_simple = mask.op.is_elementwise and mask.op.cost <= 1 and depth > 0
    return not is_matrix(mask) or (is_simple and all(_is_cheap(arg, depth - 1) for arg in mask.args))


def _store(k: GpuKernel, node: Tensor, value: Value, index: Shape) -> None:
    k.store(value, ravel([index[axis] for axis in node.get(RunningAttrs).order], node.shape))


def thin_attention(k: GpuKernel, node: Tensor) -> None:
    values, weights = node.args[2:4]
    if weights.shape[-2] != 0:
        Product(k, weights, values, ops.ContractAttrs(node.rank - 2, depth=1), partial(_store, k, node)).in_teams()


def tiled_attention(k: GpuKernel, node: Tensor) -> None:
    if (enabled := dims.less(THIN, node.args[0].shape[-2])) != 0:
        blocks = _Blocks(k, node)
        k.launch(enabled * dims.product(blocks.grid), blocks.emit)


class _Blocks:
    """A workgroup takes a block of queries through all the keys, for some or all features of the values."""

    def __init__(self, k: GpuKernel, node: Tensor) -> None:
        self._k, self._node, self._attrs = k, node, node.get(RunningAttrs)
        *self._batch, self._queries, self._depth = node.args[0].shape
        self._keys, self._features = node.args[2].shape[-2:]
        parts = dims.ceil_div(self._features, _MOST_FEATURES)
        width = dims.static(dims.ceil_div(self._features, 32 * parts)) * 32
        self.grid = dims.product(self._batch), dims.ceil_div(self._queries, _QUERIES), parts
        self._score_tile = make_tile(k, F32, self._attrs.precision, _QUERIES, _KEYS)
        self._result_tile = make_tile(k, F32, self._attrs.precision, _QUERIES, width)
        self._slabs, self._scores = k.shared(I32, self._result_tile.slab_words), k.shared(F32, _QUERIES * _PITCH)
        self._row, self._member = k.split(k.thread, _QUERIES, _PAIR)

    def emit(self, group: Dim) -> None:
        k, code, tile, (queries, keys, values) = self._k, self._k.code, self._result_tile, self._node.args[:3]
        batch, block, part = map(k.let, unravel(group, self.grid))
        outer, first_query, first_feature = unravel(batch, self._batch), block * _QUERIES, part * tile.columns
        query = k.let(dims.minimum(first_query + self._row, self._queries - 1))

        def element(x: Tensor, token: Dim, feature: Dim) -> Expression:
            return k.expressions.element(x, (*outer, token, feature))

        def weight(row: Dim, key: Dim) -> Expression:
            return k.expressions.make(SHARED, F32, dim=row * _PITCH + key, payload=self._scores)

        def one_block(number: Dim, top: Value, total: Value, *sums: Value) -> list[Value]:
            first = number * _KEYS
            self._score(
                Operand(partial(element, queries), first_query, self._queries, self._depth),
                Operand(partial(element, keys), first, self._keys, self._depth),
            )
            top, total = self._weigh(top, total, (*outer, query), first)
            count = _KEYS if self._keys % _KEYS == 0 else k.let(dims.minimum(self._keys - first, _KEYS))
            left = Operand(weight, 0, _QUERIES, _KEYS)
            right = Operand(lambda at, key: element(values, first + key, at), first_feature, self._features, count)
            return [top, total, *tile.multiply(self._slabs, left, right, _KEYS, self._scaled(sums))]

        def write(value: Value, row: Dim, column: Dim) -> None:
            query, feature = k.let(first_query + row), k.let(first_feature + column)
            inside = dims.all_of(dims.less(query, self._queries), dims.less(feature, self._features))
            k.when(inside, lambda: _store(k, self._node, value, (*outer, query, feature)))

        start = [code.constant(-math.inf, F32), code.constant(0, F32), *tile.zeros()]
        _, share, *sums = k.loop(0, dims.ceil_div(self._keys, _KEYS), 1, one_block, start)
        total = self._join(share, partial(code.combine, ops.ADD))
        # No visible key gives NaN, but no key at all gives 0.
        failed = code.where(k.size.holds(0 if self._attrs.zero_nan else self._keys), code.constant(math.nan, F32), 0)
        self._publish(code.where(code.equal(total, total) & (total > 0), 1 / total, failed))
        tile.hand_out(self._slabs, self._scaled(sums), write)

    def _score(self, queries: Operand, keys: Operand) -> None:
        k, tile = self._k, self._score_tile
        scores = tile.multiply(self._slabs, queries, keys, self._depth, tile.zeros())
        k.store_all(self._scores, {row * _PITCH + key: x for (row, key), x in zip(tile.places, scores, strict=True)})
        k.code.barrier()

    def _weigh(self, top: Value, total: Value, index: Shape, first: Dim) -> tuple[Value, Value]:
        """Turns a block's scores into weights. Returns the query's greatest score, and this thread's sum of weights.

        A score of NaN or infinity leaves NaN in that sum for good, whatever becomes of the greatest.
        """
        k, code, scores, hidden = self._k, self._k.code, self._scores, self._k.code.constant(-math.inf, F32)

        def greater(a: Value, b: Value) -> Value:
            return code.where(b > a, b, a)

        def kept(x: Value) -> Value:
            """With `zero_nan`, a NaN in the sums must be one that the values have brought."""
            return code.where(code.equal(x, x), x, 0) if self._attrs.zero_nan else x

        def mask(step: Dim, top: Value) -> list[Value]:
            key = step + self._member
            place, last = k.size(self._row * _PITCH + key), self._keys - 1
            score = k.finish(self._node, scores.load(place), (*index, k.let(dims.minimum(first + key, last))))
            if self._keys % _KEYS != 0:
                score = code.where(k.size(first + key) <= k.size(last), score, hidden)
            scores.store(score, place)
            return [greater(top, score)]

        def exponentiate(step: Dim, total: Value) -> list[Value]:
            place = k.size(self._row * _PITCH + step + self._member)
            weight = exp_nonpositive(code, scores.load(place) - shift)
            scores.store(kept(weight), place)
            return [code.combine(ops.ADD, total, weight)]

        new_top = self._join(k.loop(0, _KEYS, _PAIR, mask, [top])[0], greater)
        shift = code.where(code.equal(code.bitcast(new_top, I32), code.bitcast(hidden, I32)), 0, new_top)
        factor = exp_nonpositive(code, top - shift)
        [total] = k.loop(0, _KEYS, _PAIR, exponentiate, [total * factor])
        self._publish(kept(factor))
        return new_top, total

    def _join(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Of the two threads that share a query."""
        k, start = self._k, self._row * _PITCH + _KEYS
        self._scores.store(value, k.size(start + self._member))
        k.code.barrier()
        return combine(*k.load_all(self._scores, [start, start + 1]))

    def _publish(self, factor: Value) -> None:
        k = self._k
        k.when(dims.equal(self._member, 0), lambda: self._scores.store(factor, k.size(self._row * _PITCH + _FACTOR)))
        k.code.barrier()

    def _scaled(self, sums: Sequence[Value]) -> list[Value]:
        """Each by the factor that was published for its query."""
        k, rows = self._k, [row for row, _ in self._result_tile.places]
        factors = {row: self._scores.load(k.size(row * _PITCH + _FACTOR)) for row in dict.fromkeys(rows)}
        return [k.code.combine(ops.MUL, total, factors[row]) for row, total in zip(rows, sums, strict=True)]
