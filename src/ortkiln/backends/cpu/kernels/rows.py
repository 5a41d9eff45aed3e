"""Kernels for softmax and normalization. The first pass copies a row into a float32 result, for the others."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ortkiln.backends.codegen.expressions import LOAD
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.codegen.transcendental import exp_nonpositive
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.loops import cost_of
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.core import F32, F64, DType, Tensor
from ortkiln.graph.indexing import unravel
from ortkiln.graph.meanings import identity_of
from ortkiln.graph.op import Op
from ortkiln.steps.calls import RESULT


def greater_of(code: Code, best: Value, candidate: Value) -> Value:
    """One instruction, as it ignores a NaN. That still reaches the result, through its exponential."""
    return code.where(candidate > best, candidate, best)


class _Row:
    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        self._k, self.length = k, node.shape[-1]
        self._row, self._column = k.symbol(), k.symbol()
        self._count = dims.product(node.shape[:-1]) * dims.minimum(self.length, 1)
        self.index = (*unravel(self._row.dim, node.shape[:-1]), self._column.dim + k.lane.dim)
        self._offset = self._row.dim * self.length + self.index[-1]
        self._source, self._result = k.expressions.element(node.args[0], self.index), k.buffer(RESULT, node.dtype)

    def for_each(self, cost: int, body: Callable[[], None]) -> None:
        k, vectors = self._k, dims.ceil_div(self.length, self._k.lanes)
        k.loop(self._row, *k.share(self._count, vectors * (cost + cost_of(self._source)) + 50), body)

    def fetch(self) -> Value:
        """Each pass waits for the one before, so the processor would not reach the next row's memory early."""
        k, source = self._k, self._source
        below = k.size(self._offset - k.lane.dim + self.length)
        self._result.prefetch(below, locality=3)
        if source.kind is LOAD and source.dim == self._offset:
            k.buffer(source.payload, source.dtype).prefetch(below, locality=3)
        return self.write(self._k.vector(self._source)) if self._result.dtype == F32 else self.read()

    def read(self) -> Value:
        """A result of another type cannot hold the row."""
        k = self._k
        return k.load(self._result, self._offset) if self._result.dtype == F32 else k.vector(self._source)

    def write(self, value: Value) -> Value:
        self._k.store(self._result, self._offset, value)
        return value

    def fold(self, kind: Op, terms: Callable[[], Value], dtype: DType = F32) -> Value:
        k, code = self._k, self._k.code
        identity = code.constant(identity_of(kind, dtype), dtype, k.lanes)

        def step(total: Value) -> list[Value]:
            term = code.where(k.mask, terms(), identity) if k.mask else terms()
            return [greater_of(code, total, term) if kind is ops.MAX else total + term]

        return k.fold_lanes(kind, k.vector_loop(self._column, self.length, step, [identity])[0])

    def in_one_vector(self, function: Callable[[Value], Value]) -> None:
        """A row so short stays in a register. Reading back a masked store would stall."""
        k = self._k
        with k.bound({self._column: k.code.constant(0)}, k.first_lanes(k.size(self.length))):
            self.write(function(k.vector(self._source)))

    def update(self, change: Callable[[Value], Value]) -> None:
        def step() -> None:
            self.write(change(self.read()))

        self._k.vector_loop(self._column, self.length, step)


def softmax(k: CpuKernel, node: Tensor) -> None:
    row = _Row(k, node)

    def short(x: Value) -> Value:
        x = k.code.where(k.first_lanes(k.size(row.length)), x, -math.inf)
        weights = exp_nonpositive(k.code, x - k.fold_lanes(ops.MAX, x))
        return weights * (1 / k.fold_lanes(ops.ADD, weights))

    def body() -> None:
        top = row.fold(ops.MAX, row.fetch)
        scale = 1 / row.fold(ops.ADD, lambda: row.write(exp_nonpositive(k.code, row.read() - top)))
        row.update(lambda weight: weight * scale)

    row.for_each(20, partial(row.in_one_vector, short) if dims.bounds(row.length)[1] <= k.lanes else body)


def normalize(k: CpuKernel, node: Tensor) -> None:
    code, row = k.code, _Row(k, node)
    extras = [k.expressions.operand(extra, row.index) for extra in node.extras]

    def square(x: Value) -> Value:
        return x * x

    def body() -> None:
        count = code.cast(k.size(row.length), F32)
        if node.get(fused.NormalizeAttrs).center:
            # In float64 the sum of a constant row is exact. An error in its mean would be scaled up to about 1.
            total = row.fold(ops.ADD, lambda: code.cast(row.fetch(), F64), F64)
            mean = code.cast(total / code.cast(k.size(row.length), F64), F32)
            # The variance comes from a second pass: the mean of squares would cancel when the mean is large.
            squares = row.fold(ops.ADD, lambda: square(row.read() - mean))
        else:
            mean, squares = code.constant(0, F32), row.fold(ops.ADD, lambda: square(row.fetch()))
        scale = 1 / code.apply(ops.SQRT, squares / count + node.get(fused.NormalizeAttrs).epsilon)
        row.update(lambda x: k.finish(node.epilogue, (x - mean) * scale, extras))

    row.for_each(10, body)
