"""A kernel that only multiplies, in registers. Its speed is the limit that profiles hold other kernels against."""

from __future__ import annotations

from typing import NamedTuple

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.dots import (
    accumulate_dot,
    accumulate_matrix,
    has_instruction,
    multiply_pairs,
    retyped,
)
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.graph.core import I32, Tensor
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT
from ortkiln.targets import Dot, InstructionSet


class MultiplyAttrs(NamedTuple):
    dot: Dot
    repeats: int


# Its operand is `[tasks, sums, lanes]`. Each sum takes in its own product with a factor, `repeats` times.
MULTIPLY = Op("peak", OpKind.KERNEL, MultiplyAttrs)


def products_per_lane(isa: InstructionSet | None, dot: Dot) -> int:
    """Of one step of a sum."""
    return dot.group * (2 if _uses_matrices(isa, dot) else 1)


def _uses_matrices(isa: InstructionSet | None, dot: Dot) -> bool:
    return bool(isa and isa.has_matrices) and dot in (Dot.UINT8_INT8, Dot.BFLOAT16)


def multiply(k: CpuKernel, node: Tensor) -> None:
    (dot, repeats), (tasks, sums, lanes) = node.get(MultiplyAttrs), node.shape
    assert isinstance(tasks, int) and isinstance(sums, int)
    isa, task = k.target.isa, k.symbol(tasks - 1)
    source, target = k.buffer(node.args[0], node.dtype), k.buffer(RESULT, node.dtype)

    def run_task() -> None:
        places = [k.size((task.dim * sums + at) * lanes) for at in range(sums)]
        first = [source.load(place, k.lanes) for place in places]

        def step(_: Value, *totals: Value) -> list[Value]:
            # Each product depends on its sum, or LLVM would move it out of the loop.
            if isa and _uses_matrices(isa, dot):
                words = [k.code.bitcast(total, I32) for total in (*totals, first[0])]
                return [
                    accumulate_matrix(k.code, isa, dot, *each, words[-1]) for each in zip(totals, words, strict=False)
                ]
            if isa and dot is Dot.UINT8_INT8 and not has_instruction(isa, dot):  # as `paired_dense` sums its runs
                pairs = [multiply_pairs(k.code, total, first[0]) for total in totals]
                halves = (retyped(k.code, total, pair.dtype) + pair for total, pair in zip(totals, pairs, strict=True))
                return [retyped(k.code, each, node.dtype) for each in halves]
            if isa:
                return [accumulate_dot(k.code, isa, dot, total, total, first[0]) for total in totals]
            return [total + total * first[0] for total in totals]

        for place, total in zip(places, k.code.loop(0, repeats, 1, step, first), strict=True):
            target.store(total, place)

    k.loop(task, *k.share(tasks, sums * repeats), run_task)
