"""Turns a lowered graph into steps, once, so that a run does little but call MLX."""

from __future__ import annotations

import math
import time
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from ortkiln.backends.interface import RunFailure
from ortkiln.backends.mlx.device import MlxDevice, mlx_type, upload
from ortkiln.backends.mlx.elementwise import formula_function
from ortkiln.backends.mlx.lower import mlx_ops
from ortkiln.backends.mlx.operations import OPERATIONS, Sizes
from ortkiln.backends.mlx.run import MlxRun, Routine, Step
from ortkiln.backends.timeline import KernelRun
from ortkiln.errors import InputError
from ortkiln.fusions.names import kernel_kind
from ortkiln.graph import dims, ops
from ortkiln.graph.core import Block, Tensor
from ortkiln.graph.dims import Atom, Dim, Shape
from ortkiln.graph.op import keywords
from ortkiln.graph.ops import BranchFlow, LoopFlow

_LONGEST_AXIS = 2**31 - 1
_LAZY_ITERATIONS = 16  # a loop waits after so many, which bounds MLX's graph and lets Ctrl-C through


class Assembler:
    """Gives each tensor, symbol and shape a slot. Shapes are worked out by steps too, each once in a run."""

    def __init__(self, device: MlxDevice, *, timed: bool) -> None:
        self.values: list[Any] = []  # what the slots hold when a run starts
        self.constants: dict[Tensor, int] = {}  # their slots, which the caller fills
        self._device, self._timed, self._memory = device, timed, mx.get_memory_limit()
        self._slots: dict[Tensor | Atom, int] = {}
        self._known: ChainMap[Hashable, int] = ChainMap()  # the sizes that the enclosing blocks have worked out
        self._steps: list[tuple[Step, Sequence[int]]] = []

    def slot(self, item: Tensor | Atom) -> int:
        if item not in self._slots:
            self._slots[item] = self._new_slot()
            if isinstance(item, Tensor) and item.is_constant:
                self.constants[item] = self._slots[item]
        return self._slots[item]

    def routine(self, block: Block, *shapes: Shape) -> Routine:
        """It gives the block's results, and then the values of `shapes`."""
        outer = self._steps, self._known
        self._steps, self._known = [], self._known.new_child()
        nodes = [node for node in block.nodes if not node.is_constant]
        dying = {*block.parameters, *nodes}.difference(block.results)
        last_readers = {tensor: node for node in nodes for tensor in _reads(node)}
        for node in nodes:
            step = self._step(node)
            released = [self.slot(x) for x in set(_reads(node)) if x in dying and last_readers[x] is node]
            self._steps.append((step, released))
        results = [*map(self.slot, block.results), *map(self._sizes, shapes)]
        routine = Routine([self.slot(parameter) for parameter in block.parameters], self._steps, results)
        self._steps, self._known = outer
        return routine

    def _new_slot(self, value: Any = None) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _sizes(self, sizes: Shape) -> int:
        if sizes not in self._known:
            slot = self._known[sizes] = self._new_slot(sizes)
            if symbols := sorted(dims.symbols_of(sizes)):
                self._steps.append((_apply(dims.evaluator(symbols, sizes), list(map(self.slot, symbols)), slot), ()))
        return self._known[sizes]

    def _shape(self, node: Tensor) -> int:
        """On a CPU, MLX crashes if it cannot allocate an array."""
        slot, most = self._sizes(node.shape), self._memory // node.dtype.itemsize

        def check(run: MlxRun) -> None:
            shape = run.values[slot]
            if math.prod(shape) > most or max(shape, default=0) > _LONGEST_AXIS:
                run.wait()
                raise InputError(f"{node.origin}: a tensor of shape {list(shape)} is too large for MLX on this machine")

        if (slot, most) not in self._known:
            self._known[slot, most] = slot
            self._steps.append((check, ()))
        return slot

    def _step(self, node: Tensor) -> Step:
        match node.op:
            case ops.CHECK:
                return self._check(*node.get(ops.SizeCheck))
            case ops.VERIFY:
                wrong, failure = self.slot(node.args[0]), node.get(ops.VerifyAttrs).failure
                return lambda run: run.doubts.append((failure, mx.any(run.values[wrong])))
            case ops.READ:
                return self._read(node)
            case ops.IF:
                return self._branch(node, node.get(BranchFlow))
            case ops.LOOP:
                return self._loop(node, node.get(LoopFlow))
            case ops.DIMS:
                assert node.content is not None
                return _apply(partial(_from_sizes, node), [self._sizes(tuple(node.content.flat))], self.slot(node))
        step = self._compute(node)
        computes = not node.op.is_view and node.op is not ops.RESULT
        return _time(step, node, self.slot(node)) if self._timed and computes else step

    def _compute(self, node: Tensor) -> Step:
        dtype, result, operands = mlx_type(node.dtype), self.slot(node), list(map(self.slot, node.args))
        shape, operation = self._shape(node), self._operation(node)
        dynamic = {name: self._sizes(value) for name, value in keywords(node.attrs).items() if _has_symbols(value)}

        def step(run: MlxRun) -> None:
            values = run.values
            if 0 in (sizes := values[shape]):  # A compiled formula would broadcast 0 and 1 to 1.
                values[result] = mx.zeros(sizes, dtype)
            else:
                attributes = {name: values[slot] for name, slot in dynamic.items()}
                values[result] = operation(sizes, *[values[slot] for slot in operands], **attributes)

        return step

    def _operation(self, node: Tensor) -> Callable[..., mx.array]:
        if node.op is ops.BITCAST:
            dtype = mlx_type(node.dtype)
            return lambda shape, x: x.view(dtype)
        if node.op is mlx_ops.FORMULA:
            function = formula_function(node.epilogue, compiled=self._device.compiles)
            return lambda shape, *operands: function(*operands)
        return partial(OPERATIONS[node.op], **keywords(node.attrs))

    def _check(self, condition: Dim, failure: int) -> Step:
        slot = self._sizes((condition,))

        def step(run: MlxRun) -> None:
            if not run.values[slot][0]:
                run.wait()  # An earlier failure may be the cause.
                raise RunFailure(failure)

        return step

    def _read(self, node: Tensor) -> Step:
        source, symbols = self.slot(node.args[0]), list(map(self.slot, node.get(ops.ReadAttrs).symbols))

        def step(run: MlxRun) -> None:
            run.wait(array := run.values[source])
            run.assign(symbols, np.asarray(array).ravel().tolist())

        return step

    def _branch(self, node: Tensor, flow: BranchFlow) -> Step:
        condition, result = self._sizes((flow.condition,)), self.slot(node)
        then, otherwise = map(self.routine, flow.bodies)
        outer = [self.slot(size.outer) for size in flow.varying]

        def step(run: MlxRun) -> None:
            run.values[result] = results = run.call(then if run.values[condition][0] else otherwise, ())
            run.assign(outer, _varying_sizes(flow, results))

        return step

    def _loop(self, node: Tensor, flow: LoopFlow) -> Step:
        start, result, initial = self._sizes((flow.trips, flow.enter)), self.slot(node), list(map(self.slot, node.args))
        body = self.routine(flow.bodies[0], (flow.proceed,))
        inner = [self.slot(flow.index), *(self.slot(size.inner) for size in flow.varying if size.inner)]
        outer = [self.slot(flow.count), *(self.slot(size.outer) for size in flow.varying)]

        def step(run: MlxRun) -> None:
            (trips, proceed), carried = run.values[start], [run.values[slot] for slot in initial]
            count, stacks = 0, list[list[mx.array]]([] for _ in body.results[len(initial) : -1])
            while proceed and count < trips:
                run.assign(inner, [count, *_varying_sizes(flow, carried)])
                *results, (proceed,) = run.call(body, carried)
                carried, count = results[: len(initial)], count + 1
                for stack, value in zip(stacks, results[len(initial) :], strict=True):
                    stack.append(value)
                if count % _LAZY_ITERATIONS == 0:
                    run.wait(*carried, *(value for stack in stacks for value in stack[-_LAZY_ITERATIONS:]))
            run.assign(outer, [count, *_varying_sizes(flow, carried)])
            run.values[result] = [*carried, *(mx.stack(stack) if stack else None for stack in stacks)]

        return step


