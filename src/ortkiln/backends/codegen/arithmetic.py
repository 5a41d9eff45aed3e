"""The core arithmetic in MLIR. Where LLVM leaves a result undefined or traps, these give what `evaluate` does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ortkiln.graph import ops
from ortkiln.graph.core import BOOL, F16, F32, F64, I32, I64, DType
from ortkiln.graph.op import Op

if TYPE_CHECKING:
    from ortkiln.backends.codegen.mlir import Code, Scalar, Value

_COLUMNS = {"f": 0, "i": 1, "u": 2, "b": 2}  # of the table below, by NumPy's kinds
_INSTRUCTIONS = {
    ops.ADD: ("arith.addf", "arith.addi", "arith.addi"),
    ops.SUB: ("arith.subf", "arith.subi", "arith.subi"),
    ops.MUL: ("arith.mulf", "arith.muli", "arith.muli"),
    ops.DIV: ("arith.divf", "arith.divsi", "arith.divui"),
    ops.REM: ("", "arith.remsi", "arith.remui"),
    ops.MIN: ("arith.minimumf", "arith.minsi", "arith.minui"),
    ops.MAX: ("arith.maximumf", "arith.maxsi", "arith.maxui"),
    ops.AND: ("", "arith.andi", "arith.andi"),
    ops.OR: ("", "arith.ori", "arith.ori"),
    ops.XOR: ("", "arith.xori", "arith.xori"),
    ops.SHL: ("", "arith.shli", "arith.shli"),
    ops.SHR: ("", "arith.shrsi", "arith.shrui"),
    ops.NEG: ("arith.negf", "", ""),
    ops.ABS: ("math.absf", "", ""),
    ops.SQRT: ("math.sqrt", "", ""),
    ops.FLOOR: ("math.floor", "", ""),
    ops.CEIL: ("math.ceil", "", ""),
    ops.EQUAL: ("arith.cmpf oeq,", "arith.cmpi eq,", "arith.cmpi eq,"),
    ops.LESS: ("arith.cmpf olt,", "arith.cmpi slt,", "arith.cmpi ult,"),
    ops.AT_MOST: ("arith.cmpf ole,", "arith.cmpi sle,", "arith.cmpi ule,"),
}


def instruction(code: Code, op: Op, *operands: Scalar) -> Value:
    """The bare instruction, for operands that are known to be harmless."""
    return _instruction(code, op, code.unify(operands))


def _instruction(code: Code, op: Op, args: Sequence[Value]) -> Value:
    first = args[0]
    name = _INSTRUCTIONS[op][_COLUMNS[first.dtype.kind]]
    assert name, f"no {op} for {first.dtype}"
    dtype = BOOL if name[-1] == "," else first.dtype
    return code.pure(f"{name} {', '.join([arg.name for arg in args])} : {first.type}", dtype, first.lanes)


def apply(code: Code, op: Op, operands: Sequence[Scalar]) -> Value:
    args = code.unify(operands)
    x = args[0]
    if x.dtype.kind == "f":
        return _float(code, op, args)
    if op is ops.NEG:
        return 0 - x
    if op is ops.ABS:
        return code.where(x < 0, -x, x) if x.dtype.kind == "i" else x
    if op is ops.NOT:
        return x ^ -1
    if op in (ops.DIV, ops.REM) and not (isinstance(operands[1], int) and operands[1] > 0):
        divisor = args[1]
        # The least value divided by -1 traps, like a division by zero.
        flips = code.equal(divisor, -1) if x.dtype.kind == "i" else code.equal(divisor, 0) & False
        result = instruction(code, op, x, code.where(code.equal(divisor, 0) | flips, 1, divisor))
        return code.where(flips, -result, result)
    if op in (ops.SHL, ops.SHR) and not (isinstance(operands[1], int) and 0 <= operands[1] < 8 * x.dtype.itemsize):
        last = 8 * x.dtype.itemsize - 1
        fits = code.bitcast(args[1], f"u{x.dtype.itemsize}") <= last
        result = instruction(code, op, x, code.where(fits, args[1], last))
        return result if op is ops.SHR and x.dtype.kind == "i" else code.where(fits, result, 0)
    return _instruction(code, op, args)


def _float(code: Code, op: Op, args: Sequence[Value]) -> Value:
    x = args[0]
    if op is ops.MUL:
        # IREE lets LLVM merge any `mulf` into a following addition, which moves results across rounding ties.
        # LLVM turns this into a plain multiplication that it may not merge.
        return code.multiply_add(x, args[1], -0.0)
    if op in (ops.MIN, ops.MAX):
        if args[1].literal is not None and not np.isnan(args[1].literal):
            return code.where(x >= args[1] if op is ops.MIN else x <= args[1], args[1], x)
        wins = x < args[1] if op is ops.MIN else x > args[1]
        return code.where(code.equal(x, x), code.where(wins, x, args[1]), x)
    if op is ops.ROUND:
        # Adding this leaves no fraction bits. Processors without a rounding instruction need no library for it.
        whole = 2.0 ** np.finfo(x.dtype).nmant
        size = abs(x)
        rounded = code.where(size < whole, (size + whole) - whole, size)
        return code.pure(f"math.copysign {rounded}, {x} : {x.type}", x.dtype, x.lanes)
    return _instruction(code, op, args)


def cast(code: Code, x: Value, dtype: DType) -> Value:
    source, target = x.dtype.kind, dtype.kind
    if x.dtype == dtype:
        return x
    if F16 in (x.dtype, dtype) and F32 not in (x.dtype, dtype):
        return cast(code, cast(code, x, F32), dtype)
    if dtype == BOOL:
        return ~code.equal(x, 0)
    if source == "f" and target == "f":
        return code.convert("extf" if dtype.itemsize > x.dtype.itemsize else "truncf", x, dtype)
    if target == "f":
        return code.convert("sitofp" if source == "i" else "uitofp", x, dtype)
    if source == "f":
        return cast(code, _to_integer(code, x, dtype), dtype)
    if x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize:
        return code.convert("extsi" if source == "i" else "extui", x, dtype)
    return code.convert("trunci", x, dtype)


def _to_integer(code: Code, x: Value, dtype: DType) -> Value:
    assert x.dtype in (F32, F64)
    wide = I32 if np.can_cast(dtype, I32) else I64
    limit = 2.0 ** (8 * wide.itemsize - 1)
    if dtype == np.uint64:
        x = code.where(x >= limit, x - 2 * limit, x)
    return code.convert("fptosi", code.where(abs(x) < limit, x, -limit), wide)
