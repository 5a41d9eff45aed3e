"""Finds the convolutions that must be summed directly, by their weights and by what becomes of their results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ortkiln.graph import fused, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import DType, Tensor
from ortkiln.graph.op import Op, OpKind
from ortkiln.graph.source import Array

_LARGEST_WEIGHT = 2.0**40  # times an input whose square is finite, this leaves room for the transforms and the sum
_SHORT_BITS = 12  # a filter on so coarse a grid leaves the other half of float32's bits to the inputs
_FADED = 2.0**-11  # below this, float16's own grid is that coarse
_MOST_IGNORED = 0.25  # of the pairs of a filter and a channel

_STEPS = frozenset({ops.FLOOR, ops.CEIL, ops.ROUND, ops.REM, ops.ARGSORT})
_POLES = {ops.DIV: 1, ops.LOG: 0, ops.POW: 0}  # the operand whose relative error counts, however small it is
_COPY = Op("copy", OpKind.INDEXED)  # its operands are all that it may be equal to
_OUTPUT = Op("output", OpKind.EFFECT)
_CARRIERS = (ops.SCATTER, fused.SOFTMAX)  # like the fusible operators, they sum nothing
_LONGEST_ACTIVATION = 8  # steps


def needs_direct_sums(filters: Array) -> bool:
    """Whether weights `[rows, columns, channels, filters]` have properties that no test of the results can protect.

    Whole numbers and short binary fractions give exact sums, which anything may rely on. Filters that read separate
    channels have results on unrelated scales, so that one can hide another's outlier.
    """
    sizes = np.abs(filters).max((0, 1))
    peaks = sizes.max(0)
    if not peaks.max() <= _LARGEST_WEIGHT:
        return True
    live = peaks > 0
    if not live.any() or (sizes[sizes.any(1)][:, live] == 0).mean() > _MOST_IGNORED:
        return True
    shifts = np.maximum(_SHORT_BITS - np.frexp(peaks)[1], 0)
    short = live.copy()
    for tap in np.ndindex(*filters.shape[:2]):  # trained weights leave no candidate after the first
        scaled = np.ldexp(filters[tap][:, short], shifts[short])
        short[short] = (scaled == np.rint(scaled)).all(0)
    return bool(short[live].all() or (peaks[short] >= _FADED).any())


@dataclass(eq=False)
class _Step:
    """A node, or a step of a node's epilogue."""

    op: Op
    dtype: DType
    args: list[_Step] = field(default_factory=list)
    node: Tensor | None = None

    @property
    def is_constant(self) -> bool:
        return self.node is not None and self.node.is_constant


def sensitive_nodes(g: Graph) -> set[Tensor]:
    """The nodes whose values, before any epilogue, reach a step or a pole without being summed with others.

    A step, such as a comparison or a rounding, can tell the last bit, and breaks the ties between equal windows. A sum
    rounds in an order of its own, so nothing after one can rely on those.
    """
    steps = _spell_out(g)
    users: dict[_Step, list[_Step]] = defaultdict(list)
    for step in steps:
        for arg in step.args:
            users[arg].append(step)
    tested = (arg for step in steps if _is_discontinuous(step, users) for arg in step.args)
    poles = (step.args[_POLES[step.op]] for step in steps if _has_pole(step))
    reached = _sources(tested, through_functions=True) | _sources(poles, through_functions=False)
    return {step.node for step in reached if step.node is not None}


def _spell_out(g: Graph) -> list[_Step]:
    """The graph with epilogues as steps."""
    steps: list[_Step] = []
    values: dict[Tensor, _Step] = {}

    def add(op: Op, dtype: DType, args: Sequence[_Step], node: Tensor | None = None) -> _Step:
        steps.append(_Step(op, dtype, list(args), node))
        return steps[-1]

    def value(tensor: Tensor) -> _Step:
        if tensor not in values:  # a constant or a parameter
            values[tensor] = add(_COPY, tensor.dtype, [], tensor)
        return values[tensor]

    for node in g.main.walk():
        args = [value(arg) for arg in node.args]
        if node.op.main_operands and node.op is not fused.ATTENTION:
            main = add(node.op, node.args[0].dtype, [], node)
            values[node] = node.epilogue.run(main, [value(extra) for extra in node.extras], add)
        elif node.op is ops.RESULT:
            flow, at = node.args[0], node.get(ops.ResultAttrs).position
            sources = [body.results[at] for body in flow.bodies] + list(flow.args[at : at + 1] if flow.bodies else ())
            values[node] = add(_COPY, node.dtype, [value(source) for source in sources])
        else:
            picks = isinstance(node.attrs, (ops.ReduceAttrs, ops.ScanAttrs)) and node.attrs.kind in (ops.MIN, ops.MAX)
            values[node] = add(_COPY if picks else node.op, node.dtype, args, node)
        if node.op is ops.LOOP:
            [body] = node.bodies
            for parameter, start, result in zip(body.parameters, args, body.results, strict=False):
                value(parameter).args += [start, value(result)]
    for result in g.main.results:
        add(_OUTPUT, result.dtype, [value(result)])
    return steps


def _sources(starts: Iterable[_Step], *, through_functions: bool) -> set[_Step]:
    reached: set[_Step] = set()
    pending = list(starts)
    while pending:
        step = pending.pop()
        if step not in reached and step.dtype.kind == "f":
            reached.add(step)
            carries = step.op.is_fusible or step.op in _CARRIERS
            pending += step.args if carries and (through_functions or not step.op.is_transcendental) else []
    return reached


def _number(step: _Step) -> float | None:
    return None if step.node is None else scalar_value(step.node)


def _has_pole(step: _Step) -> bool:
    if step.op not in _POLES or (step.op is ops.POW and (_number(step.args[1]) or 0) >= 1):
        return False
    operand = step.args[_POLES[step.op]]
    terms = operand.args if operand.op is ops.ADD else []
    return not (any(term.op is ops.ABS for term in terms) and any(_number(term) == 1 for term in terms))  # Softsign


def _is_discontinuous(step: _Step, users: Mapping[_Step, Sequence[_Step]]) -> bool:
    if not step.op.is_comparison:
        return step.op in _STEPS or (step.op is ops.CAST and step.dtype.kind != "f")
    a, b = step.args
    if a is b or any(_number(arg) in (np.inf, -np.inf) for arg in step.args):  # a test for NaN or infinity
        return False
    if step.op is ops.EQUAL or a.is_constant == b.is_constant:
        return True
    compared = b if a.is_constant else a
    return not all(_is_activation(user, mask, compared) for mask, user in _uses_of_mask(step, users))


def _uses_of_mask(mask: _Step, users: Mapping[_Step, Sequence[_Step]]) -> Iterator[tuple[_Step, _Step]]:
    """Each user of a comparison, after the form in which it gets it."""
    for user in users.get(mask, ()):
        if user.op in (ops.NOT, ops.CAST):
            yield from _uses_of_mask(user, users)
        else:
            yield mask, user


def _is_activation(user: _Step, mask: _Step, compared: _Step) -> bool:
    """Whether a comparison with a constant only picks a piece of a function of the same value, as in Relu."""
    if user.op not in (ops.SELECT, ops.MUL):
        return False
    pieces = {arg for arg in user.args if arg is not mask}
    for _ in range(_LONGEST_ACTIVATION):
        if compared in pieces:
            return True
        pieces = {arg for piece in pieces if _is_piece(piece.op) for arg in piece.args}
    return False


def _is_piece(op: Op) -> bool:
    return op.is_elementwise and not op.is_comparison
