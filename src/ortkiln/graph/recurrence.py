"""The fused operator for LSTM, GRU and RNN, once the inputs of all steps have been projected.

Its result is `[steps + states, batch, directions, hidden]`: every step's hidden state, and then each last state. The
last states of a sequence without steps are undefined. A cell's arithmetic is written once, for graphs and for kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ortkiln.graph import dims, flow, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, U8, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.integer_products import integer_contract
from ortkiln.graph.op import Op, OpKind
from ortkiln.targets import Dot


class Arithmetic(Protocol):
    """Works on tensors or on registers."""

    def apply(self, op: Op, *operands: Any) -> Any: ...

    def where(self, condition: Any, a: Any, b: Any) -> Any: ...


def _clamp(m: Arithmetic, x: Any, low: float, high: float) -> Any:
    return m.apply(ops.MIN, m.apply(ops.MAX, x, low), high)


# A function of the arithmetic, x, alpha and beta, with the defaults of those two that it uses.
ACTIVATIONS: Mapping[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "sigmoid": (lambda m, x: m.apply(ops.SIGMOID, x), ()),
    "tanh": (lambda m, x: m.apply(ops.TANH, x), ()),
    "relu": (lambda m, x: m.apply(ops.MAX, x, 0), ()),
    "softsign": (lambda m, x: x / (1 + abs(x)), ()),
    "softplus": (lambda m, x: m.apply(ops.MAX, x, 0) + m.apply(ops.LOG1P, m.apply(ops.EXP, -abs(x))), ()),
    "leakyrelu": (lambda m, x, alpha: m.where(x >= 0, x, x * alpha), (0.01,)),
    "thresholdedrelu": (lambda m, x, alpha: m.where(x > alpha, x, 0), (0.0,)),
    "elu": (lambda m, x, alpha: m.where(x >= 0, x, m.apply(ops.EXPM1, x) * alpha), (1.0,)),
    "affine": (lambda m, x, alpha, beta: x * alpha + beta, (0.0, 0.0)),
    "scaledtanh": (lambda m, x, alpha, beta: m.apply(ops.TANH, x * beta) * alpha, (0.0, 0.0)),
    "hardsigmoid": (lambda m, x, alpha, beta: _clamp(m, x * alpha + beta, 0, 1), (0.2, 0.5)),
}


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...] = ()

    def __call__(self, m: Arithmetic, x: Any) -> Any:
        return ACTIVATIONS[self.name][0](m, x, *self.parameters)


class Cell(NamedTuple):
    """A step has one or two *phases*. Each multiplies the first state by some gates' weights, and makes new states.

    A GRU that resets its state before the product has two. The states between them are the reset one, the update
    gate and the old one.
    """

    kind: str  # LSTM, GRU or RNN
    activations: tuple[Activation, ...]
    clip: float | None = None
    input_forget: bool = False
    resets_first: bool = False

    @property
    def states(self) -> int:
        return 2 if self.kind == "LSTM" else 1

    @property
    def phases(self) -> tuple[range, ...]:
        """The gates of each."""
        return (range(2), range(2, 3)) if self.resets_first else (range({"LSTM": 4, "GRU": 3, "RNN": 1}[self.kind]),)

    def advance(
        self, m: Arithmetic, phase: int, sums: Sequence[Any], inputs: Sequence[Any], vectors: Sequence[Any], *old: Any
    ) -> list[Any]:
        """The next states, from each gate's product and projected input. `vectors` are those of `Operands`."""

        def activate(function: int, x: Any) -> Any:
            return self.activations[function](m, x if self.clip is None else _clamp(m, x, -self.clip, self.clip))

        if self.kind == "RNN":
            return [activate(0, sums[0] + inputs[0])]
        if self.kind == "LSTM":

            def gate(at: int, seen: Any) -> Any:
                return activate(0, sums[at] + inputs[at] + seen * vectors[at] if vectors else sums[at] + inputs[at])

            admit = gate(0, old[1])
            memory = (1 - admit if self.input_forget else gate(2, old[1])) * old[1]
            memory = memory + admit * activate(1, sums[3] + inputs[3])
            return [gate(1, memory) * self.activations[2](m, memory), memory]
        if phase == 1:
            return [(1 - old[1]) * activate(1, sums[0] + inputs[0]) + old[1] * old[2]]
        keep, reset = (activate(0, sums[at] + inputs[at]) for at in (0, 1))
        if self.resets_first:
            return [reset * old[0], keep, old[0]]
        return [(1 - keep) * activate(1, inputs[2] + reset * (sums[2] + vectors[0])) + keep * old[0]]


def quantization(m: Arithmetic, low: Any, high: Any) -> tuple[Any, Any]:
    """The scale and the zero point, a whole float, with which bytes span these bounds."""
    scale = m.where(low < high, (high - low) / 255, 1)
    place = -low / scale
    return scale, m.apply(ops.ROUND, m.where(place < 255, place, 255))


def quantized(m: Arithmetic, x: Any, scale: Any, zero: Any) -> Any:
    """As a whole float. NaN becomes 0."""
    steps = m.apply(ops.ROUND, x / scale) + zero
    steps = m.where(steps > 0, steps, 0)
    return m.where(steps < 255, steps, 255)


