"""LSTM, GRU and RNN. The inputs of all steps are projected at once, and `recurrence` advances the states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortkiln.graph import dims, flow, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I8, I64, U8, Tensor, require
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.integer_products import integer_contract
from ortkiln.graph.recurrence import ACTIVATIONS, Activation, Cell, Operands, RecurrenceAttrs, recurrence
from ortkiln.operators.common import static, unsqueeze
from ortkiln.operators.quantized.scaling import quantize_dynamically
from ortkiln.operators.rule import MICROSOFT, Family

lowers = Family()

_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class _Weights(NamedTuple):
    values: Tensor  # [directions, features, gates * hidden], float or int8
    scales: Tensor | None = None  # [directions, gates * hidden]
    zeros: Tensor | None = None  # [directions]


class _Layer:
    """What the operators share. Axes are in ONNX's default order: steps or directions, then the batch."""

    def __init__(
        self,
        g: Graph,
        operands: tuple[Tensor, _Weights, _Weights, Tensor | None, Tensor | None],
        gates: int,
        direction: str,
        hidden_size: int | None,
        layout: int,
    ) -> None:
        x, w, r, bias, lengths = operands
        require(direction in _BACKWARDS, f"its direction {direction!r} is unknown")
        require(x.rank == 3, f"its input has rank {x.rank}, not 3")
        self.g, self.backwards, self.batch_first = g, _BACKWARDS[direction], bool(layout)
        x = g.transpose(x, [1, 0, 2]) if layout else x
        self.hidden = static(r.values.shape[1], "the hidden size") if hidden_size is None else hidden_size
        self.sides, width = len(self.backwards), gates * self.hidden
        features = g.same_size(x.shape[2], w.values.shape[1], "its input has {} features, and its weights are for {}")
        self.x = g.with_shape(x, (*x.shape[:2], features))
        self.w = w._replace(values=g.with_shape(w.values, (self.sides, features, width)))
        self.r = r._replace(values=g.with_shape(r.values, (self.sides, self.hidden, width)))
        shape = (self.sides, 2 * width)
        bias = g.full(shape, 0, x.dtype) if bias is None else g.with_shape(bias, shape)
        self.input_bias, self.recurrent_bias = (g.slice(bias, 1, start, width) for start in (0, width))
        self.lengths = None if lengths is None else g.cast(g.with_shape(lengths, x.shape[1:2]), I64)
        if self.lengths is not None:
            wrong = (self.lengths < 0) | (self.lengths > x.shape[0])
            g.verify(wrong, "a sequence length is negative or exceeds the input's")

    def run(
        self,
        cells: Sequence[Cell],
        initial: Sequence[Tensor | None],
        vectors: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> list[Tensor]:
        """Every step's hidden state, then each last state. `bias` joins the projection in place of both biases."""
        g, total, lengths = self.g, self.x.shape[0], self.lengths
        steps = total
        if lengths is not None:  # A batch may be padded far beyond its longest sequence.
            lengths = g.minimum(g.maximum(lengths, 0), total)
            [longest] = g.sizes(g.maximum(g.reduce(ops.MAX, lengths, [0]), 0), 0, dims.MAX_SIZE)
            steps = dims.minimum(longest, total)
        bias = self.input_bias + self.recurrent_bias if bias is None else bias
        projected = self._project(g.slice(self.x, 0, 0, steps)) + g.reshape(bias, [bias.size])
        starts = [self._start(state) for state in initial]
        given = Operands(projected, self.r.values, *starts)._replace(
            vectors=vectors, lengths=lengths, scales=self.r.scales, zeros=self.r.zeros
        )
        if len(set(cells)) == 1:
            rows = recurrence(g, RecurrenceAttrs(cells[0], self.backwards), given)
        else:
            each = [RecurrenceAttrs(cell, (back,)) for cell, back in zip(cells, self.backwards, strict=True)]
            rows = g.concat([recurrence(g, attrs, _half(g, given, side)) for side, attrs in enumerate(each)], 2)
        y = g.pad(g.slice(rows, 0, 0, steps), [0] * 4, [total - steps, 0, 0, 0])
        # For a sequence of no steps the CPU provider gives zeros, not the initial state.
        has_steps = (g.tensor(steps, I64) if lengths is None else unsqueeze(g, lengths, 1, 2)) > 0
        last = [g.where(has_steps, flow.element(g, rows, 0, steps + at), 0) for at in range(len(initial))]
        if self.batch_first:
            return [g.transpose(y, [1, 0, 2, 3]), *last]
        return [g.transpose(y, [0, 2, 1, 3]), *(g.transpose(state, [1, 0, 2]) for state in last)]

    def _project(self, x: Tensor) -> Tensor:
        g, (values, scales, zeros) = self.g, self.w
        sides, features, width = values.shape
        weights = g.reshape(g.transpose(values, [1, 0, 2]), [features, sides * width])
        if scales is None:
            return g.contract(x, weights)
        x, scale, zero = quantize_dynamically(g, x)
        own = g.constant(0, I8) if zeros is None else _per_column(g, zeros, width)
        return g.cast(integer_contract(g, x, weights, zero, own), F32) * (scale * g.reshape(scales, [sides * width]))

    def _start(self, state: Tensor | None) -> Tensor:
        g, batch = self.g, self.x.shape[1]
        if state is None:
            return g.full((batch, self.sides, self.hidden), 0, self.x.dtype)
        if self.batch_first:
            return g.with_shape(state, (batch, self.sides, self.hidden))
        return g.transpose(g.with_shape(state, (self.sides, batch, self.hidden)), [1, 0, 2])

    def activations(
        self, names: Sequence[str], count: int, alphas: Sequence[float], betas: Sequence[float]
    ) -> list[tuple[Activation, ...]]:
        """`count` for each direction. Each function takes the next alpha and beta only if it uses them."""
        needed = count * self.sides
        require(len(names) == needed, f"it names {len(names)} activations where {needed} are needed")
        supplies = iter(alphas), iter(betas)

        def bind(name: str) -> Activation:
            require(name.lower() in ACTIVATIONS, f"its activation {name!r} is unknown")
            pairs = zip(supplies, ACTIVATIONS[name.lower()][1], strict=False)
            return Activation(name.lower(), tuple(next(supply, default) for supply, default in pairs))

        return [tuple(map(bind, names[at : at + count])) for at in range(0, needed, count)]


def _per_column(g: Graph, x: Tensor, width: dims.Dim) -> Tensor:
    return g.reshape(g.broadcast(unsqueeze(g, x, 1), (x.size, width)), [x.size * width])


def _half(g: Graph, given: Operands, side: int) -> Operands:
    """One of two directions."""
    halves = {}
    for name, x in given._asdict().items():
        if x is not None and name != "lengths":
            axis = {"projected": 2, "hidden": 1, "memory": 1}.get(name, 0)
            halves[name] = g.slice(x, axis, side * (x.shape[axis] // 2), x.shape[axis] // 2)
    return given._replace(**halves)


def _floats(g: Graph, weights: Tensor) -> _Weights:
    require(weights.rank == 3, f"its weights have rank {weights.rank}, not 3")
    return _Weights(g.transpose(weights, [0, 2, 1]))


def _bytes(g: Graph, weights: Tensor, scales: Tensor, zeros: Tensor) -> _Weights:
    require(weights.rank == 3, f"its weights have rank {weights.rank}, not 3")
    sides, _, width = weights.shape
    require(scales.shape == zeros.shape, "its scales and zero points differ in shape")
    require(scales.shape in ((sides,), (sides, width)), "its scales are neither for each direction nor for each column")
    require(zeros.is_constant and zeros.size != 0, "its zero points are not constant")
    points = constant_value(zeros).astype(np.int16)
    if points.ndim == 2:  # The CPU provider refuses any others.
        allowed = points.flat[0] if zeros.dtype == U8 else 0
        require((points == allowed).all(), "its columns have their own zero points")
        points = points[:, 0]
    if weights.dtype == U8:
        weights, points = g.bitcast(weights ^ 128, I8), points - 128
    scales = g.broadcast(scales if scales.rank == 2 else unsqueeze(g, scales, 1), (sides, width))
    return _Weights(weights, scales, g.constant(points, I8) if points.any() else None)


def _checked(clip: float | None) -> float | None:
    require(clip is None or clip > 0, f"its clip is {clip}; it must be positive")
    return clip


def _lstm(
    layer: _Layer,
    initial: Sequence[Tensor | None],
    peepholes: Tensor | None,
    activations: tuple[Sequence[str], Sequence[float], Sequence[float]],
    clip: float | None,
    input_forget: int,
) -> list[Tensor]:
    g, (names, alphas, betas) = layer.g, activations
    functions = layer.activations(names or ["Sigmoid", "Tanh", "Tanh"] * layer.sides, 3, alphas, betas)
    if peepholes is not None:
        peepholes = g.reshape(g.with_shape(peepholes, (layer.sides, 3 * layer.hidden)), (layer.sides, 3, layer.hidden))
    return layer.run([Cell("LSTM", each, _checked(clip), bool(input_forget)) for each in functions], initial, peepholes)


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
    layer = _Layer(g, (x, _floats(g, w), _floats(g, r), bias, lengths), 4, direction, hidden_size, layout)
    functions = activations, activation_alpha, activation_beta
    return _lstm(layer, [initial_h, initial_c], peepholes, functions, clip, input_forget)


@lowers("DynamicQuantizeLSTM", versions=(1,), domain=MICROSOFT)
def dynamic_quantize_lstm(
    g: Graph,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Tensor]:
    """A batch's states share one scale, as on one thread of the CPU provider. Its other threads take their own."""
    operands = x, _bytes(g, w, w_scale, w_zero), _bytes(g, r, r_scale, r_zero), bias, lengths
    functions = activations, activation_alpha, activation_beta
    layer = _Layer(g, operands, 4, direction, hidden_size, layout=0)
    return _lstm(layer, [initial_h, initial_c], peepholes, functions, clip, input_forget)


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
    layer = _Layer(g, (x, _floats(g, w), _floats(g, r), bias, lengths), 3, direction, hidden_size, layout)
    functions = layer.activations(
        activations or ["Sigmoid", "Tanh"] * layer.sides, 2, activation_alpha, activation_beta
    )
    cells = [Cell("GRU", each, _checked(clip), resets_first=not linear_before_reset) for each in functions]
    if not linear_before_reset:
        return layer.run(cells, [initial_h])
    size = layer.hidden
    outside = g.pad(g.slice(layer.recurrent_bias, 1, 0, 2 * size), [0, 0], [0, size])
    inside = unsqueeze(g, g.slice(layer.recurrent_bias, 1, 2 * size, size), 1)
    return layer.run(cells, [initial_h], inside, layer.input_bias + outside)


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
    layer = _Layer(g, (x, _floats(g, w), _floats(g, r), bias, lengths), 1, direction, hidden_size, layout)
    # The default names two activations, whatever the direction.
    functions = layer.activations(activations[: layer.sides], 1, activation_alpha, activation_beta)
    return layer.run([Cell("RNN", each, _checked(clip)) for each in functions], [initial_h])
