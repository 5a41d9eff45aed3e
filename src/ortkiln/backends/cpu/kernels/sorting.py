"""The kernel for `argsort`: a heap of the best indices so far, kept in the result, and sorted at the end."""

from __future__ import annotations

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.graph import dims, ops
from ortkiln.graph.core import I64, Tensor
from ortkiln.graph.indexing import unravel
from ortkiln.steps.calls import RESULT


def argsort(k: CpuKernel, node: Tensor) -> None:
    code, [x] = k.code, node.args
    result, row, column = k.buffer(RESULT, I64), k.symbol(), k.symbol()
    element = k.expressions.element(x, (*unravel(row.dim, x.shape[:-1]), column.dim))
    count, length = k.size(node.shape[-1]), k.size(x.shape[-1])

    def key(index: Value) -> Value:
        with k.bound({column: index}):
            return k.value(element)

    def less(a: Value, b: Value) -> Value:
        return (a < b) | (code.equal(a, a) & ~code.equal(b, b))

    def precedes(i: Value, j: Value) -> Value:
        a, b = (key(j), key(i)) if node.get(ops.SortAttrs).descending else (key(i), key(j))
        return less(a, b) | (~less(b, a) & (i < j))

    def one_row() -> None:
        base = k.size(row.dim) * count

        def sink(item: Value, hole: Value, size: Value) -> None:
            """Puts `item` in the hole or below it. The root holds the index that comes last."""

            def descend(hole: Value, child: Value) -> list[Value]:
                sibling = code.apply(ops.MIN, child + 1, size - 1)
                child = code.where(precedes(result.load(base + child), result.load(base + sibling)), sibling, child)
                later = result.load(base + child)
                rises = precedes(item, later)
                result.store(later, base + hole)
                return [code.where(rises, child, hole), code.where(rises, 2 * child + 1, size)]

            hole, _ = code.repeat(lambda hole, child: child < size, descend, [hole, 2 * hole + 1])
            result.store(item, base + hole)

        def offer(index: Value) -> None:
            code.branch(precedes(index, result.load(base)), lambda: sink(index, code.constant(0), count))

        def remove_root(step: Value) -> None:
            size = count - step
            item = result.load(base + size)
            result.store(result.load(base), base + size)
            sink(item, code.constant(0), size)

        code.loop(0, count, 1, lambda step: sink(count - 1 - step, count - 1 - step, count))
        code.loop(count, length, 1, offer)
        code.loop(1, count, 1, remove_root)

    rows = dims.product(x.shape[:-1]) * dims.minimum(node.shape[-1], 1)
    k.loop(row, *k.share(rows, 16 * x.shape[-1]), one_row)
