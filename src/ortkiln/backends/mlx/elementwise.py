"""The elementwise core operators in MLX, with the edge cases of `graph/meanings.py`.

No function here has a fractional or large float of its own: `mx.compile` prints those with seven digits.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import mlx.core as mx
import numpy as np

from ortkiln.backends.mlx.device import mlx_type
from ortkiln.graph import ops
from ortkiln.graph.core import I32, DType
from ortkiln.graph.epilogue import Epilogue
from ortkiln.graph.op import Op


def _is_float(x: mx.array) -> bool:
    return mx.issubdtype(x.dtype, mx.floating)


def _is_signed(x: mx.array) -> bool:
    return mx.issubdtype(x.dtype, mx.signedinteger)


def _harmless(divisor: mx.array) -> mx.array:
    """Processors trap on a division by 0, and on that of the least integer by -1."""
    return mx.where(mx.equal(mx.abs(divisor), 1) | mx.equal(divisor, 0), 1, divisor)


def _remainder(a: mx.array, b: mx.array) -> mx.array:
    """MLX's has the sign of the divisor."""
    if _is_float(a):
        rest = mx.remainder(mx.abs(a), mx.abs(b))
        return mx.where(a > 0, rest, mx.where(a < 0, -rest, a * (rest + 1)))
    b = _harmless(b)
    rest = mx.remainder(a, b)
    return mx.where(mx.not_equal(rest, 0) & mx.not_equal(a < 0, b < 0), rest - b, rest) if _is_signed(a) else rest


def _divide(a: mx.array, b: mx.array) -> mx.array:
    if _is_float(a):
        return a / b
    if not _is_signed(a):
        return a // _harmless(b)
    return mx.where(mx.equal(b, -1), -a, (a - _remainder(a, b)) // _harmless(b))


def _shift_left(x: mx.array, count: mx.array) -> mx.array:
    width = 8 * x.dtype.size
    return mx.where((count >= 0) & (count < width), x << (count & (width - 1)), 0)


def _shift_right(x: mx.array, count: mx.array) -> mx.array:
    width = 8 * x.dtype.size
    return mx.where((count >= 0) & (count < width), x >> (count & (width - 1)), x >> (width - 1) >> 1)


def _cast(x: mx.array, dtype: DType) -> mx.array:
    """What becomes of a float that does not fit an integer type differs between devices."""
    if not _is_float(x) or dtype.kind not in "iu":
        return x.astype(mlx_type(dtype))
    x = x.astype(mx.float32) if x.dtype == mx.float16 else x
    wide = mx.int32 if np.can_cast(dtype, I32) else mx.int64
    limit = mx.array(2 ** (8 * wide.size - 2), wide).astype(x.dtype) * 2
    if dtype == np.uint64:
        x = mx.where(x >= limit, x - 2 * limit, x)
    return mx.where(mx.abs(x) < limit, x, -limit).astype(wide).astype(mlx_type(dtype))


_FUNCTIONS: Mapping[Op, Callable[..., mx.array]] = {
    ops.EXP: mx.exp,
    ops.SIGMOID: lambda x: 1 / (1 + mx.exp(-x)),
    ops.EXPM1: mx.expm1,
    ops.LOG: mx.log,
    ops.LOG1P: mx.log1p,
    ops.ERF: mx.erf,
    ops.SQRT: mx.sqrt,
    ops.FLOOR: mx.floor,
    ops.CEIL: mx.ceil,
    ops.ROUND: mx.round,
    ops.SIN: mx.sin,
    ops.COS: mx.cos,
    ops.TAN: mx.tan,
    ops.SINH: mx.sinh,
    ops.COSH: mx.cosh,
    ops.TANH: mx.tanh,
    ops.ASIN: mx.arcsin,
    ops.ACOS: mx.arccos,
    ops.ATAN: mx.arctan,
    ops.ASINH: mx.arcsinh,
    ops.ACOSH: mx.arccosh,
    ops.ATANH: mx.arctanh,
    ops.ABS: mx.abs,
    ops.ADD: mx.add,
    ops.EQUAL: mx.equal,
    ops.LESS: mx.less,
    ops.AND: mx.bitwise_and,
    ops.OR: mx.bitwise_or,
    ops.XOR: mx.bitwise_xor,
    ops.NOT: mx.bitwise_invert,
    ops.SHL: _shift_left,
    ops.SHR: _shift_right,
    ops.AT_MOST: mx.less_equal,
    ops.SUB: mx.subtract,
    ops.MUL: mx.multiply,
    ops.DIV: _divide,
    ops.REM: _remainder,
    ops.NEG: mx.negative,
    ops.POW: mx.power,
    ops.MIN: mx.minimum,
    ops.MAX: mx.maximum,
    ops.SELECT: mx.where,
}


def _step(op: Op, dtype: DType, args: Sequence[mx.array]) -> mx.array:
    return _cast(args[0], dtype) if op is ops.CAST else _FUNCTIONS[op](*args)


@lru_cache(1024)
def formula_function(formula: Epilogue, *, compiled: bool) -> Callable[..., mx.array]:
    """Sizes and the model's constants are operands, so one compilation serves all shapes, layers and sessions."""

    def function(main: mx.array, *extras: mx.array) -> mx.array:
        return formula.run(main, extras, _step)

    return mx.compile(function, shapeless=True) if compiled and len(formula.steps) > 1 else function