class Operands(NamedTuple):
    projected: Tensor  # [steps, batch, directions * gates * hidden], with the biases
    weights: Tensor  # [directions, hidden, gates * hidden], float or int8
    hidden: Tensor  # [batch, directions, hidden], at the start
    memory: Tensor | None = None  # likewise, of an LSTM
    vectors: Tensor | None = None  # [directions, count, hidden]: peepholes, or the bias inside a GRU's reset gate
    lengths: Tensor | None = None  # [batch], int64
    scales: Tensor | None = None  # [directions, gates * hidden], of int8 weights
    zeros: Tensor | None = None  # [directions], int8
    column_sums: Tensor | None = None  # Only a CPU's kernel takes these two.
    second_weights: Tensor | None = None

    @classmethod
    def of(cls, node: Tensor) -> Operands:
        return cls(**dict(zip(node.get(RecurrenceAttrs).operands, node.args, strict=True)))


class RecurrenceAttrs(NamedTuple):
    """With int8 weights, each step quantizes the hidden states of the whole batch with one scale."""

    cell: Cell
    backwards: tuple[bool, ...]  # for each direction
    operands: tuple[str, ...] = ()  # the fields of `Operands` that the node has
    dot: Dot = Dot.FLOAT


def recurrence(g: Graph, attrs: RecurrenceAttrs, operands: Operands, spare_rows: int = 0) -> Tensor:
    given = {name: operand for name, operand in operands._asdict().items() if operand is not None}
    shape = (operands.projected.shape[0] + attrs.cell.states + spare_rows, *operands.hidden.shape)
    return g.node(RECURRENCE, [*given.values()], shape, operands.hidden.dtype, attrs._replace(operands=tuple(given)))


def _portable(g: Graph, node: Tensor) -> Tensor:
    """One loop advances all directions."""
    (cell, backwards, *_), given = node.get(RecurrenceAttrs), Operands.of(node)
    steps, (batch, _, size), width = given.projected.shape[0], given.hidden.shape, given.weights.shape[2]
    lengths = None if given.lengths is None else g.reshape(given.lengths, (batch, 1))

    def in_order(x: Tensor, side: int) -> Tensor:
        """Between the order of time and that of the steps."""
        if not backwards[side]:
            return x
        if lengths is None:
            return flow.reversed_steps(g, x)
        step = g.iota(steps, 0, 3)
        time = g.where(step < lengths, lengths - 1 - step, step)
        return g.gather(x, [time, g.iota(batch, 1, 3), g.iota(x.shape[2], 2, 3)])

    def gates(x: Tensor, numbers: Sequence[int]) -> list[Tensor]:
        return [g.slice(x, 1, number * size, size) for number in numbers]

    def product(side: int, state: Tensor, numbers: range, index: Dim) -> Tensor:
        weights = g.slice(flow.element(g, given.weights, 0, side), 1, numbers[0] * size, len(numbers) * size)
        if given.scales is None:
            return g.contract(state, weights)
        state = state if lengths is None else g.where(lengths >= index, state, 0)
        low = g.minimum(g.reduce(ops.MIN, g.where(state < 0, state, 0), [0, 1], keepdims=False), 0)
        high = g.maximum(g.reduce(ops.MAX, g.where(state > 0, state, 0), [0, 1], keepdims=False), 0)
        scale, zero = quantization(g, low, high)
        own = g.constant(0, weights.dtype) if given.zeros is None else flow.element(g, given.zeros, 0, side)
        sums = integer_contract(g, g.cast(quantized(g, state, scale, zero), U8), weights, g.cast(zero, U8), own)
        return g.cast(sums, F32) * g.apply(ops.MUL, scale, flow.element(g, given.scales, 0, side))

    sides = range(len(backwards))
    inputs = [in_order(g.slice(given.projected, 2, side * width, width), side) for side in sides]

    def step(index: Dim, carried: Sequence[Tensor]) -> flow.Iteration:
        following: list[Tensor] = []
        outputs = []
        for side in sides:
            old = new = carried[side * cell.states : (side + 1) * cell.states]
            vectors = []
            if given.vectors is not None:
                own = flow.element(g, given.vectors, 0, side)
                vectors = [flow.element(g, own, 0, at) for at in range(dims.static(own.shape[0]))]
            for phase, numbers in enumerate(cell.phases):
                sums = gates(product(side, new[0], numbers, index), range(len(numbers)))
                new = cell.advance(
                    g, phase, sums, gates(flow.element(g, inputs[side], 0, index), numbers), vectors, *new
                )
            following += new if lengths is None else [g.where(lengths > index, *x) for x in zip(new, old, strict=True)]
            outputs.append(new[0] if lengths is None else g.where(lengths > index, new[0], 0))
        return flow.Iteration(following, outputs)

    starts = [state for state in (given.hidden, given.memory) if state is not None]
    last, stacks = flow.loop(g, steps, [flow.element(g, state, 1, side) for side in sides for state in starts], step)
    columns = []
    for side in sides:
        ends = [g.reshape(state, (1, batch, size)) for state in last[side * cell.states : (side + 1) * cell.states]]
        rows = g.concat([in_order(g.respell(stacks[side], (steps, batch, size)), side), *ends], 0)
        columns.append(g.reshape(rows, (*node.shape[:2], 1, size)))
    return g.concat(columns, 2)


def _products(node: Tensor) -> tuple[Dim, Dim]:
    return node.shape[-1], 2 * node.args[0].size * node.shape[-1]


RECURRENCE = Op("recurrence", OpKind.FUSED, RecurrenceAttrs, portable=_portable, products=_products)
