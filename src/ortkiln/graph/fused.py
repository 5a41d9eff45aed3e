"""The fused operators, and their portable forms in core operators.

| Operator | Operands | Meaning |
|---|---|---|
| `softmax` | x | Over the last axis |
| `normalize` | x, extras | `formula((x - mean) / sqrt(variance + epsilon))` on the last axis; mean 0 unless `center` |
| `dense` | a, b, extras | `formula(contract(a, b))` |
| `attention` | q, k, v, extras | `softmax(formula(q @ k^T)) @ v`, its axes in `order`; `zero_nan` zeroes NaN weights |

The extras are the other operands of the formula, and broadcast against the value that it works on.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import DType, Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Formula:
    """Elementwise steps. Operands count the main value as 0, then the extras, then the results of earlier steps."""

    steps: tuple[tuple[str, DType, tuple[int, ...]], ...] = ()

    def run(self, main: T, extras: Sequence[T], step: Callable[[str, DType, Sequence[T]], T]) -> T:
        values = [main, *extras]
        for op, dtype, operands in self.steps:
            values.append(step(op, dtype, [values[position] for position in operands]))
        return values[-1] if self.steps else main


MAIN_OPERANDS = {"softmax": 1, "normalize": 1, "dense": 2, "attention": 3}


def extras_of(node: Tensor) -> tuple[Tensor, ...]:
    return node.args[MAIN_OPERANDS[node.op] :]


def softmax(g: Graph, x: Tensor) -> Tensor:
    """Over the last axis."""
    return g.node("softmax", [x], x.shape, x.dtype)


def normalize(g: Graph, x: Tensor, epsilon: float, *, center: bool) -> Tensor:
    """Layer normalization of the last axis, or without `center`, RMS normalization. No gain or bias."""
    return g.node("normalize", [x], x.shape, x.dtype, epsilon=float(epsilon), center=center, formula=Formula())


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
        x = x - g.reduce("add", x, [x.rank - 1]) / x.shape[-1]
    variance = g.reduce("add", x * x, [x.rank - 1]) / x.shape[-1]
    return finish(g, node, x / g.apply("sqrt", variance + node.attrs["epsilon"]))


def _portable_dense(g: Graph, node: Tensor) -> Tensor:
    return finish(g, node, g.contract(*node.args[:2], batch=node.attrs["batch"], depth=node.attrs["depth"]))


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
    "attention": _portable_attention,
}
