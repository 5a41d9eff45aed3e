"""The kernel for `argsort`: a heap of the best entries so far, kept in the result, and sorted at the end."""

from __future__ import annotations

from functools import partial

from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.graph import dims, ops
from ortkiln.graph.core import F32, I32, I64, Tensor
from ortkiln.graph.indexing import unravel
from ortkiln.steps.calls import RESULT

_INDEX_BITS = 32
_GREATEST = 2**31 - 1


def _less(code: Code, a: Value, b: Value) -> Value:
    """NaN is the greatest."""
    return (a < b) | (code.equal(a, a) & ~code.equal(b, b))


def _ordinal(code: Code, key: Value) -> Value:
    """For a key of up to 32 bits, an integer in the range of int32 that has the order of `_less`."""
    if key.dtype.kind != "f":
        return code.cast(key, I64) - (_GREATEST + 1 if key.dtype.kind == "u" else 0)
    key = code.cast(key, F32)
    bits = code.bitcast(key, I32)
    # Subnormals are compared, and not read from their bits, as the session may flush them.
    signed = code.where(code.equal(key, 0), 0, code.where(bits < 0, -(bits & _GREATEST), bits))
    return code.cast(code.where(code.equal(key, key), signed, _GREATEST), I64)


class _Sorter:
    """An entry is an index. If `is_packed`, its key's rank lies above that, so one comparison orders two entries."""

    def __init__(self, k: CpuKernel, node: Tensor, row: dims.Atom, *, is_packed: bool) -> None:
        [x] = node.args
        self._k, self._code, self._is_packed = k, k.code, is_packed
        self._descends = node.get(ops.SortAttrs).descending
        self._column, outer = k.symbol(), unravel(row.dim, x.shape[:-1])
        self._element = k.expressions.element(x, (*outer, self._column.dim))
        self._elements = k.expressions.element(x, (*outer, self._column.dim + k.lane.dim))
        self._is_long = dims.bounds(x.shape[-1] - node.shape[-1])[1] >= 2 * k.lanes
        self._result, self._base = k.buffer(RESULT, I64), k.size(row.dim * node.shape[-1])
        self._count, self._length = k.size(node.shape[-1]), k.size(x.shape[-1])

    def sort(self) -> None:
        code, count = self._code, self._count

        def add(step: Value) -> None:
            self._sink(self._entry(count - 1 - step), count - 1 - step, count)

        def remove_root(step: Value) -> None:
            size = count - step
            entry = self._load(size)
            self._store(self._index(self._load(0)), size)
            self._sink(entry, code.constant(0), size)

        code.loop(0, count, 1, add)
        if self._is_long:
            code.loop(count, self._length, self._k.lanes, self._offer_vector)
        else:
            code.loop(count, self._length, 1, self._offer)
        code.loop(1, count, 1, remove_root)
        self._store(self._index(self._load(0)), 0)

    def _load(self, place: Value | int) -> Value:
        return self._result.load(self._base + place)

    def _store(self, entry: Value, place: Value | int) -> None:
        self._result.store(entry, self._base + place)

    def _key(self, index: Value) -> Value:
        with self._k.bound({self._column: index}):
            return self._k.value(self._element)

    def _entry(self, index: Value) -> Value:
        if not self._is_packed:
            return index
        rank = _ordinal(self._code, self._key(index))
        return (~rank if self._descends else rank) << _INDEX_BITS | index

    def _index(self, entry: Value) -> Value:
        return entry & 2**_INDEX_BITS - 1 if self._is_packed else entry

    def _beats(self, a: Value, b: Value) -> Value:
        return _less(self._code, *((b, a) if self._descends else (a, b)))

    def _precedes(self, first: Value, second: Value) -> Value:
        if self._is_packed:
            return first < second
        a, b = self._key(first), self._key(second)
        return self._beats(a, b) | (~self._beats(b, a) & (first < second))

    def _sink(self, entry: Value, hole: Value, size: Value) -> None:
        """Puts `entry` in the hole or below it. The root holds the one that comes last."""
        code = self._code

        def descend(hole: Value, child: Value, _: Value) -> list[Value]:
            sibling = code.apply(ops.MIN, child + 1, size - 1)
            left, right = self._load(child), self._load(sibling)
            goes_right = self._precedes(left, right)
            child, later = code.where(goes_right, sibling, child), code.where(goes_right, right, left)
            rises = self._precedes(entry, later)
            self._store(later, hole)
            return [code.where(rises, child, hole), 2 * child + 1, rises]

        start = [hole, 2 * hole + 1, code.constant(True, bool)]
        hole, *_ = code.repeat(lambda hole, child, rises: rises & (child < size), descend, start)
        self._store(entry, hole)

    def _offer(self, index: Value) -> None:
        entry = self._entry(index)
        sink = partial(self._sink, entry, self._code.constant(0), self._count)
        self._code.branch(self._precedes(entry, self._load(0)), sink)

    def _offer_vector(self, start: Value) -> None:
        """In a long row, most vectors hold nothing that beats the root. A last, partial one is offered untested."""
        k, code = self._k, self._code
        stop = code.apply(ops.MIN, start + k.lanes, self._length)

        def any_beats_root() -> list[Value]:
            root = code.spread(self._key(self._index(self._load(0))), k.lanes)
            with k.bound({self._column: start}):
                return [code.any(self._beats(k.vector(self._elements), root))]

        [is_wanted] = code.branch(
            code.equal(stop, start + k.lanes), any_beats_root, lambda: [code.constant(True, bool)]
        )
        code.branch(is_wanted, lambda: code.loop(start, stop, 1, self._offer))


def argsort(k: CpuKernel, node: Tensor) -> None:
    [x], row = node.args, k.symbol()
    can_pack = dims.at_most(x.shape[-1], 2**_INDEX_BITS) if x.dtype.itemsize <= 4 else 0

    def sort(is_packed: bool) -> None:
        _Sorter(k, node, row, is_packed=is_packed).sort()

    def one_row() -> None:
        if isinstance(can_pack, int):
            sort(bool(can_pack))
        else:
            k.code.branch(k.size.holds(can_pack), partial(sort, True), partial(sort, False))

    rows = dims.product(x.shape[:-1]) * dims.minimum(node.shape[-1], 1)
    k.loop(row, *k.share(rows, x.shape[-1] + 64 * node.shape[-1]), one_row)
