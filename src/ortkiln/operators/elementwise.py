"""Elementwise mathematics, arithmetic, comparisons and logic."""

from __future__ import annotations

import functools

from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import Tensor
from ortkiln.operators.rule import Family

lowers = Family()

# The ONNX operators that are one core operator, with their versions.
_DIRECT = {
    "Abs": ("abs", (6, 13)),
    "Neg": ("neg", (6, 13)),
    "Ceil": ("ceil", (6, 13)),
    "Floor": ("floor", (6, 13)),
    "Round": ("round", (11, 22)),
    "Sqrt": ("sqrt", (6, 13)),
    "Exp": ("exp", (6, 13)),
    "Log": ("log", (6, 13)),
    "Erf": ("erf", (9, 13)),
    "Sin": ("sin", (7, 22)),
    "Cos": ("cos", (7, 22)),
    "Tan": ("tan", (7, 22)),
    "Asin": ("asin", (7, 22)),
    "Acos": ("acos", (7, 22)),
    "Atan": ("atan", (7, 22)),
    "Sinh": ("sinh", (9, 22)),
    "Cosh": ("cosh", (9, 22)),
    "Tanh": ("tanh", (6, 13)),
    "Asinh": ("asinh", (9, 22)),
    "Acosh": ("acosh", (9, 22)),
    "Atanh": ("atanh", (9, 22)),
    "Add": ("add", (7, 13, 14)),
    "Sub": ("sub", (7, 13, 14)),
    "Mul": ("mul", (7, 13, 14)),
    "Div": ("div", (7, 13, 14)),
    "Equal": ("equal", (7, 11, 13, 19)),
    "Less": ("less", (7, 9, 13)),
    "LessOrEqual": ("at_most", (12, 16)),
    "Not": ("not", (1,)),
    "And": ("and", (7,)),
    "Or": ("or", (7,)),
    "Xor": ("xor", (7,)),
    "BitwiseNot": ("not", (18,)),
    "BitwiseAnd": ("and", (18,)),
    "BitwiseOr": ("or", (18,)),
    "BitwiseXor": ("xor", (18,)),
    "Where": ("select", (9, 16)),
}


def _direct(op: str, g: Graph, *operands: Tensor) -> Tensor:
    return g.apply(op, *operands)


for _op_type, (_op, _versions) in _DIRECT.items():
    lowers(_op_type, _versions)(functools.partial(_direct, _op))


@lowers("Identity", versions=(1, 13, 14, 16, 19, 21, 23, 24, 25))
def identity(g: Graph, x: Tensor) -> Tensor:
    return x


@lowers("Greater", versions=(7, 9, 13))
def greater(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    return a > b


@lowers("GreaterOrEqual", versions=(12, 16))
def greater_or_equal(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@lowers("IsNaN", versions=(9, 13, 20))
def is_nan(g: Graph, x: Tensor) -> Tensor:
    return ~g.equal(x, x)


@lowers("Reciprocal", versions=(6, 13))
def reciprocal(g: Graph, x: Tensor) -> Tensor:
    return 1 / x


@lowers("Min", versions=(6, 8, 12, 13))
def minimum(g: Graph, *operands: Tensor) -> Tensor:
    return functools.reduce(g.minimum, operands)


@lowers("Max", versions=(6, 8, 12, 13))
def maximum(g: Graph, *operands: Tensor) -> Tensor:
    return functools.reduce(g.maximum, operands)


@lowers("Pow", versions=(7, 12, 13, 15))
def power(g: Graph, x: Tensor, y: Tensor) -> Tensor:
    if (exponent := scalar_value(y)) in (2, 3):
        return g.broadcast(x * x if exponent == 2 else x * x * x, g.broadcast_shapes(x.shape, y.shape))
    return g.apply("pow", x, g.cast(y, x.dtype))
