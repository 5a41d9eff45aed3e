"""Kernels for maps, reductions, scans, softmax and normalization."""

from __future__ import annotations

from collections.abc import Callable

from ortkiln.backends.codegen.expressions import Expression
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.codegen.transcendental import exp_nonpositive
from ortkiln.backends.gpu.kernels.kernel import GpuKernel
from ortkiln.backends.gpu.kernels.teams import Team
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.core import F32, I32, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.graph.meanings import identity_of
from ortkiln.graph.means import median, sample_places
from ortkiln.graph.op import Op
from ortkiln.steps.calls import STATUS


def materialize(k: GpuKernel, node: Tensor) -> None:
    k.for_each(node.size, lambda at: k.store(k.value(k.expressions.computed(node, unravel(at, node.shape))), at))


def verify(k: GpuKernel, node: Tensor) -> None:
    """Leaves the failure's number, plus 1, in the status, unless an earlier kernel has left one."""
    [wrong], status = node.args, k.buffer(STATUS, I32)

    def record() -> None:
        earlier = status.load(0)
        status.store(k.code.where(earlier > 0, earlier, k.argument(node.get(ops.VerifyAttrs).failure + 1)), 0)

    def look(at: Dim) -> None:
        k.code.branch(k.element(wrong, unravel(at, wrong.shape)), record)

    k.for_each(wrong.size, look)


def split_index(shape: Shape, axes: tuple[int, ...], outside: Dim, inside: Dim) -> Shape:
    """An index from a position among `axes` and one among the other axes."""
    others = [axis for axis in range(len(shape)) if axis not in axes]
    index = dict(zip(axes, unravel(inside, [shape[axis] for axis in axes]), strict=True))
    index.update(zip(others, unravel(outside, [shape[axis] for axis in others]), strict=True))
    return tuple(index[axis] for axis in range(len(shape)))


def reduce(k: GpuKernel, node: Tensor) -> None:
    """With `parts`, the terms of each result are dealt out to that many teams, and the result has an axis for them."""
    [x], (kind, axes, parts) = node.args, node.get(ops.ReduceAttrs)
    terms = dims.product(x.shape[axis] for axis in axes)

    def term(result: Dim, at: Dim) -> Expression:
        return k.expressions.element(x, split_index(x.shape, axes, result, at))

    anywhere = k.symbol().dim
    team = Team(k, node.size, terms, interleaved=k.is_contiguous(lambda result: term(result, anywhere)))
    results = dims.product(size for axis, size in enumerate(x.shape) if axis not in axes)

    def one_result(number: Dim) -> None:
        part, result = unravel(number, (parts, results))

        def take_in(at: Dim, total: Value) -> list[Value]:
            return [k.code.combine(kind, total, k.value(term(result, at)))]

        identity = k.code.constant(identity_of(kind, x.dtype), x.dtype)
        total = team.join(kind, *k.loop(part * team.size + team.member, terms, parts * team.size, take_in, [identity]))
        team.once(lambda: k.store(total, number))

    team.launch(one_result)


def scan(k: GpuKernel, node: Tensor) -> None:
    """Each thread of a team takes a stretch of the line: first for its total, then starting from those before it."""
    code, [x], (kind, axis) = k.code, node.args, node.get(ops.ScanAttrs)
    length, lines = x.shape[axis], dims.product((*x.shape[:axis], *x.shape[axis + 1 :]))
    team = Team(k, lines, length, interleaved=dims.product(x.shape[axis + 1 :]) != 1)
    stretch = dims.ceil_div(length, team.size)

    def one_line(line: Dim) -> None:
        def walk(start: Value, *, writes: bool) -> Value:
            def advance(step: Dim, total: Value) -> list[Value]:
                at = k.let(team.member * stretch + step)
                index = split_index(x.shape, (axis,), line, at)

                def take_in() -> list[Value]:
                    more = code.combine(kind, total, k.element(x, index))
                    if writes:
                        k.store(more, ravel(index, x.shape))
                    return [more]

                return code.branch(
                    k.size.holds(dims.all_of(team.is_real, dims.less(at, length))), take_in, lambda: [total]
                )

            return k.loop(0, stretch, 1, advance, [start])[0]

        identity = code.constant(identity_of(kind, x.dtype), x.dtype)
        walk(identity if team.size == 1 else team.before(kind, walk(identity, writes=False)), writes=True)

    team.launch(one_line)


class _TeamRow:
    """A row along the last axis, and the team that works on it. Each pass computes the operand again."""

    def __init__(self, k: GpuKernel, node: Tensor, team: Team, number: Dim) -> None:
        self._k, self._node, self._team = k, node, team
        self._outer = unravel(number, node.shape[:-1])

    def total(self, kind: Op, term: Callable[[Value], Value]) -> Value:
        [x, *_] = self._node.args
        return self._team.total(kind, F32, x.shape[-1], lambda at: term(self._k.element(x, (*self._outer, at))))

    def mean(self, count: Value) -> Value:
        """As in `graph/means.py`."""
        k, [x, *_] = self._k, self._node.args
        pivot = median(k.code.apply, *(k.element(x, (*self._outer, at)) for at in sample_places(x.shape[-1])))
        return pivot + k.apply(ops.DIV, F32, [self.total(ops.ADD, lambda x: x - pivot), count])

    def write(self, result: Callable[[Value, Shape], Value]) -> None:
        k, team, [x, *_] = self._k, self._team, self._node.args

        def one_element(at: Dim) -> None:
            index = (*self._outer, at)
            k.store(result(k.element(x, index), index), ravel(index, x.shape))

        def all_elements() -> None:
            k.loop(team.member, x.shape[-1], team.size, one_element)

        k.when(team.is_real, all_elements)


def _for_each_row(k: GpuKernel, node: Tensor, body: Callable[[_TeamRow], None]) -> None:
    team = Team(k, dims.product(node.shape[:-1]), node.shape[-1])
    team.launch(lambda number: body(_TeamRow(k, node, team, number)), enabled=dims.less(0, node.shape[-1]))


def softmax(k: GpuKernel, node: Tensor) -> None:
    def one_row(row: _TeamRow) -> None:
        top = row.total(ops.MAX, lambda x: x)
        scale = 1 / row.total(ops.ADD, lambda x: exp_nonpositive(k.code, x - top))
        row.write(lambda x, _: exp_nonpositive(k.code, x - top) * scale)

    _for_each_row(k, node, one_row)


def normalize(k: GpuKernel, node: Tensor) -> None:
    code = k.code

    def one_row(row: _TeamRow) -> None:
        count = code.cast(k.size(node.shape[-1]), F32)
        mean = row.mean(count) if node.get(fused.NormalizeAttrs).center else None

        def centered(x: Value) -> Value:
            return x - mean if mean else x

        variance = row.total(ops.ADD, lambda x: centered(x) * centered(x)) / count
        scale = 1 / code.apply(ops.SQRT, variance + node.get(fused.NormalizeAttrs).epsilon)
        row.write(lambda x, index: k.finish(node, centered(x) * scale, index))

    _for_each_row(k, node, one_row)
