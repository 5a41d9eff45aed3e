"""The instructions with which a subgroup multiplies small matrices of short floats and sums in float32."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from ortkiln.graph.dims import Dim

# Where the elements that a lane holds lie in a matrix, in the order of its registers.
Layout: TypeAlias = Callable[[Dim], list[tuple[Dim, Dim]]]

ROWS = 16  # of every instruction here
DEPTH = 16  # of those for 16-bit floats: eight words, as for TF32


@dataclass(frozen=True)
class MatrixUnit:
    operation: str
    properties: str
    columns: int
    left: Layout  # a row and a depth
    right: Layout  # a column and a depth
    sums: Layout  # a row and a column
    paired: bool = False  # whether the operation takes an operand as rows of a word, and the sums as rows of two
    per_word: int = 2  # elements


def _runs(length: int) -> Layout:
    """Each sixteen lanes take the next `length` of the depth, and start again where it ends."""
    return lambda lane: [(lane % 16, lane // 16 * length % DEPTH + at) for at in range(length)]


def _transposed(layout: Layout) -> Layout:
    return lambda lane: [(second, first) for first, second in layout(lane)]


def _pairs(*corners: tuple[int, int]) -> Layout:
    """Each corner starts an 8 x 8 block, in which four lanes share a row."""
    return lambda lane: [(lane // 4 + down, lane % 4 * 2 + right + at) for down, right in corners for at in (0, 1)]


def _alternate_rows(lane: Dim) -> list[tuple[Dim, Dim]]:
    return [(2 * at + lane // 16, lane % 16) for at in range(8)]


_SQUARE = "m = 16 : i32, n = 16 : i32, k = 16 : i32"

AMPERE = MatrixUnit(
    "nvgpu.mma.sync",
    "mmaShape = [16, 8, 16]",
    columns=8,
    left=_pairs((0, 0), (8, 0), (0, 8), (8, 8)),
    right=_pairs((0, 0), (0, 8)),
    sums=_pairs((0, 0), (8, 0)),
    paired=True,
)
AMPERE_TF32 = replace(
    AMPERE,
    properties="mmaShape = [16, 8, 8], tf32Enabled",
    left=lambda lane: [(lane // 4 + down, lane % 4 + right) for right in (0, 4) for down in (0, 8)],
    right=lambda lane: [(lane // 4, lane % 4 + right) for right in (0, 4)],
    per_word=1,
)
CDNA = MatrixUnit("amdgpu.mfma", f"{_SQUARE}, blocks = 1 : i32", 16, _runs(4), _runs(4), _transposed(_runs(4)))
RDNA3 = MatrixUnit("amdgpu.wmma", _SQUARE, 16, _runs(16), _runs(16), _alternate_rows)
RDNA4 = MatrixUnit("amdgpu.wmma", _SQUARE, 16, _runs(8), _runs(8), _transposed(_runs(8)))
