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

__all__ = ["apply", "exp_nonpositive"]

_FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "erf": exponential.erf,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithmic.log,
    "log1p": logarithmic.log1p,
    "asinh": logarithmic.asinh,
    "acosh": logarithmic.acosh,
    "atanh": logarithmic.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "pow": power.power,
    "rem": remainder.remainder,
}


def apply(code: Code, op: str, args: Sequence[Value]) -> Value:
    """One of `core.TRANSCENDENTAL`, or `rem` of floats. A scalar operand adapts to a vector."""
    return _FUNCTIONS[op](*code.unify(args))
