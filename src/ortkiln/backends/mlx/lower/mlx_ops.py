"""The operators that a graph gains for MLX. `operations.py` runs them."""

from __future__ import annotations

from typing import NamedTuple

from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.fused import NormalizeAttrs
from ortkiln.graph.op import Op, OpKind


class PutAttrs(NamedTuple):
    kind: Op


class MatmulAttrs(NamedTuple):
    batch: int


class QuantizedMatmulAttrs(NamedTuple):
    group: int
    bits: int


class ConvolveAttrs(NamedTuple):
    steps: Shape
    padding: Shape
    dilations: tuple[int, ...]
    groups: Dim


class AttendAttrs(NamedTuple):
    scale: float


TAKE = Op("take", OpKind.KERNEL)
PUT = Op("put", OpKind.KERNEL, PutAttrs)
MATMUL = Op("matmul", OpKind.KERNEL, MatmulAttrs)  # a bias may follow the operands
INTEGER_MATMUL = Op("integer_matmul", OpKind.KERNEL, MatmulAttrs)
QUANTIZED_MATMUL = Op("quantized_matmul", OpKind.KERNEL, QuantizedMatmulAttrs)
CONVOLVE = Op("convolve", OpKind.KERNEL, ConvolveAttrs)
NORM = Op("norm", OpKind.FUSED, NormalizeAttrs)  # a gain and a bias may follow the operand
ATTEND = Op("attend", OpKind.KERNEL, AttendAttrs)
FORMULA = Op("formula", OpKind.KERNEL, main_operands=1)  # nothing but an epilogue, which `mx.compile` makes a kernel
