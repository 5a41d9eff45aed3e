"""Attention for one query, as in decoding. The lanes hold features, since other queries cannot fill them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortkiln.backends.codegen.expressions import Expression
from ortkiln.backends.codegen.memory import Memref
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.codegen.transcendental import exp_nonpositive
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.rows import greater_of
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.dims import Atom, Shape
from ortkiln.graph.indexing import ravel
from ortkiln.steps.calls import RESULT


class SingleQuery:
    """Takes a vector's worth of keys at a time, with a running softmax. `scratch` has room for as many vectors."""

    def __init__(self, k: CpuKernel, node: Tensor, batch: Shape, query: Atom, scratch: Memref) -> None:
        self._k, self._node, self._batch, self._query, self._scratch = k, node, batch, query, scratch
        self._first, self._key = k.symbol(), k.symbol()
        key = self._first.dim + self._key.dim
        self._q, self._keys, self._values = map(self._features, node.args[:3], (query.dim, key, key))
        index = (*batch, self._first.dim + k.lane.dim, query.dim)
        self._extras = [k.expressions.operand(extra, index) for extra in node.extras]

    def _features(self, tensor: Tensor, row: dims.Dim) -> list[Expression]:
        k = self._k
        starts = range(0, dims.static(tensor.shape[-1]), k.lanes)
        return [k.expressions.element(tensor, (*self._batch, row, start + k.lane.dim)) for start in starts]

    @property
    def is_possible(self) -> bool:
        """Whether the features are whole vectors that lie side by side."""
        whole = all(tensor.shape[-1] % self._k.lanes == 0 for tensor in self._node.args[:3])
        return whole and not self._k.irregularity([*self._keys, *self._values])

    def attend(self) -> None:
        k, code, node, scratch = self._k, self._k.code, self._node, self._scratch
        q, keys = [k.vector(part) for part in self._q], k.size(node.args[1].shape[-2])
        zero = code.constant(0, F32, k.lanes)

        def multiply() -> None:
            total = zero
            for own, part in zip(q, self._keys, strict=True):
                total = code.multiply_add(own, k.vector(part), total)
            scratch.store(total, k.size(self._key.dim * k.lanes))

        def mix(*totals: Value) -> list[Value]:
            weight, parts = scratch.load(k.size(self._key.dim)), zip(self._values, totals, strict=True)
            return [code.multiply_add(weight, k.vector(part), total) for part, total in parts]

        def some_keys(old_top: Value, sums: Value, *totals: Value) -> list[Value]:
            count = code.apply(ops.MIN, keys - k.size(self._first.dim), k.lanes)
            k.loop(self._key, 0, count, multiply)
            products = _sums_of_lanes(code, [scratch.load(row * k.lanes, k.lanes) for row in range(k.lanes)])
            with k.bound({}, mask := k.first_lanes(count)):
                products = code.where(mask, products, 0)  # stale scratch memory is often subnormal, which is slow
                scores = code.where(mask, k.finish(node.epilogue, products, self._extras), -np.inf)
            top = code.spread(k.fold_lanes(ops.MAX, greater_of(code, old_top, scores)), k.lanes)
            # While every key so far is masked, the weights are 0, not NaN: a later key may be visible.
            shift = code.where(top > -np.inf, top, 0)
            fading, weights = exp_nonpositive(code, old_top - shift), exp_nonpositive(code, scores - shift)
            scratch.store(weights, 0)
            return [top, sums * fading + weights, *k.loop(self._key, 0, count, mix, [t * fading for t in totals])]

        initial = [code.constant(-np.inf, F32, k.lanes), zero, *[zero] * len(self._values)]
        _, sums, *totals = k.loop(self._first, 0, keys, some_keys, initial, k.lanes)
        weight = k.fold_lanes(ops.ADD, sums)
        # No visible key gives NaN, but no key at all gives 0.
        keep = weight > 0 if node.get(fused.AttentionAttrs).zero_nan else keys > 0
        for part, total in enumerate(totals):
            index = (*self._batch, self._query.dim, part * k.lanes + k.lane.dim)
            offset = ravel([index[axis] for axis in node.get(fused.AttentionAttrs).order], node.shape)
            k.store(k.buffer(RESULT, F32), offset, code.where(keep, total * (1 / weight), 0))


def _sums_of_lanes(code: Code, vectors: Sequence[Value]) -> Value:
    """A vector whose lane `i` is the sum of `vectors[i]`."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    a, b = _sums_of_lanes(code, vectors[:half]), _sums_of_lanes(code, vectors[half:])
    return code.shuffle(a, b, range(0, 2 * a.lanes, 2)) + code.shuffle(a, b, range(1, 2 * a.lanes, 2))
