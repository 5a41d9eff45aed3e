"""A kernel that only multiplies, in registers. Its speed is the limit that profiles hold other kernels against."""

from __future__ import annotations

from typing import NamedTuple

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.dots import accumulate_dot, has_instruction, multiply_pairs, retyped
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.graph.core import Tensor
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT
from ortkiln.targets import Dot


class MultiplyAttrs(NamedTuple):
    dot: Dot
    repeats: int


# Its operand is `[tasks, sums, lanes]`. Each sum takes in its own product with a factor, `repeats` times.
MULTIPLY = Op("peak", OpKind.KERNEL, MultiplyAttrs)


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
