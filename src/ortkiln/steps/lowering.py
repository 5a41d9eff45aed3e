"""Lists the steps that compute a graph's stored tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Block, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.indexing import underlying
from ortkiln.steps.barriers import place_barriers
from ortkiln.steps.calls import BufferKey, KernelCall
from ortkiln.steps.guard import Guard
from ortkiln.steps.records import (
    ROUND,
    STATUS_BUFFER,
    Branch,
    BranchSize,
    Buffer,
    Check,
    Copy,
    Dispatch,
    Fill,
    Loop,
    LoopSize,
    Memory,
    Output,
    Read,
    Reserve,
    Step,
    StepList,
    Steps,
    Update,
)
from ortkiln.steps.reuse import reusable_inputs
from ortkiln.steps.schedule import Schedule
from ortkiln.steps.slots import assign_slots

_SIZE_BYTES = 8
_ROUNDS = dims.symbol("rounds")


def lower(
    g: Graph,
    schedule: Schedule,
    guard: Guard,
    output_shapes: Sequence[Shape],
    find_calls: Callable[[Tensor], Sequence[KernelCall]],
) -> StepList:
    """`output_shapes` are ONNX's, which for packed types differ from the results' own."""
    results = [underlying(result) for result in g.main.results]
    updates = {
        node: Update(g.main.parameters.index(source), results.index(node), dims.symbol(f"bound{number}", 0, 1))
        for number, (node, source) in enumerate(reusable_inputs(g, guard.in_place, schedule).items())
    }
    steps, slots = assign_slots(list(_Lowering(g, schedule, updates, find_calls).main(guard, output_shapes)))
    lengths = [length_of(result) for result in g.main.results]
    return StepList(guard, place_barriers(steps), len(schedule.weights), slots, lengths, list(updates.values()))


def length_of(tensor: Tensor) -> Dim:
    return tensor.size * tensor.dtype.itemsize


class _Lowering:
    """Each tensor gets a slot to itself here."""

    def __init__(
        self,
        g: Graph,
        schedule: Schedule,
        updates: dict[Tensor, Update],
        find_calls: Callable[[Tensor], Sequence[KernelCall]],
    ) -> None:
        self._main, self._stored, self._updates, self._find_calls = g.main, schedule.stored, updates, find_calls
        self._kernels = schedule.kernels
        self._numbers = {node: number for number, node in enumerate(g.main.walk())}
        self._buffers = {tensor: Buffer(Memory.WEIGHT, at) for at, tensor in enumerate(schedule.weights)}
        self._buffers |= {tensor: Buffer(Memory.INPUT, at) for at, tensor in enumerate(g.main.parameters)}
        self._results: dict[Tensor, Sequence[Buffer]] = {}  # of the nodes that have several
        self._slots = (Buffer(Memory.SLOT, number) for number in itertools.count())

    def main(self, guard: Guard, output_shapes: Sequence[Shape]) -> Iterator[Step]:
        results = self._main.results
        targets = [(results[at], Buffer(Memory.OUTPUT, at)) for at in guard.in_place]
        # The caller may have bound one output to the memory of an input that is another.
        late = {at: result for at, result in enumerate(results) if at not in guard.in_place}
        copies = {at: next(self._slots) for at, result in late.items() if underlying(result).op is ops.INPUT}
        yield from self._block(self._main, [*targets, *((results[at], slot) for at, slot in copies.items())])
        for at, result in late.items():
            yield Output(at, copies.get(at) or self._buffer(result), output_shapes[at], length_of(result))

    def _buffer(self, tensor: Tensor) -> Buffer:
        """A view of an expression that is not stored has a buffer of its own."""
        return self._buffers[source if (source := underlying(tensor)) in self._stored else tensor]

    def _block(self, block: Block, targets: Sequence[tuple[Tensor, Buffer]]) -> Iterator[Step]:
        """Leaves tensors in their targets: by computing them there, or else by copying."""
        nodes = [node for node in block.nodes if node in self._stored and not node.is_constant]
        computed = {node for node in nodes if node.op is not ops.RESULT}
        for tensor, target in targets:
            if underlying(tensor) in computed:
                self._buffers.setdefault(underlying(tensor), target)
        for node in nodes:
            yield from self._node(node)
        for tensor, target in targets:
            yield from self._copy(tensor, target)

    def _copy(self, tensor: Tensor, target: Buffer) -> Iterator[Step]:
        if self._buffer(tensor) != target:
            yield from _reserve(target, length_of(tensor))
            yield Copy(self._buffer(tensor), target, length_of(tensor))

    def _node(self, node: Tensor) -> Iterator[Step]:
        if node.op is ops.CHECK:
            yield Check(*node.get(ops.SizeCheck))
        elif node.op is ops.READ:
            yield Read(self._buffer(node.args[0]), node.get(ops.ReadAttrs).symbols)
        elif node.op is ops.IF:
            yield self._branch(node, node.get(ops.BranchFlow))
        elif node.op is ops.LOOP:
            yield from self._loop(node, node.get(ops.LoopFlow))
        elif node.op is ops.RESULT:
            self._buffers[node] = self._results[node.args[0]][node.get(ops.ResultAttrs).position]
        elif node.op is ops.VERIFY:
            yield from self._dispatch(node, [])
        elif node.op is ops.EXTERN:
            outputs = node.get(ops.ExternCall).outputs
            slots = self._results[node] = [next(self._slots) for _ in outputs]
            for slot, (shape, dtype) in zip(slots, outputs, strict=True):
                yield Reserve(slot, dims.product(shape) * dtype.itemsize)
            yield from self._dispatch(node, slots)
        else:
            target = self._buffers.setdefault(node, next(self._slots))
            yield from _reserve(target, length_of(node))
            if node.size != 0:
                yield from self._in_rounds(node, list(self._dispatch(node, [target])))

    def _in_rounds(self, node: Tensor, steps: Steps) -> Steps:
        """The last call stands by itself: it is often the only one, and a profile ends the node there."""
        if (count := self._kernels[node.op].rounds) is None:
            return steps
        rounds = count(node)

        def as_last(sizes: Sequence[Dim]) -> list[Dim]:
            return [dims.substitute(size, {ROUND: rounds - 1}) for size in sizes]

        *before, call = steps
        assert isinstance(call, Dispatch)
        last = [replace(step, sizes=as_last(step.sizes)) if isinstance(step, Fill) else step for step in before]
        grid = (call.grid[0] * dims.minimum(rounds, 1), call.grid[1], call.grid[2])
        last.append(replace(call, grid=grid, sizes=as_last(call.sizes)))
        return last if dims.at_most(rounds, 1) == 1 else [Loop(rounds - 1, 1, 1, ROUND, _ROUNDS, (steps,)), *last]

    def _dispatch(self, node: Tensor, results: Sequence[Buffer]) -> Iterator[Step]:
        def find(key: BufferKey) -> Buffer:
            if isinstance(key, Tensor):
                return self._buffer(key)
            return results[key] if isinstance(key, int) else STATUS_BUFFER

        for number, call in enumerate(self._find_calls(node)):
            yield from call.limits
            buffers, (x, y, z) = list(map(find, call.buffers)), call.grid
            writes = [find(key) for key in call.buffers if not isinstance(key, Tensor)]
            if call.table:
                buffers.append(table := next(self._slots))
                yield from (Reserve(table, _SIZE_BYTES * len(call.table)), Fill(table, call.table))
            if number == 0 and node in self._updates:  # This kernel copies the input to the result.
                x = dims.select(self._updates[node].is_bound.dim, 0, x)
            yield Dispatch(call.kernel, (x, y, z), call.sizes, buffers, writes, self._numbers[node], call.work)

    def _branch(self, node: Tensor, flow: ops.BranchFlow) -> Branch:
        slots = self._results[node] = [next(self._slots) for _ in flow.bodies[0].results]
        then, otherwise = (list(self._block(body, list(zip(body.results, slots, strict=True)))) for body in flow.bodies)
        exports = []
        for size in flow.varying:
            first, second = (body.results[size.position].shape[size.axis] for body in flow.bodies)
            exports.append(BranchSize(size.outer, (first, second)))
        return Branch(flow.condition, (then, otherwise), exports)

    def _loop(self, node: Tensor, flow: ops.LoopFlow) -> Iterator[Step]:
        [body], initial = flow.bodies, node.args
        slots = self._results[node] = [next(self._slots) for _ in body.results]
        carried, stacked = body.results[: len(initial)], body.results[len(initial) :]
        stacks, targets, swaps = slots[len(initial) :], [], []
        for start, parameter, result, slot in zip(initial, body.parameters, carried, slots, strict=False):
            yield from self._copy(start, slot)
            self._buffers[parameter] = slot
            if underlying(result) is not parameter:
                targets.append((result, following := next(self._slots)))
                swaps.append((slot, following))
        yield from (Reserve(stack, 0) for stack in stacks)

        steps = list(self._block(body, targets))
        for tensor, stack in zip(stacked, stacks, strict=True):
            length, filled = length_of(tensor), length_of(tensor) * flow.index.dim
            steps += [Reserve(stack, filled + length, keep=filled), Copy(self._buffer(tensor), stack, length, filled)]
        varying = [
            LoopSize(size.inner, size.outer, *(values[size.position].shape[size.axis] for values in (initial, carried)))
            for size in flow.varying
            if size.inner
        ]
        yield Loop(flow.trips, flow.enter, flow.proceed, flow.index, flow.count, (steps,), varying, swaps)


def _reserve(buffer: Buffer, length: Dim) -> Iterator[Step]:
    if buffer.memory is Memory.SLOT:
        yield Reserve(buffer, length)
