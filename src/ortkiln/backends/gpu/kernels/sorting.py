"""Kernels for `argsort`. Each element finds its own place, by counting those that precede it.

A long axis is cut into runs. Within its run an element is compared with all others; in the other runs, which are
sorted by then, it searches by halves.
"""

from __future__ import annotations

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.gpu.kernels.kernel import GpuKernel
from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import I32, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.op import Op, OpKind

_RUN = 1024
_COMPARISONS_PER_STEP = 8

MERGE = Op("merge", OpKind.KERNEL, ops.SortAttrs)  # of the values and their sorted runs


def sort_in_runs(g: Graph, node: Tensor) -> Tensor | None:
    """The first sort has an axis for the runs, and keeps of each only as many as are wanted of all."""
    [x] = node.args
    if dims.bounds(x.shape[-1])[1] <= _RUN:
        return None
    shape = (*x.shape[:-1], dims.ceil_div(x.shape[-1], _RUN), dims.minimum(node.shape[-1], _RUN))
    runs = g.node(ops.ARGSORT, [x], shape, I32, node.attrs)
    return g.node(MERGE, [x, runs], node.shape, node.dtype, node.attrs)


class _Element:
    """One of a row, whose place is sought."""

    def __init__(self, k: GpuKernel, node: Tensor, row: Shape, position: Dim) -> None:
        self._k, self._node, self._row, self._position = k, node, row, position
        self._key = k.element(node.args[0], (*row, position))

    def follows(self, position: Dim) -> Value:
        """NaN is the greatest, and equal elements keep their order."""
        k, other = self._k, self._k.element(self._node.args[0], (*self._row, position))

        def less(a: Value, b: Value) -> Value:
            return (a < b) | (k.code.equal(a, a) & ~k.code.equal(b, b))

        a, b = (self._key, other) if self._node.get(ops.SortAttrs).descending else (other, self._key)
        return less(a, b) | (~less(b, a) & (k.size(position) < k.size(self._position)))

    def put(self, rank: Value, *run: Dim) -> None:
        k, node = self._k, self._node
        offset = ravel((*self._row, *run, k.let(rank)), node.shape)
        k.code.branch(
            rank < k.size(node.shape[-1]), lambda: k.store(k.code.cast(k.size(self._position), node.dtype), offset)
        )


def argsort(k: GpuKernel, node: Tensor) -> None:
    """An element gives up once it is out of the running."""
    code, [x] = k.code, node.args
    longest = max(min(dims.bounds(x.shape[-1])[1], _RUN), 1)
    unrolled = min(longest, _COMPARISONS_PER_STEP)

    def place(number: Dim) -> None:
        *row, position = map(k.let, unravel(number, x.shape))
        own, run = _Element(k, node, tuple(row), position), k.let(position // _RUN)
        stop = k.let(dims.minimum((run + 1) * _RUN, x.shape[-1]))

        def count(start: Value, rank: Value) -> list[Value]:
            first = k.let(start)
            for at in (first + step for step in range(unrolled)):
                precedes = own.follows(k.let(dims.minimum(at, stop - 1))) & (k.size(at) < k.size(stop))
                rank = rank + code.cast(precedes, I32)
            return [start + unrolled, rank]

        def goes_on(at: Value, rank: Value) -> Value:
            return (at < k.size(stop)) & (rank < k.size(node.shape[-1]))

        _, rank = code.repeat(goes_on, count, [k.size(run * _RUN), code.constant(0)])
        own.put(rank, *[run] * (node.rank - x.rank))

    k.iterations += dims.ceil_div(longest, unrolled) + 1
    k.for_each(x.size, place)


def merge(k: GpuKernel, node: Tensor) -> None:
    code, (x, runs) = k.code, node.args
    count, kept = runs.shape[-2:]

    def length_of(run: Dim) -> Dim:
        return k.let(dims.minimum(kept, x.shape[-1] - run * _RUN))

    def place(row: Shape, own_run: Dim, turn: Dim) -> None:
        own = _Element(k, node, row, k.let(k.element(runs, (*row, own_run, turn))))

        def search(run: Dim, rank: Value) -> list[Value]:
            length, ahead = k.size(length_of(run)), code.constant(0)
            for bit in reversed(range(min(dims.bounds(kept)[1], _RUN).bit_length())):
                tried = code.apply(ops.MIN, ahead + 2**bit, length)
                ahead = code.where(own.follows(k.let(k.element(runs, (*row, run, k.let(tried - 1))))), tried, ahead)
            return [rank + ahead]

        own.put(k.loop(0, count, 1, search, [code.constant(0)])[0])

    def one_thread(number: Dim) -> None:
        *row, run, turn = map(k.let, unravel(number, runs.shape))
        k.when(dims.less(turn, length_of(run)), lambda: place(tuple(row), run, turn))

    k.for_each(runs.size, one_thread)
