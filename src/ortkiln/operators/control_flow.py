"""If, Loop and Scan, with their bodies lowered into the holder's program."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import dims, flow
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import BOOL, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.graph.source import DeclaredShape, SourceGraph
from ortkiln.operators.common import normalize_axis
from ortkiln.operators.rule import Family, Node

lowers = Family()

_SHARED_VERSIONS = (11, 16, 19, 21, 23, 24, 25)


@lowers("If", versions=(1, 13, *_SHARED_VERSIONS))
def if_(g: Graph, condition: Tensor, *, then_branch: SourceGraph, else_branch: SourceGraph, node: Node) -> list[Tensor]:
    """The branches may give different ranks only if the condition follows from the shapes of the inputs."""
    return flow.branch(
        g, _single(g, condition), lambda: node.trace(then_branch, ()), lambda: node.trace(else_branch, ())
    )


@lowers("Loop", versions=(1, 13, *_SHARED_VERSIONS))
def loop(
    g: Graph,
    trip_count: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Tensor,
    body: SourceGraph,
    node: Node,
) -> list[Tensor]:
    """Carried values may change their sizes, but not their ranks. Per-iteration outputs must keep one shape."""
    require(len(body.inputs) >= 2 and len(body.outputs) > len(initial), "its body lacks inputs or outputs")
    # The CPU provider gives these two as scalars, or as vectors if the body declares them so.
    index_shape, flag_shape = ((1,) if body.values[name].shape else () for name in body.inputs[:2])
    reads_flag = body.inputs[1] in {*body.outputs[1:], *(name for inner in body.nodes for name in inner.reads())}

    def step(index: Dim, carried: Sequence[Tensor]) -> flow.Iteration:
        # Inside the body the condition is true, so one that is passed through is a constant and costs no wait.
        counter, flag = g.reshape(g.from_sizes(index), index_shape), g.full(flag_shape, True, BOOL)
        again, *results = node.trace(body, [counter, flag, *carried])
        require(not reads_flag or again.rank == flag.rank, "its body reads a condition whose rank changes")
        proceed = _single(g, again)
        require(trip_count is not None or proceed != 1, "it has no trip count, and its body never stops it")
        return flow.Iteration(results[: len(initial)], results[len(initial) :], proceed)

    trips = dims.INT64_MAX if trip_count is None else _single(g, trip_count)
    last, stacks = flow.loop(g, trips, initial, step, enter=1 if condition is None else _single(g, condition))
    declared = (body.values[name].shape for name in body.outputs[1 + len(initial) :])
    return last + [_as_declared_if_empty(g, *pair) for pair in zip(stacks, declared, strict=True)]


def _as_declared_if_empty(g: Graph, stack: Tensor, declared: DeclaredShape | None) -> Tensor:
    """After no iteration, the CPU provider takes an element's shape from the body's declaration: 0 where unknown."""
    length, *sizes = stack.shape
    empty = [size if isinstance(size, int) else 0 for size in declared or ()]
    if empty == sizes or g.assume(dims.less(0, length)):
        return stack
    require(len(empty) == len(sizes), "it may not iterate, and the rank of a per-iteration output is not declared")
    ran = dims.less(0, length)
    return g.reshape(stack, [length, *(dims.select(ran, *pair) for pair in zip(sizes, empty, strict=True))])


@lowers("Scan", versions=(9, *_SHARED_VERSIONS))
def scan(
    g: Graph,
    *operands: Tensor,
    body: SourceGraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    node: Node,
) -> list[Tensor]:
    require(0 < num_scan_inputs <= len(operands), f"it scans {num_scan_inputs} of {len(operands)} inputs")
    states, sequences = operands[:-num_scan_inputs], operands[-num_scan_inputs:]
    inputs = _with_layouts(sequences, scan_input_axes, scan_input_directions)
    length = inputs[0][0].shape[inputs[0][1]]
    for x, axis, _ in inputs:
        length = g.same_size(length, x.shape[axis], "it scans sequences of lengths {} and {}")

    def step(index: Dim, carried: Sequence[Tensor]) -> flow.Iteration:
        items = [flow.element(g, x, axis, length - 1 - index if back else index) for x, axis, back in inputs]
        results = node.trace(body, [*carried, *items])
        kept = [g.with_shape(new, old.shape) for old, new in zip(carried, results, strict=False)]
        return flow.Iteration(kept, results[len(states) :])

    last, stacks = flow.loop(g, length, states, step)
    for stack, axis, backwards in _with_layouts(stacks, scan_output_axes, scan_output_directions):
        last.append(g.move_axis(flow.reversed_steps(g, stack) if backwards else stack, 0, axis))
    return last


def _with_layouts(
    tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Tensor, int, int]]:
    axes, directions = axes or [0] * len(tensors), directions or [0] * len(tensors)
    require(len(axes) == len(directions) == len(tensors), "it does not give one axis and one direction per sequence")
    require(set(directions) <= {0, 1}, f"its directions are {list(directions)}; each must be 0 or 1")
    return [(x, normalize_axis(axis, x.rank), way) for x, axis, way in zip(tensors, axes, directions, strict=True)]


def _single(g: Graph, x: Tensor) -> Dim:
    [value] = g.sizes(g.reshape(x, ()))
    return value
