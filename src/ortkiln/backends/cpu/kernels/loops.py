"""Kernels for the core operators that are plain loop nests: maps, reductions, scans and scatters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ortkiln.backends.codegen.expressions import Expression
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.pieces import each_piece, seams
from ortkiln.backends.cpu.kernels.transposing import better_axis, copy_transposing
from ortkiln.graph import dims, ops
from ortkiln.graph.core import I32, Tensor
from ortkiln.graph.dims import Atom, Dim, Shape
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.meanings import identity_of
from ortkiln.steps.calls import RESULT, STATUS

_LONG_ROW = 4096
_LONG_FOLD, _FEWEST_TASKS = 64, 16
_MANY_ROWS, _MOST_PIECES = 64, 9


@dataclass(frozen=True)
class Rows:
    """A shape as rows of vectors."""

    row: Atom
    column: Atom
    count: Dim
    length: Dim
    expression: Expression
    penalty: float  # the relative time that an element takes


def as_rows(k: CpuKernel, shape: Shape, build: Callable[[Shape], Expression]) -> Rows:
    """Makes the rows as long as the expression's loads stay regular."""
    row, column = k.symbol(), k.symbol()
    candidates = []
    for split in [axis for axis, size in enumerate(shape) if size != 1] or [0]:
        outer, inner = shape[:split], shape[split:]
        length = dims.product(inner)
        index = unravel(row.dim, outer) + unravel(column.dim + k.lane.dim, inner)
        expression = build(index)
        irregularity, typical = k.irregularity([expression]), max(dims.estimate(length), 1)
        penalty = (1 + 4 * irregularity) * -(-typical // k.lanes) * k.lanes / typical
        candidates.append(Rows(row, column, dims.product(outer), length, expression, penalty))
        if not irregularity:
            break
    return min(candidates, key=lambda rows: rows.penalty)


def cost_of(expression: Expression) -> int:
    return 1 + sum(part.kind.cost for part in expression.walk(set()))


def for_each_vector(k: CpuKernel, rows: Rows, cost: Dim, body: Callable[[], None], *, hoist: bool = True) -> None:
    """Runs `body` for each vector of the rows, on all workers. Nothing runs if there are no elements."""
    code, vectors = k.code, dims.ceil_div(rows.length, k.lanes)

    def one_row(part: tuple[Value, Value] | None = None) -> None:
        if hoist:
            k.hoist(rows.expression, rows.column, k.lane)
        k.vector_loop(rows.column, rows.length, body, part=part)

    if dims.bounds(rows.length)[1] <= _LONG_ROW and rows.count != 1:
        k.loop(rows.row, *k.share(rows.count * dims.minimum(rows.length, 1), vectors * cost), one_row)
        return
    first, last = k.share(rows.count * vectors, cost)
    per_row = k.size(vectors)

    def part_of_row() -> None:
        start = k.size(rows.row.dim) * per_row
        stop = code.apply(ops.MIN, (last - start) * k.lanes, k.size(rows.length))
        one_row((code.apply(ops.MAX, first - start, 0) * k.lanes, stop))

    k.loop(rows.row, k.pinned(first / per_row), (last + per_row - 1) / per_row, part_of_row)


def copy(k: CpuKernel, source: Tensor, element: Callable[[Shape], Expression]) -> None:
    """Writes a tensor of the shape and type of `source`."""
    if _copy_in_pieces(k, source, element):
        return
    rows, result = as_rows(k, source.shape, element), k.buffer(RESULT, source.dtype)
    if (axis := better_axis(k, source, element, k.irregularity([rows.expression]))) is not None:
        copy_transposing(k, source, element, axis)
        return
    offset = rows.row.dim * rows.length + rows.column.dim + k.lane.dim
    for_each_vector(k, rows, cost_of(rows.expression), lambda: k.store(result, offset, k.value(rows.expression)))


def _copy_in_pieces(k: CpuKernel, source: Tensor, element: Callable[[Shape], Expression]) -> bool:
    """If its rows are a concatenation of a few long parts, each gets a loop, and no vector is tested for its part."""
    length, count = dims.product(source.shape[-1:]), dims.product(source.shape[:-1])
    if not isinstance(length, int) or not k.lanes < length <= _LONG_ROW or dims.bounds(count)[1] < _MANY_ROWS:
        return False
    row, column = k.symbol(), k.symbol(length - 1)
    index = unravel(row.dim, source.shape[:-1])
    anywhere = element((*index, column.dim))
    edges = [0, *seams(anywhere, column, length), length]
    if not 2 < len(edges) <= _MOST_PIECES or min(b - a for a, b in pairwise(edges)) < k.lanes // 2:
        return False

    def write(at: Dim, part: Expression) -> None:
        k.store(k.buffer(RESULT, source.dtype), row.dim * length + at, k.value(part))

    def one_row() -> None:
        k.hoist(anywhere, column)
        each_piece(k, length, lambda at: element((*index, at)), write)

    k.loop(row, *k.share(count, -(-length // k.lanes) * cost_of(anywhere) // (len(edges) - 1)), one_row)
    return True


def materialize(k: CpuKernel, node: Tensor) -> None:
    copy(k, node, lambda index: k.expressions.computed(node, index))


def verify(k: CpuKernel, node: Tensor) -> None:
    """Leaves the first failure's number, plus 1, in the status."""
    code, [wrong] = k.code, node.args
    rows, status = as_rows(k, wrong.shape, lambda index: k.expressions.element(wrong, index)), k.buffer(STATUS, I32)
    failure = code.cast(k.argument(node.get(ops.VerifyAttrs).failure + 1), I32)

    def record() -> None:
        earlier = status.load(0)
        status.store(code.where(earlier > 0, earlier, failure), 0)

    def body() -> None:
        found = k.vector(rows.expression)
        code.branch(code.any(found & k.mask if k.mask else found), record)

    for_each_vector(k, rows, cost_of(rows.expression), body)


def _merged(index: Sequence[Dim], axes: Sequence[int], values: Sequence[Dim]) -> Shape:
    given = dict(zip(axes, values, strict=True))
    return tuple(given.get(axis, at) for axis, at in enumerate(index))


def reduce(k: CpuKernel, node: Tensor) -> None:
    with k.widened(_registers_for(k, node)):
        _reduce(k, node)


def _registers_for(k: CpuKernel, node: Tensor) -> int:
    """Each step of a long fold waits for the one before, unless several vectors of neighbouring results take turns."""
    [x], axes = node.args, node.get(ops.ReduceAttrs).axes
    length = dims.product(x.shape[max(axes, default=x.rank) + 1 :][-1:])
    if dims.estimate(dims.product(x.shape[axis] for axis in axes)) < _LONG_FOLD or not isinstance(length, int):
        return 1
    widths = (count for count in (4, 2) if length % (count * k.lanes) == 0)
    return next((count for count in widths if dims.estimate(node.size) >= _FEWEST_TASKS * count * k.lanes), 1)


def _reduce(k: CpuKernel, node: Tensor) -> None:
    """The lanes hold either neighbouring results or neighbouring terms of one result, whichever reads better."""
    code, [x], (kind, axes, _) = k.code, node.args, node.get(ops.ReduceAttrs)
    result, folded = k.buffer(RESULT, node.dtype), tuple(x.shape[axis] for axis in axes)
    identity = code.constant(identity_of(kind, node.dtype), node.dtype, k.lanes)
    counters, place = [k.symbol() for _ in axes], k.symbol()
    taps = [counter.dim for counter in counters]
    across = as_rows(k, node.shape, lambda index: k.expressions.element(x, _merged(index, axes, taps)))
    kept = unravel(place.dim, node.shape)
    within = as_rows(k, folded, lambda index: k.expressions.element(x, _merged(kept, axes, index)))
    cost = cost_of(within.expression)

    def fold_from(depth: int, total: Value) -> list[Value]:
        if depth == len(axes):
            return [k.combine(kind, total, k.value(across.expression))]
        return k.loop(counters[depth], 0, k.size(folded[depth]), lambda total: fold_from(depth + 1, total), [total])

    def neighbours() -> None:
        offset = across.row.dim * across.length + across.column.dim + k.lane.dim
        k.store(result, offset, fold_from(0, identity)[0])

    def take_in(total: Value) -> list[Value]:
        terms = k.vector(within.expression)
        return [k.combine(kind, total, code.where(k.mask, terms, identity) if k.mask else terms)]

    def one_result() -> None:
        def one_row(total: Value) -> list[Value]:
            return k.vector_loop(within.column, within.length, take_in, [total])

        [total] = k.loop(within.row, 0, k.size(within.count), one_row, [identity])
        k.store(result, place.dim, k.fold_lanes(kind, total))

    # Folding the lanes at the end costs about as much as a few more vectors.
    if across.penalty <= within.penalty + 4 * k.lanes / max(dims.estimate(dims.product(folded)), 1):
        for_each_vector(k, across, dims.product(folded) * cost, neighbours, hoist=False)
    else:
        k.loop(place, *k.share(node.size, dims.ceil_div(dims.product(folded), k.lanes) * cost + 8), one_result)


def scan(k: CpuKernel, node: Tensor) -> None:
    [x], (kind, axis) = node.args, node.get(ops.ScanAttrs)
    result, length, step = k.buffer(RESULT, node.dtype), x.shape[axis], k.symbol()
    outer, inner = x.shape[:axis], x.shape[axis + 1 :]
    row, column = k.symbol(), k.symbol()
    lanes = k.lanes if dims.product(inner) != 1 else 0
    index = (*unravel(row.dim, outer), step.dim, *unravel(column.dim + k.lane.dim, inner))
    element = k.expressions.element(x, index)

    def advance(total: Value) -> list[Value]:
        total = k.combine(kind, total, k.value(element))
        k.store(result, ravel(index, x.shape), total)
        return [total]

    def run() -> None:
        k.loop(step, 0, k.size(length), advance, [k.code.constant(identity_of(kind, x.dtype), x.dtype, lanes)])

    rows = Rows(row, column, dims.product(outer), dims.product(inner), element, 1)
    if lanes:
        for_each_vector(k, rows, length * cost_of(element), run, hoist=False)
    else:
        k.loop(row, *k.share(rows.count, length * cost_of(element)), run)


def start_scatter(k: CpuKernel, node: Tensor) -> None:
    copy(k, node, lambda index: k.expressions.element(node.args[0], index))


def scatter(k: CpuKernel, node: Tensor) -> None:
    """Runs on one worker, because indices may repeat."""
    code, kind, (_, updates, *indices) = k.code, node.get(ops.ScatterAttrs).kind, node.args
    result, row, column = k.buffer(RESULT, node.dtype), k.symbol(), k.symbol()
    shape = updates.shape
    # Whole vectors can be written if only the last index differs between neighbouring updates, and by 1.
    for last in (column.dim + k.lane.dim, column.dim):
        index = (*unravel(row.dim, shape[:-1]), last)[: len(shape)] if shape[-1:] != (1,) else unravel(row.dim, shape)
        places = [k.expressions.position(part, index, size) for part, size in zip(indices, node.shape, strict=True)]
        offset = ravel([place for place, _ in places], node.shape)
        if vectorized := k.lane_stride(offset) == 1:
            break
    element = k.expressions.element(updates, index)

    def write() -> None:
        value = k.value(element)
        k.store(result, offset, k.combine(kind, k.load(result, offset), value) if kind else value)

    def update() -> None:
        inside = code.constant(True, bool)
        for place, raw in places:
            if raw:
                inside = inside & code.equal(k.value(raw), k.size(place))
        code.branch(inside, write)

    def one_row() -> None:
        length = dims.product(shape[-1:])
        if vectorized:
            k.vector_loop(column, length, update)
        else:
            k.loop(column, 0, k.size(length), update)

    k.groups = dims.minimum(dims.minimum(node.size, updates.size), 1)
    k.loop(row, 0, k.size(dims.product(shape[:-1])), one_row)
