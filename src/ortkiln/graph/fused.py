"""The fused operators, and their portable forms in core operators.

| Operator | Operands | Meaning |
|---|---|---|
| `softmax` | x | Over the last axis |
| `normalize` | x, extras | `formula((x - mean) / sqrt(variance + epsilon))` on the last axis; mean 0 unless `center` |
| `dense` | a, b, extras | `formula(contract(a, b))` |
| `block_dense` | a, steps, scales, zeros, extras | `formula(a @ weights^T)`; see `block_dense` |
| `attention` | q, k, v, extras | `softmax(formula(q @ k^T)) @ v`, its axes in `order`; `zero_nan` zeroes NaN weights |
| `rotary` | x, starts, periods | Turns feature pair `i` of `x[b, h, t]` by `(starts[b] + t) / periods[i]` radians |

The extras are the other operands of the formula, and broadcast against the value that it works on.
`rotary` is made only for back ends that ask for it, so its portable form is the graph that it replaces.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I8, U8, DType, Tensor
from ortkiln.graph.means import shifted_mean

T = TypeVar("T")


@dataclass(frozen=True)
class Formula:
    """Elementwise steps. Operands count the main value as 0, then the extras, then the results of earlier steps."""

    steps: tuple[tuple[str, DType, tuple[int, ...]], ...] = ()

    @classmethod
    def of(cls, operands: Sequence[Tensor], steps: Sequence[Tensor]) -> Formula:
        """These elementwise nodes, in order. `operands` are the main value and the extras."""
        values = [*operands, *steps]
        return cls(tuple((step.op, step.dtype, tuple(map(values.index, step.args))) for step in steps))

    def run(self, main: T, extras: Sequence[T], step: Callable[[str, DType, Sequence[T]], T]) -> T:
        values = [main, *extras]
        for op, dtype, operands in self.steps:
            values.append(step(op, dtype, [values[position] for position in operands]))
        return values[-1] if self.steps else main

    def then(self, later: Formula, extras: int, later_extras: int) -> Formula:
        """`later` applied to this formula's result. Its extras follow this one's."""
        first_step, count = 1 + extras + later_extras, len(self.steps)
        own = [*range(1 + extras), *range(first_step, first_step + count)]
        others = [own[-1] if count else 0, *range(1 + extras, first_step)]
        others += range(first_step + count, first_step + count + len(later.steps))
        parts = ((self, own), (later, others))
        return Formula(tuple((op, type_, tuple(at[i] for i in args)) for f, at in parts for op, type_, args in f.steps))

    def after_adding(self, extras: int, dtype: DType) -> Formula:
        """This formula of `extras` extras, applied to the sum of the main value and one more."""

        def renumbered(operand: int) -> int:
            return extras + 2 if operand == 0 else operand + 2 * (operand > extras)

        steps = ((op, type_, tuple(map(renumbered, operands))) for op, type_, operands in self.steps)
        return Formula((("add", dtype, (0, extras + 1)), *steps))


MAIN_OPERANDS = {"softmax": 1, "normalize": 1, "dense": 2, "block_dense": 4, "attention": 3, "rotary": 3}


def has_fused_type(node: Tensor) -> bool:
    """Whether a fused operator, or a contraction, works on float32 or multiplies bytes. Only those have kernels."""
    types = tuple(arg.dtype for arg in node.args[:2])
    return types[0] == F32 or types == (U8, I8)


def extras_of(node: Tensor) -> tuple[Tensor, ...]:
    return node.args[MAIN_OPERANDS[node.op] :]


def softmax(g: Graph, x: Tensor) -> Tensor:
    """Over the last axis."""
    return g.node("softmax", [x], x.shape, x.dtype)


def normalize(g: Graph, x: Tensor, epsilon: float, *, center: bool) -> Tensor:
    """Layer normalization of the last axis, or without `center`, RMS normalization. No gain or bias."""
    return g.node("normalize", [x], x.shape, x.dtype, epsilon=float(epsilon), center=center, formula=Formula())


def block_dense(
    g: Graph, a: Tensor, steps: Tensor, scales: Tensor, zeros: Tensor, *, bits: int, rounds: bool
) -> Tensor:
    """`a` times constant weights of 4 or 8 bits. With `rounds`, a back end may round each block of `a` to int8.

    `steps` is `[columns, blocks, bytes]`, lowest bits first. `scales` and the uint8 `zeros` are `[columns, blocks]`.
    """
    shape = (*a.shape[:-1], steps.shape[0])
    return g.node("block_dense", [a, steps, scales, zeros], shape, F32, bits=bits, rounds=rounds, formula=Formula())


def softmax_along(g: Graph, x: Tensor, axis: int) -> Tensor:
    weights = g.apply("exp", x - g.reduce("max", x, [axis]))
    return weights / g.reduce("add", weights, [axis])


def finish(g: Graph, node: Tensor, main: Tensor) -> Tensor:
    """Applies a fused node's formula to `main`, in core operators."""

    def step(op: str, dtype: DType, args: Sequence[Tensor]) -> Tensor:
        convert = {"cast": g.cast, "bitcast": g.bitcast}.get(op)
        return convert(args[0], dtype) if convert else g.apply(op, *args)

    formula: Formula = node.attrs["formula"]
    return formula.run(main, extras_of(node), step)


def _portable_normalize(g: Graph, node: Tensor) -> Tensor:
    x = node.args[0]
    if node.attrs["center"]:
        x = x - shifted_mean(g, x, [x.rank - 1])
    variance = g.reduce("add", x * x, [x.rank - 1]) / x.shape[-1]
    return finish(g, node, x / g.apply("sqrt", variance + node.attrs["epsilon"]))


def _portable_dense(g: Graph, node: Tensor) -> Tensor:
    return finish(g, node, g.contract(*node.args[:2], batch=node.attrs["batch"], depth=node.attrs["depth"]))


def _portable_block_dense(g: Graph, node: Tensor) -> Tensor:
    (a, steps, *parameters), bits = node.args[:4], node.attrs["bits"]
    columns, blocks, length = steps.shape
    steps = g.reshape(steps, (*steps.shape, 1)) >> g.constant(range(0, 8, bits), U8) & 2**bits - 1
    scales, zeros = (g.reshape(g.cast(x, F32), (columns, blocks, 1, 1)) for x in parameters)
    weights = g.reshape((g.cast(steps, F32) - zeros) * scales, (columns, blocks * length * 8 // bits))
    return finish(g, node, g.contract(a, g.transpose(g.slice(weights, 1, 0, a.shape[-1]), [1, 0])))


def _portable_attention(g: Graph, node: Tensor) -> Tensor:
    q, k, v = node.args[:3]
    batch = q.rank - 2
    scores = g.contract(q, g.transpose(k, [*range(batch), batch + 1, batch]), batch=batch)
    weights = softmax_along(g, finish(g, node, scores), batch + 1)
    if node.attrs["zero_nan"]:
        weights = g.where(g.equal(weights, weights), weights, 0)
    return g.transpose(g.contract(weights, v, batch=batch), node.attrs["order"])


PORTABLE: Mapping[str, Callable[[Graph, Tensor], Tensor]] = {
    "softmax": lambda g, node: softmax_along(g, node.args[0], node.rank - 1),
    "normalize": _portable_normalize,
    "dense": _portable_dense,
    "block_dense": _portable_block_dense,
    "attention": _portable_attention,
}
