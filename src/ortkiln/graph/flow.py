"""Builds control flow: a choice between two blocks, a loop, and a call of a user's kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Block, DType, Tensor, require
from ortkiln.graph.dims import Atom, Dim
from ortkiln.graph.ops import BranchFlow, LoopFlow, VaryingSize


class Iteration(NamedTuple):
    """What one pass through a loop's body gives."""

    carried: Sequence[Tensor]
    stacked: Sequence[Tensor] = ()
    proceed: Dim = 1


def branch(
    g: Graph, condition: Dim, then: Callable[[], Sequence[Tensor]], otherwise: Callable[[], Sequence[Tensor]]
) -> list[Tensor]:
    """The results of whichever function `condition` picks. Where their ranks differ, a program has only one."""
    if isinstance(condition, int):
        return list(then() if condition else otherwise())
    first_inner = g.new_symbol()
    bodies = Block(), Block()
    for body, build in zip(bodies, (then, otherwise), strict=True):
        with g.inside(body):
            body.results = list(build())
    ranks = [[result.rank for result in body.results] for body in bodies]
    if ranks[0] != ranks[1]:
        # PyTorch writes `squeeze(axis)` so. Whoever squeezes an axis expects it to go.
        require(g.is_early(condition), f"{_differ(*ranks)}, and its condition does not follow from the inputs' shapes")
        taken = bodies[not g.settle(condition, usually=sum(ranks[0]) <= sum(ranks[1]))]
        g.block.nodes += taken.nodes
        return taken.results
    varying, types = [], []
    for position, (a, b) in enumerate(zip(bodies[0].results, bodies[1].results, strict=True)):
        require(a.dtype == b.dtype, f"its branches give types {a.dtype} and {b.dtype}")
        shape = list(a.shape)
        for axis, size in enumerate(a.shape):
            if size != b.shape[axis] or _made_since(first_inner, size):
                varying.append(VaryingSize(position, axis, g.new_symbol()))
                shape[axis] = varying[-1].outer.dim
        types.append((shape, a.dtype))
    return _results(g, g.effect(ops.IF, (), BranchFlow(condition, bodies, tuple(varying))), types)


def _differ(then: Sequence[int], otherwise: Sequence[int]) -> str:
    a, b = next(pair for pair in zip(then, otherwise, strict=True) if pair[0] != pair[1])
    return f"its branches give ranks {a} and {b}"


def loop(
    g: Graph,
    trips: Dim,
    initial: Sequence[Tensor],
    step: Callable[[Dim, Sequence[Tensor]], Iteration],
    enter: Dim = 1,
) -> tuple[list[Tensor], list[Tensor]]:
    """Runs `step(index, carried)` up to `trips` times. Returns the last carried values and the stacked ones.

    `step` is called again whenever a carried size turns out to vary. Stacked values must keep one shape.
    """
    changing: set[tuple[int, int]] = set()
    while True:
        index = g.new_symbol()
        inner = {place: g.new_symbol() for place in sorted(changing)}
        with g.inside(Block()) as body:
            for position, value in enumerate(initial):
                shape = [inner[position, a].dim if (position, a) in inner else s for a, s in enumerate(value.shape)]
                body.parameters.append(g.leaf(ops.PARAMETER, shape, value.dtype))
            iteration = step(index.dim, body.parameters)
        for position, (before, after) in enumerate(zip(body.parameters, iteration.carried, strict=True)):
            require(before.rank == after.rank, f"a carried value's rank changes from {before.rank} to {after.rank}")
            require(before.dtype == after.dtype, f"a carried value's type changes to {after.dtype}")
            changing.update((position, axis) for axis, size in enumerate(before.shape) if size != after.shape[axis])
        if len(changing) == len(inner):
            break
    body.results = [*iteration.carried, *iteration.stacked]
    stacked_sizes = [size for value in iteration.stacked for size in value.shape]
    require(not _made_since(index, *stacked_sizes), "the shape of a per-iteration output may change between iterations")

    count = g.new_symbol()
    varying = tuple(VaryingSize(*place, g.new_symbol(), atom) for place, atom in inner.items())
    types = [(list(value.shape), value.dtype) for value in initial]
    for size in varying:
        types[size.position][0][size.axis] = size.outer.dim
    length = dims.maximum(trips, 0) * enter if iteration.proceed == 1 else count.dim
    types += [([length, *value.shape], value.dtype) for value in iteration.stacked]
    flow = LoopFlow(trips, enter, iteration.proceed, index, count, (body,), varying)
    results = _results(g, g.effect(ops.LOOP, initial, flow), types)
    return results[: len(initial)], results[len(initial) :]


def element(g: Graph, x: Tensor, axis: int, index: Dim) -> Tensor:
    """One position of an axis, without that axis."""
    return g.reshape(g.slice(x, axis, index, 1), x.shape[:axis] + x.shape[axis + 1 :])


def reversed_steps(g: Graph, stack: Tensor) -> Tensor:
    return g.slice(stack, 0, stack.shape[0] - 1, stack.shape[0], -1)


def call_extern(g: Graph, call: ops.ExternCall, operands: Sequence[Tensor]) -> list[Tensor]:
    return _results(g, g.effect(ops.EXTERN, operands, call), call.outputs)


def _results(g: Graph, owner: Tensor, types: Sequence[tuple[Sequence[Dim], DType]]) -> list[Tensor]:
    return [g.node(ops.RESULT, [owner], *type_, ops.ResultAttrs(position)) for position, type_ in enumerate(types)]


def _made_since(first: Atom, *sizes: Dim) -> bool:
    return any(not atom < first for atom in dims.symbols_of(sizes))
