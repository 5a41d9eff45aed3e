"""Arm's conversions of floats to integers. ONNX leaves those out of range open, and the CPU provider uses these."""

from __future__ import annotations

import numpy as np

from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.cpu.kernels.dots import intrinsic
from ortkiln.graph.core import F16, F32, F64, I32, I64, DType


def saturating_cast(code: Code, x: Value, dtype: DType) -> Value:
    """NaN gives 0, and a float out of range the nearest end. Types of 8 and 16 bits take a wider one's low bits."""
    wide = _wide_type(x.dtype, dtype)
    name = "fptosi.sat" if wide.kind == "i" else "fptoui.sat"
    x = code.cast(x, F32) if x.dtype == F16 else x
    return code.cast(intrinsic(code, name, Value(code, "", wide, x.lanes), x), dtype)


def _wide_type(source: DType, target: DType) -> DType:
    if target.itemsize >= 4:
        return target
    if source == F64:
        return I64
    return np.dtype(np.uint32) if target == np.uint16 else I32
