"""Elementwise mathematics, arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import BOOL, F32, F64, I64, Tensor, require
from ortkiln.graph.folding import known_sizes
from ortkiln.graph.op import Op
from ortkiln.graph.source import ElementType
from ortkiln.operators.rule import Family, Node

lowers = Family()

# The ONNX operators that are one core operator, with their versions.
_DIRECT = {
    "Abs": (ops.ABS, (6, 13)),
    "Neg": (ops.NEG, (6, 13)),
    "Ceil": (ops.CEIL, (6, 13)),
    "Floor": (ops.FLOOR, (6, 13)),
    "Round": (ops.ROUND, (11, 22)),
    "Sqrt": (ops.SQRT, (6, 13)),
    "Exp": (ops.EXP, (6, 13)),
    "Log": (ops.LOG, (6, 13)),
    "Erf": (ops.ERF, (9, 13)),
    "Sin": (ops.SIN, (7, 22)),
    "Cos": (ops.COS, (7, 22)),
    "Tan": (ops.TAN, (7, 22)),
    "Asin": (ops.ASIN, (7, 22)),
    "Acos": (ops.ACOS, (7, 22)),
    "Atan": (ops.ATAN, (7, 22)),
    "Sinh": (ops.SINH, (9, 22)),
    "Cosh": (ops.COSH, (9, 22)),
    "Tanh": (ops.TANH, (6, 13)),
    "Asinh": (ops.ASINH, (9, 22)),
    "Acosh": (ops.ACOSH, (9, 22)),
    "Atanh": (ops.ATANH, (9, 22)),
    "Add": (ops.ADD, (7, 13, 14)),
    "Sub": (ops.SUB, (7, 13, 14)),
    "Mul": (ops.MUL, (7, 13, 14)),
    "Equal": (ops.EQUAL, (7, 11, 13, 19)),
    "Less": (ops.LESS, (7, 9, 13)),
    "LessOrEqual": (ops.AT_MOST, (12, 16)),
    "Not": (ops.NOT, (1,)),
    "And": (ops.AND, (7,)),
    "Or": (ops.OR, (7,)),
    "Xor": (ops.XOR, (7,)),
    "BitwiseNot": (ops.NOT, (18,)),
    "BitwiseAnd": (ops.AND, (18,)),
    "BitwiseOr": (ops.OR, (18,)),
    "BitwiseXor": (ops.XOR, (18,)),
    "Where": (ops.SELECT, (9, 16)),
}


def _direct(op: Op, g: Graph, *operands: Tensor) -> Tensor:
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


@lowers("IsInf", versions=(10, 20))
def is_inf(g: Graph, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return g.equal(abs(x), math.inf)
    if detect_negative or detect_positive:
        return g.equal(x, math.inf if detect_positive else -math.inf)
    return g.full(x.shape, False, BOOL)


@lowers("Sign", versions=(9, 13))
def sign(g: Graph, x: Tensor, *, node: Node) -> Tensor:
    result = g.cast(x > 0, x.dtype) - g.cast(x < 0, x.dtype)
    # The CPU provider gives 0 for a NaN of the 16-bit types.
    keeps_nan = node.input_types[0] in (ElementType.FLOAT, ElementType.DOUBLE)
    return g.where(g.equal(x, x), result, x) if keeps_nan else result


@lowers("BitShift", versions=(11, 28))
def bit_shift(g: Graph, x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    require(direction in ("LEFT", "RIGHT"), f"direction is {direction!r}; it must be 'LEFT' or 'RIGHT'")
    return x << amount if direction == "LEFT" else x >> amount


def _refuse_zero(g: Graph, divisor: Tensor) -> None:
    if divisor.dtype.kind != "f":
        g.verify(g.equal(divisor, 0), "integer division by zero")


@lowers("Div", versions=(7, 13, 14))
def divide(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    _refuse_zero(g, b)
    return a / b


def _is_never_negative(x: Tensor) -> bool:
    sizes = known_sizes(x)
    return x.dtype.kind == "u" or (sizes is not None and all(map(dims.is_nonnegative, sizes.flat)))


@lowers("Mod", versions=(10, 13, 28))
def modulo(g: Graph, a: Tensor, b: Tensor, *, fmod: int = 0, node: Node) -> Tensor:
    is_float = a.dtype.kind == "f"
    require(fmod in (0, 1), f"fmod is {fmod}; it must be 0 or 1")
    require(fmod or not is_float or node.version >= 28, "fmod is 0; for floats it must be 1 before opset 28")
    _refuse_zero(g, b)
    rest = g.apply(ops.REM, a, b)
    if fmod or (_is_never_negative(a) and _is_never_negative(b)):
        return rest
    # The result takes the divisor's sign.
    rest = g.where(g.where(b < 0, rest > 0, rest < 0), rest + b, rest)
    return g.where(b < 0, -abs(rest), abs(rest)) if is_float else rest


def _root(g: Graph, x: Tensor) -> Tensor:
    """`pow(x, 0.5)`, which differs from the square root at -0 and -inf."""
    return g.where(g.equal(x, -math.inf), math.inf, abs(g.apply(ops.SQRT, x)))


# Within 2 ulp of `pow`, with the same special values, and many times faster.
_FLOAT_POWERS: Mapping[float | None, Callable[[Graph, Tensor], Tensor]] = {
    -2: lambda g, x: (1 / x) / x,
    -1: lambda g, x: 1 / x,
    -0.5: lambda g, x: 1 / _root(g, x),
    0: lambda g, x: g.full(x.shape, 1, x.dtype),
    0.5: _root,
    1: lambda g, x: x,
    4: lambda g, x: (x * x) * (x * x),
}


@lowers("Pow", versions=(7, 12, 13, 15))
def power(g: Graph, x: Tensor, y: Tensor) -> Tensor:
    shape, exponent = g.broadcast_shapes(x.shape, y.shape), scalar_value(y)
    if exponent in (2, 3):
        return g.broadcast(x * x if exponent == 2 else x * x * x, shape)
    if x.dtype.kind != "f":
        return _integer_power(g, x, y)
    if exponent in _FLOAT_POWERS:
        return g.broadcast(_FLOAT_POWERS[exponent](g, x), shape)
    # As in C++, mixed types meet in float64. A small whole number is the same exponent in either type.
    fits = np.can_cast(y.dtype, x.dtype) or (exponent is not None and abs(exponent) < 2**24 and exponent % 1 == 0)
    common = x.dtype if fits else F64
    return g.cast(g.apply(ops.POW, g.cast(x, common), g.cast(y, common)), x.dtype)


def _integer_power(g: Graph, x: Tensor, y: Tensor) -> Tensor:
    """Computed in float64 and truncated, so what does not fit becomes the least integer."""
    exponent = g.cast(y, F64)
    real = g.apply(ops.POW, g.cast(x, F64), exponent)
    if x.dtype == I64 and y.dtype.kind != "f":
        # Beyond 2^53 the last bit of `pow` shows in the result, so round the exact power instead.
        exact, square, bits = g.tensor(1, I64), x, g.cast(y, I64)
        for bit in range(6):
            exact, square = g.where(g.equal(bits & 2**bit, 0), exact, exact * square), square * square
        real = g.where((abs(real) > 2.0**53) & (abs(real) < 2.0**63), g.cast(exact, F64), real)
    result = g.cast(real, x.dtype)
    if y.size == 1 and x.size != 1 and not y.is_constant:
        # The CPU provider squares and cubes by multiplying, which wraps, also when it learns the exponent late.
        result = g.where(g.equal(exponent, 2), x * x, g.where(g.equal(exponent, 3), x * x * x, result))
    return result


def _combine(g: Graph, op: Op, operands: Sequence[Tensor], node: Node) -> Tensor:
    if node.version < 8:  # no broadcasting yet
        operands = [g.with_shape(operand, operands[0].shape) for operand in operands]
    return functools.reduce(functools.partial(g.apply, op), operands)


@lowers("Min", versions=(6, 8, 12, 13))
def minimum(g: Graph, *operands: Tensor, node: Node) -> Tensor:
    return _combine(g, ops.MIN, operands, node)


@lowers("Max", versions=(6, 8, 12, 13))
def maximum(g: Graph, *operands: Tensor, node: Node) -> Tensor:
    return _combine(g, ops.MAX, operands, node)


@lowers("Sum", versions=(6, 8, 13))
def total(g: Graph, *operands: Tensor, node: Node) -> Tensor:
    return _combine(g, ops.ADD, operands, node)


@lowers("Mean", versions=(6, 8, 13))
def mean(g: Graph, *operands: Tensor, node: Node) -> Tensor:
    return _combine(g, ops.ADD, operands, node) * (1 / len(operands))


def _single(g: Graph, x: Tensor, what: str) -> Tensor:
    require(x.rank <= 1, f"{what} has rank {x.rank}; it must be a scalar")
    return g.reshape(x, ())


def clamp(g: Graph, x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """A NaN in `x` stays, a bound that is NaN does nothing, and `high` wins over a greater `low`."""
    x = g.where(x < low, low, x)
    return g.where(x > high, high, x)


@lowers("Clip", versions=(11, 12, 13))
def clip(g: Graph, x: Tensor, low: Tensor | None = None, high: Tensor | None = None, *, node: Node) -> Tensor:
    low = None if low is None else _single(g, low, "min")
    high = None if high is None else _single(g, high, "max")
    if x.dtype.kind != "f":
        x = x if low is None else g.maximum(x, low)
        return x if high is None else g.minimum(x, high)
    # An absent bound is the largest finite number, so it clips an infinity.
    largest = float(np.finfo(np.float16 if node.input_types[0] == ElementType.FLOAT16 else x.dtype).max)
    return clamp(g, x, -largest if low is None else low, largest if high is None else high)


@lowers("Clip", versions=(6,))
def clip_by_attributes(g: Graph, x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    largest = float(np.finfo(F32).max)
    return clamp(g, x, -largest if min is None else min, largest if max is None else max)


@lowers("Dropout", versions=(7, 10))
def dropout_by_attribute(g: Graph, x: Tensor, *, ratio: float = 0.5, node: Node) -> tuple[Tensor, Tensor]:
    """These versions leave the mask unspecified, and the CPU provider fills it with zeros."""
    return x, g.full(x.shape, 0, x.dtype if node.version == 7 else BOOL)


@lowers("Dropout", versions=(12, 13, 22))
def dropout(
    g: Graph, x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    inference = training_mode is None or scalar_value(training_mode) == 0
    require(
        inference or (ratio is not None and scalar_value(ratio) == 0),
        "it may drop elements at random; training_mode must be a constant false, or ratio a constant 0",
    )
    if ratio is not None:
        ratio = g.reshape(ratio, ())
        g.verify(~((ratio >= 0) & (ratio < 1)), "ratio must be at least 0 and less than 1")
    return x, g.full(x.shape, True, BOOL)
