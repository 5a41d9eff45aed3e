"""The transcendental operators and the float remainder, for float32 and float64 scalars and vectors.

Generated code can call no maths library, so these are written out in arithmetic. They are within 4 ulp over the whole
range (`tan` within 5), and treat NaN, infinities and signed zeros as C does. All are free of branches, except that
`sin`, `cos` and `tan` take a longer way for angles from 2^20 on, and `rem` loops for quotients from 2^23 on.

Where a session or a GPU flushes subnormals to zero, such operands and results may be 0. `log` still reads them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.codegen.transcendental import exponential, logarithmic, power, remainder, trigonometric
from ortkiln.backends.codegen.transcendental.exponential import exp_nonpositive
from ortkiln.graph import ops
from ortkiln.graph.op import Op

__all__ = ["apply", "exp_nonpositive"]

_FUNCTIONS: Mapping[Op, Callable[..., Value]] = {
    ops.EXP: exponential.exp,
    ops.EXPM1: exponential.expm1,
    ops.SIGMOID: exponential.sigmoid,
    ops.ERF: exponential.erf,
    ops.SINH: exponential.sinh,
    ops.COSH: exponential.cosh,
    ops.TANH: exponential.tanh,
    ops.LOG: logarithmic.log,
    ops.LOG1P: logarithmic.log1p,
    ops.ASINH: logarithmic.asinh,
    ops.ACOSH: logarithmic.acosh,
    ops.ATANH: logarithmic.atanh,
    ops.SIN: trigonometric.sin,
    ops.COS: trigonometric.cos,
    ops.TAN: trigonometric.tan,
    ops.ASIN: trigonometric.asin,
    ops.ACOS: trigonometric.acos,
    ops.ATAN: trigonometric.atan,
    ops.POW: power.power,
    ops.REM: remainder.remainder,
}


def apply(code: Code, op: Op, args: Sequence[Value]) -> Value:
    """A transcendental operator, or `REM` of floats. A scalar operand adapts to a vector."""
    return _FUNCTIONS[op](*code.unify(args))
