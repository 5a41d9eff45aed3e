"""Loops over a short axis of static size, such as an image's channels, that need no masks.

A last vector overlaps the one before it, and an axis shorter than a vector gets narrower ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

from ortkiln.backends.codegen.expressions import CHOICE, Expression
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.graph import dims, ops
from ortkiln.graph.core import I64
from ortkiln.graph.dims import Atom, Dim


@contextmanager
def narrowed(k: CpuKernel, length: int) -> Iterator[None]:
    """Meanwhile a vector is no longer than `length`."""
    wide = k.lanes, k.lane
    with k.code.region():
        if length < k.lanes:
            k.lanes = 1 << (length.bit_length() - 1)
            k.lane = k.symbol(k.lanes - 1)
            k.code.known[k.lane] = k.code.constant(range(k.lanes), I64, k.lanes)
        yield
    k.lanes, k.lane = wide


def overlapping_starts(length: int, width: int) -> list[int]:
    return [max(min(start, length - width), 0) for start in range(0, length, width)]


def each_vector(k: CpuKernel, length: int, body: Callable[[Dim], None]) -> None:
    """`body` gets the lanes' positions. It may see a position twice."""
    with narrowed(k, length):
        last = length - k.lanes
        first = k.symbol(last)
        if not last:
            body(k.lane.dim)
            return

        def one_vector(start: Value) -> None:
            with k.bound({first: k.code.apply(ops.MIN, start, last) if length % k.lanes else start}):
                body(first.dim + k.lane.dim)

        k.code.loop(0, length, k.lanes, one_vector)


def seams(expression: Expression, position: Atom, length: int) -> list[int]:
    """Where an expression of `position` passes from one operand of a concatenation, or from padding, to the next."""
    conditions = [part.dim for part in expression.walk(set()) if part.kind is CHOICE]
    found: set[int] = set()
    seen: set[Atom] = set()
    for test in dims.inside_out(conditions, seen.__contains__):
        seen.add(test)
        if test.kind == "less":
            margin = test.args[1] - test.args[0]
            found |= {at for at in (position.dim + margin, position.dim - margin + 1) if isinstance(at, int)}
    return sorted(at for at in found if 0 < at < length)


def each_piece(
    k: CpuKernel, length: int, element: Callable[[Dim], Expression], write: Callable[[Dim, Expression], None]
) -> None:
    """Passes an axis's vectors to `write`. Each piece between seams has its own loop, which tests for none."""
    probe = k.symbol(length - 1)
    for start, stop in pairwise([0, *seams(element(probe.dim), probe, length), length]):

        def one_vector(at: Dim, start: int = start) -> None:
            write(start + at, element(start + at))

        each_vector(k, stop - start, one_vector)
