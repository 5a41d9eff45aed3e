"""Writes a tensor whose elements are read better along an earlier axis, by transposing squares of vectors."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ortkiln.backends.codegen.expressions import Expression
from ortkiln.backends.codegen.memory import Memref
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.graph import dims, ops
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Shape
from ortkiln.graph.indexing import unravel
from ortkiln.steps.calls import RESULT

_LEAST_ELEMENTS, _LEAST_SIDE = 16384, 8
_RUN = 64  # columns that are finished for some rows before the next rows start


def better_axis(k: CpuKernel, source: Tensor, element: Callable[[Shape], Expression], irregularity: int) -> int | None:
    """An axis along which fewer loads are gathers, if the tensor is worth the longer code."""
    if not irregularity or not k.target.isa or source.dtype.itemsize not in (2, 4):
        return None
    index, sizes = [0 if size == 1 else k.symbol().dim for size in source.shape], [*map(dims.estimate, source.shape)]
    for axis in reversed(range(source.rank - 1) if dims.estimate(source.size) >= _LEAST_ELEMENTS else ()):
        if min(sizes[axis], math.prod(sizes[axis + 1 :])) >= _LEAST_SIDE:
            along = element((*index[:axis], index[axis] + k.lane.dim, *index[axis + 1 :]))
            if k.irregularity([along]) < min(irregularity, 100):
                return axis
    return None


def _transpose(k: CpuKernel, square: Memref) -> None:
    """Each round swaps the blocks beside the diagonal, of half the size."""
    lanes, size = k.lanes, k.lanes
    rows = [square.load(row * lanes, lanes) for row in range(lanes)]
    while size := size // 2:
        for row in (row for row in range(lanes) if not row & size):
            first = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
            pair = rows[row], rows[row + size]
            rows[row], rows[row + size] = (k.code.shuffle(*pair, [at + more for at in first]) for more in (0, size))
    for row, vector in enumerate(rows):
        square.store(vector, row * lanes)


def copy_transposing(k: CpuKernel, source: Tensor, element: Callable[[Shape], Expression], axis: int) -> None:
    """The tensor is matrices whose rows are `axis`. They are read along it, and written along their columns."""
    code, lanes, outer, inner = k.code, k.lanes, source.shape[:axis], source.shape[axis + 1 :]
    height, width, bits = source.shape[axis], dims.product(inner), np.dtype(f"i{source.dtype.itemsize}")
    square, result = k.scratch(bits, lanes**2), k.buffer(RESULT, source.dtype)
    number, matrix, top, left, column, row = (k.symbol() for _ in range(6))
    expression = element((*unravel(matrix.dim, outer), top.dim + k.lane.dim, *unravel(column.dim, inner)))
    space = dims.product(outer), dims.ceil_div(width, _RUN), dims.ceil_div(height, lanes)

    def masked_if_short(count: Value, size: dims.Dim, body: Callable[[], object]) -> None:
        def part() -> None:
            with k.bound({}, k.first_lanes(count)):
                body()

        def whole() -> None:
            body()

        whole() if size % lanes == 0 else code.branch(count < lanes, part, whole)

    def read() -> None:
        square.store(code.bitcast(k.vector(expression), bits), k.size((column.dim - left.dim) * lanes))

    def write() -> None:
        offset = (matrix.dim * height + top.dim + row.dim) * width + left.dim + k.lane.dim
        k.store(result, offset, code.bitcast(square.load(k.size(row.dim * lanes), lanes), source.dtype))

    def one_square() -> None:
        rows, columns = (k.size(dims.minimum(rest, lanes)) for rest in (height - top.dim, width - left.dim))
        start = k.size(left.dim)
        masked_if_short(rows, height, lambda: k.loop(column, start, start + columns, read))
        with k.shareable():
            _transpose(k, square)
        masked_if_short(columns, width, lambda: k.loop(row, 0, rows, write))

    def one_run() -> None:
        at, run, band = map(k.size, unravel(number.dim, space))
        with k.bound({matrix: at, top: band * lanes}):
            k.loop(left, run * _RUN, code.apply(ops.MIN, (run + 1) * _RUN, k.size(width)), one_square, step=lanes)

    cost = 6 + sum(part.kind.cost for part in expression.walk(set()))
    k.loop(number, *k.share(dims.product(space), dims.minimum(width, _RUN) * cost), one_run)
