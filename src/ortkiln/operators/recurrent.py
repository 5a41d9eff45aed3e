"""LSTM, GRU and RNN. The inputs of all steps are projected at once, and a loop advances the states."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from ortkiln.graph import dims, flow, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import I64, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators.common import sigmoid, static, unsqueeze
from ortkiln.operators.control_flow import element, reversed_steps
from ortkiln.operators.rule import Family

lowers = Family()

# With more recurrent weights, two directions would push each other out of the cache, so each gets its own loop.
_CACHED_WEIGHTS = 2**17
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

# A function of the graph, x, alpha and beta, with the defaults of those two that it uses.
_ACTIVATIONS: Mapping[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "sigmoid": (sigmoid, ()),
    "tanh": (lambda g, x: g.apply(ops.TANH, x), ()),
    "relu": (lambda g, x: g.maximum(x, 0), ()),
    "softsign": (lambda g, x: x / (1 + abs(x)), ()),
    "softplus": (lambda g, x: g.maximum(x, 0) + g.apply(ops.LOG1P, g.apply(ops.EXP, -abs(x))), ()),
    "leakyrelu": (lambda g, x, alpha: g.where(x >= 0, x, x * alpha), (0.01,)),
    "thresholdedrelu": (lambda g, x, alpha: g.where(x > alpha, x, 0), (0.0,)),
    "elu": (lambda g, x, alpha: g.where(x >= 0, x, g.apply(ops.EXPM1, x) * alpha), (1.0,)),
    "affine": (lambda g, x, alpha, beta: x * alpha + beta, (0.0, 0.0)),
    "scaledtanh": (lambda g, x, alpha, beta: g.apply(ops.TANH, x * beta) * alpha, (0.0, 0.0)),
    "hardsigmoid": (lambda g, x, alpha, beta: g.minimum(g.maximum(x * alpha + beta, 0), 1), (0.2, 0.5)),
}

_Activation: TypeAlias = Callable[[Tensor], Tensor]
# From a direction, its projected input for one step and its states, to the next states. The hidden state is first.
_Cell: TypeAlias = Callable[[int, Tensor, Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class _Layer:
    """What the three operators share. Axes are in ONNX's default order: steps or directions, then the batch."""

    g: Graph
    x: Tensor
    w: Tensor
    r: Tensor
    bias: Tensor  # [directions, input or recurrent, gates * hidden]
    lengths: Tensor | None
    backwards: Sequence[bool]
    batch_first: bool

    def recur(self, side: int, hidden: Tensor, first: int, count: int) -> Tensor:
        """A hidden state times the recurrent weights of `count` gates."""
        g, size = self.g, self.r.shape[2]
        weights = g.slice(element(g, self.r, 0, side), 0, first * size, count * size)
        return g.contract(hidden, g.transpose(weights, [1, 0]))

    def gates(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        return self.g.slice(x, x.rank - 1, first * self.r.shape[2], count * self.r.shape[2])

    def run(self, cell: _Cell, initial: Sequence[Tensor | None], bias: Tensor) -> list[Tensor]:
        """Every step's hidden state, then each last state. `bias` joins the projection of the inputs."""
        g, count = self.g, len(initial)
        steps, batch, features = self.x.shape
        sides, width, hidden = self.r.shape
        weights = g.transpose(g.reshape(self.w, [sides * width, features]), [1, 0])
        projected = g.contract(self.x, weights) + g.reshape(bias, [sides * width])

        def advance(together: Sequence[int], index: Dim, carried: Sequence[Tensor]) -> flow.Iteration:
            states: list[Tensor] = []
            outputs = []
            for place, side in enumerate(together):
                time = steps - 1 - index if self.backwards[side] else index
                old = carried[place * count : (place + 1) * count]
                new = cell(side, g.slice(element(g, projected, 0, time), 1, side * width, width), old)
                states += [self._within(time, *pair) for pair in zip(new, old, strict=True)]
                outputs.append(self._within(time, new[0], 0))
            return flow.Iteration(states, outputs)

        starts = [self._start(state, (sides, batch, hidden)) for state in initial]
        directions = range(len(self.backwards))
        are_cached = dims.estimate(self.r.size) <= _CACHED_WEIGHTS
        last: list[Tensor] = []
        stacks: list[Tensor] = []
        for together in [directions] if are_cached else [range(side, side + 1) for side in directions]:
            first = [element(g, state, 0, side) for side in together for state in starts]
            states, outputs = flow.loop(g, steps, first, partial(advance, together))
            last, stacks = last + states, stacks + outputs
        stacks = [reversed_steps(g, y) if back else y for y, back in zip(stacks, self.backwards, strict=True)]
        y = g.concat([unsqueeze(g, stack, 1) for stack in stacks], 1)
        # For a sequence of no steps the CPU provider gives zeros, not the initial state.
        last = [g.where(g.tensor(steps, I64) > 0, self._within(0, state, 0), 0) for state in last]
        finals = [g.concat([unsqueeze(g, state, 0) for state in last[kind::count]], 0) for kind in range(count)]
        if self.batch_first:
            return [g.transpose(y, [2, 0, 1, 3]), *(g.transpose(state, [1, 0, 2]) for state in finals)]
        return [y, *finals]

    def _start(self, state: Tensor | None, shape: Sequence[Dim]) -> Tensor:
        if state is None:
            return self.g.full(shape, 0, self.x.dtype)
        return self.g.with_shape(self.g.transpose(state, [1, 0, 2]) if self.batch_first else state, shape)

    def _within(self, time: Dim, value: Tensor, beyond: Tensor | float) -> Tensor:
        """`value` for the sequences that are long enough to have this step."""
        return value if self.lengths is None else self.g.where(self.lengths > time, value, beyond)


def _layer(
    g: Graph,
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    gates: int,
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> _Layer:
    x, w, r, bias, lengths = operands
    require(direction in _BACKWARDS, f"its direction {direction!r} is unknown")
    require(x.rank == r.rank == 3, f"its input and recurrent weights have ranks {x.rank} and {r.rank}, not 3")
    x = g.transpose(x, [1, 0, 2]) if layout else x
    hidden = static(r.shape[2], "the hidden size") if hidden_size is None else hidden_size
    sides, width = len(_BACKWARDS[direction]), gates * hidden
    require(w.rank == 3, f"its input weights have rank {w.rank}, not 3")
    features = g.same_size(x.shape[2], w.shape[2], "its input has {} features, and its weights are for {}")
    x, w = g.with_shape(x, (*x.shape[:2], features)), g.with_shape(w, (sides, width, features))
    bias = g.full((sides, 2 * width), 0, x.dtype) if bias is None else g.with_shape(bias, (sides, 2 * width))
    if lengths is not None:
        lengths = g.cast(unsqueeze(g, g.with_shape(lengths, x.shape[1:2]), 1), I64)
        g.verify((lengths < 0) | (lengths > x.shape[0]), "a sequence length is negative or exceeds the input's")
    r, bias = g.with_shape(r, (sides, width, hidden)), g.reshape(bias, (sides, 2, width))
    return _Layer(g, x, w, r, bias, lengths, _BACKWARDS[direction], bool(layout))


def _activations(
    g: Graph, names: Sequence[str], count: int, alphas: Sequence[float], betas: Sequence[float]
) -> list[_Activation]:
    """Each function takes the next alpha and beta only if it uses them."""
    require(len(names) == count, f"it names {len(names)} activations where {count} are needed")
    supplies = iter(alphas), iter(betas)

    def bind(name: str) -> _Activation:
        require(name.lower() in _ACTIVATIONS, f"its activation {name!r} is unknown")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        return lambda x: function(g, x, *parameters)

    return [bind(name) for name in names]


def _clipper(g: Graph, clip: float | None) -> _Activation:
    require(clip is None or clip > 0, f"its clip is {clip}; it must be positive")
    return lambda x: x if clip is None else g.minimum(g.maximum(x, -clip), clip)


@lowers("LSTM", versions=(7, 14, 22))
def lstm(
    g: Graph,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    layer = _layer(g, (x, w, r, bias, lengths), 4, direction, hidden_size, layout)
    sides, clipped = len(layer.backwards), _clipper(g, clip)
    names = activations or ["Sigmoid", "Tanh", "Tanh"] * sides
    functions = _activations(g, names, 3 * sides, activation_alpha, activation_beta)
    if peepholes is not None:
        peepholes = g.with_shape(peepholes, (sides, 3 * layer.r.shape[2]))

    def cell(side: int, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (hidden, memory), (squash, propose, emit) = states, functions[3 * side : 3 * side + 3]
        sums = layer.recur(side, hidden, 0, 4) + projected

        def gate(position: int, seen: Tensor) -> Tensor:
            total = layer.gates(sums, position)
            if peepholes is not None:
                total = total + seen * layer.gates(element(g, peepholes, 0, side), position)
            return squash(clipped(total))

        admit = gate(0, memory)
        keep = 1 - admit if input_forget else gate(2, memory)
        memory = keep * memory + admit * propose(clipped(layer.gates(sums, 3)))
        return [gate(1, memory) * emit(memory), memory]

    return layer.run(cell, [initial_h, initial_c], g.reduce(ops.ADD, layer.bias, [1]))


@lowers("GRU", versions=(7, 14, 22))
def gru(
    g: Graph,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    layer = _layer(g, (x, w, r, bias, lengths), 3, direction, hidden_size, layout)
    sides, clipped = len(layer.backwards), _clipper(g, clip)
    names = activations or ["Sigmoid", "Tanh"] * sides
    functions = _activations(g, names, 2 * sides, activation_alpha, activation_beta)
    input_bias, recurrent_bias = (element(g, layer.bias, 1, which) for which in (0, 1))

    def cell(side: int, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        [hidden], (squash, propose) = states, functions[2 * side : 2 * side + 2]
        if linear_before_reset:
            recurred = layer.recur(side, hidden, 0, 3) + element(g, recurrent_bias, 0, side)
        else:
            recurred = layer.recur(side, hidden, 0, 2)
        keep, reset = (squash(clipped(layer.gates(projected, at) + layer.gates(recurred, at))) for at in (0, 1))
        recalled = reset * layer.gates(recurred, 2) if linear_before_reset else layer.recur(side, reset * hidden, 2, 1)
        return [(1 - keep) * propose(clipped(layer.gates(projected, 2) + recalled)) + keep * hidden]

    return layer.run(cell, [initial_h], input_bias if linear_before_reset else input_bias + recurrent_bias)


@lowers("RNN", versions=(7, 14, 22))
def rnn(
    g: Graph,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: Sequence[str] = ("Tanh", "Tanh"),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    layer = _layer(g, (x, w, r, bias, lengths), 1, direction, hidden_size, layout)
    sides, clipped = len(layer.backwards), _clipper(g, clip)
    # The default names two activations, whatever the direction.
    functions = _activations(g, activations[:sides], sides, activation_alpha, activation_beta)

    def cell(side: int, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [functions[side](clipped(layer.recur(side, states[0], 0, 1) + projected))]

    return layer.run(cell, [initial_h], g.reduce(ops.ADD, layer.bias, [1]))