def _apply(function: Callable[..., Any], operands: Sequence[int], result: int) -> Step:
    def step(run: MlxRun) -> None:
        values = run.values
        values[result] = function(*[values[slot] for slot in operands])

    return step


def _time(step: Step, node: Tensor, result: int) -> Step:
    def timed(run: MlxRun) -> None:
        start = time.perf_counter()
        step(run)
        run.wait(array := run.values[result])
        seconds = time.perf_counter() - start
        run.kernels.append(KernelRun(node, node.origin, kernel_kind(node), array.shape, 0, 0, start, seconds))

    return timed


def _reads(node: Tensor) -> Iterator[Tensor]:
    yield from node.args
    for body in node.bodies:
        yield from body.results
        for inner in body.nodes:
            yield from _reads(inner)


def _has_symbols(attribute: object) -> bool:
    return isinstance(attribute, tuple) and any(isinstance(item, dims.Poly) for item in attribute)


def _varying_sizes(flow: BranchFlow | LoopFlow, values: Sequence[mx.array]) -> list[int]:
    return [values[size.position].shape[size.axis] for size in flow.varying]


def _from_sizes(node: Tensor, sizes: Sizes) -> mx.array:
    wrapped = np.array([size % 2**64 for size in sizes], np.uint64)
    return upload(wrapped.astype(node.dtype).reshape([dims.static(size) for size in node.shape]))
