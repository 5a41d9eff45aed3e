"""A CPU program in the form that IREE's own tools run: tensors in, tensors out, and the weights in an IRPA file."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from ortkiln.backends.codegen.mlir import Code, Value, names_of, types_of
from ortkiln.backends.codegen.sizes import Sizes
from ortkiln.backends.cpu.plain import FLAGS, HOST_STYLE, WORKER_FLAGS
from ortkiln.backends.interface import Program
from ortkiln.backends.iree.commands import BUFFER, LIST
from ortkiln.backends.iree.compiler import Lowered
from ortkiln.backends.iree.convention import STATUS_LENGTH, arrange_arguments
from ortkiln.errors import CompileError
from ortkiln.graph import dims
from ortkiln.graph.core import BOOL, I32, I64, DType, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.source import ElementType
from ortkiln.steps.lowering import length_of

_ENTRY, _SCOPE, _VIEW = "run", "weights", "!hal.buffer_view"


@dataclass(frozen=True)
class Standalone:
    text: str
    flags: Sequence[str]  # for the compiler
    weights: Sequence[Tensor]

    @staticmethod
    def run_flags(module: str, weights: str) -> list[str]:
        """What `iree-run-module` needs besides the inputs, given the paths of the two files."""
        return [
            f"--module={module}",
            f"--function={_ENTRY}",
            f"--parameters={_SCOPE}={weights}",
            "--device=local-task",
            *WORKER_FLAGS,
        ]


def make_standalone(
    module: Lowered, program: Program, weights: Sequence[Tensor], threads: int, output_types: Sequence[ElementType]
) -> Standalone:
    """The module with a second entry point, which reads dynamic sizes from its inputs.

    That checks the inputs' ranks and sizes, but not what was taken out of the graph for the caller to check. Outputs
    have the types that they are stored in, unless `output_types` are given.
    """
    results = program.graph.main.results
    types = [type_name(element) for element in output_types] or [storage_name(result.dtype) for result in results]
    entry = _Entry(program).text(threads or os.cpu_count() or 1, types, module.layout["status_bytes"])
    return Standalone("\n".join([module.text, _weights_loader(weights), entry]), FLAGS, weights)


def type_name(element: ElementType) -> str:
    """As IREE's tools spell it. Floats of 8 bits and all narrower types are plain bytes."""
    return "bf16" if element == ElementType.BFLOAT16 else storage_name(element.storage)


def storage_name(dtype: DType) -> str:
    return "i1" if dtype == BOOL else {"f": "f", "i": "si", "u": "ui"}[dtype.kind] + str(8 * dtype.itemsize)


def _device(code: Code) -> str:
    return f"{code.pure(f'hal.devices.get {code.index(0)} : !hal.device')} : !hal.device"


def _placement(code: Code) -> str:
    memory = code.pure(f'hal.memory_type<"{HOST_STYLE.memory_type}"> : i32')
    usage = code.pure(f'hal.buffer_usage<"{HOST_STYLE.usage}"> : i32')
    return f"type({memory}) usage({usage})"


def _weights_loader(weights: Sequence[Tensor]) -> str:
    code = Code()
    loaded = code.effect(f"util.list.create : {LIST}")
    code.emit(f"util.list.resize {loaded}, {code.index(len(weights))} : {LIST}")
    for number, weight in enumerate(weights):
        scope, key = (code.pure(f'util.buffer.constant : !util.buffer = "{text}"') for text in (_SCOPE, number))
        nothing = code.pure("util.null : !hal.fence")
        done = code.effect(f'hal.fence.create device({_device(code)}) flags("None") : !hal.fence')
        length = code.index(dims.estimate(length_of(weight)) or 1)  # a parameter cannot be empty
        buffer = code.effect(
            f"io_parameters.load<{_device(code)}> affinity({code.constant(-1)}) wait({nothing}) signal({done}) "
            f"{_placement(code)} {{ {scope}::{key}[{code.constant(0)}] : {BUFFER}{{{length}}} }}"
        )
        forever = code.constant(-1, I32)
        status = code.effect(f'hal.fence.await until([{done}]) timeout_millis({forever}) flags("None") : i32')
        code.emit(f'util.status.check_ok {status}, "a weight cannot be loaded"')
        code.emit(f"util.list.set {loaded}[{code.index(number)}], {buffer} : {LIST}")
    return "\n".join(
        [
            f"util.global private @weights : {LIST}",
            "util.initializer {",
            *code.lines,
            f"util.global.store {loaded}, @weights : {LIST}",
            "util.return }",
        ]
    )


class _Entry:
    """Does for `main` what the runtime does in a session."""

    def __init__(self, program: Program) -> None:
        self._program, self._code = program, Code()
        self._size = Sizes(self._code)

    def text(self, threads: int, types: Sequence[str], status_bytes: int) -> str:
        code, program, main = self._code, self._program, self._program.graph.main
        views = [code.fresh_name() for _ in main.parameters]
        symbols = self._bind_symbols(views)
        inputs = [self._receive(position, view) for position, view in enumerate(views)]
        buffers = {at: self._allocate(length_of(main.results[at])) for at in program.guard.in_place}
        shapes = {at: list(map(self._size, main.results[at].shape)) for at in buffers}
        status = self._allocate(status_bytes)
        for at in range(0, STATUS_LENGTH * I32.itemsize, I32.itemsize):
            code.emit(f"hal.buffer.store<{status} : {BUFFER}>[{code.index(at)}] value({code.constant(0, I32)} : i32)")
        weights = code.effect(f"util.global.load @weights : {LIST}", opaque=LIST)
        slots = code.effect(f"util.list.create : {LIST}", opaque=LIST)
        arguments = arrange_arguments(
            weights=weights,
            slots=slots,
            status=status,
            tensors=[*inputs, *buffers.values()],
            sizes=symbols,
            threads=code.constant(threads),
            most_iterations=code.constant(0),
        )

        returned: list[Value] = []
        for at, shape in enumerate(program.output_shapes):
            if at not in buffers:
                buffers[at] = Value(code, code.fresh_name(), I32, opaque=BUFFER)
                sizes = [Value(code, code.fresh_name(), I64) for _ in shape]
                returned += [buffers[at], *sizes]
                shapes[at] = self._stored_shape(at, sizes)
        call = f"util.call @main({names_of(arguments)}) : ({types_of(arguments)}) -> ({types_of(returned)})"
        code.emit(f"{names_of(returned)} = {call}" if returned else call)
        failure = code.effect(f"hal.buffer.load<{status} : {BUFFER}>[{code.index(0)}] : i32", I32)
        code.emit(f'cf.assert {code.equal(failure, 0)}, "an index or a divisor in the data is not valid"')

        outputs = [
            self._view(buffers[at], shapes[at], result.dtype, types[at]) for at, result in enumerate(main.results)
        ]
        return "\n".join(
            [
                f"util.func public @{_ENTRY}({', '.join(f'{view}: {_VIEW}' for view in views)}) "
                f"-> ({types_of(outputs)}) {{",
                *code.lines,
                f"util.return {names_of(outputs)}{' : ' if outputs else ''}{types_of(outputs)} }}",
            ]
        )

    def _bind_symbols(self, views: Sequence[str]) -> list[Value]:
        code, guard, parameters = self._code, self._program.guard, self._program.graph.main.parameters
        packed = (shape for each, shape in zip(parameters, guard.input_shapes, strict=True) if each.shape != shape)
        if any(map(dims.symbols_of, packed)):
            raise CompileError("the sizes of an input whose elements are narrower than a byte must be fixed")
        for atom, (place, step) in zip(guard.symbols, guard.symbol_places, strict=True):
            code.known[atom] = code.constant(0)
            if place:
                given = code.effect(f"hal.buffer_view.dim<{views[place[0]]} : {_VIEW}>[{place[1]}] : index")
                code.known[atom] = code.pure(f"arith.index_cast {given} : index to i64") / step
        return [code.known[atom] for atom in guard.symbols]

    def _receive(self, position: int, view: str) -> Value:
        code, parameter = self._code, self._program.graph.main.parameters[position]
        element = code.pure(f"hal.element_type<{storage_name(parameter.dtype)}> : i32")
        shape = names_of([code.index(self._size(size)) for size in parameter.shape])
        code.emit(
            f'hal.buffer_view.assert<{view} : {_VIEW}> message("input {position}") shape([{shape}]) '
            f"type({element}) encoding({self._row_major()})"
        )
        return code.effect(f"hal.buffer_view.buffer<{view} : {_VIEW}> : {BUFFER}", opaque=BUFFER)

    def _allocate(self, length: Dim) -> Value:
        code = self._code
        allocator = code.pure(f"hal.device.allocator<{_device(code)}> : !hal.allocator")
        return code.effect(
            f"hal.allocator.allocate<{allocator} : !hal.allocator> affinity({code.constant(-1)}) {_placement(code)} "
            f": {BUFFER}{{{code.index(self._size(length))}}}",
            opaque=BUFFER,
        )

    def _stored_shape(self, position: int, sizes: list[Value]) -> list[Value]:
        """`main` returns ONNX's sizes, but a type that is narrower than a byte is stored flat."""
        shape, stored = self._program.output_shapes[position], self._program.graph.main.results[position].shape
        if stored == shape:
            return sizes
        per_byte = 2 if stored == (dims.ceil_div(dims.product(shape), 2),) else 4
        return [(math.prod(sizes, start=self._code.constant(1)) + (per_byte - 1)) / per_byte]

    def _view(self, buffer: Value, shape: Sequence[Value], dtype: DType, element: str) -> Value:
        code = self._code
        length = math.prod(shape, start=code.constant(dtype.itemsize))
        return code.effect(
            f"hal.buffer_view.create buffer({buffer} : {BUFFER})[{code.index(0)}, {code.index(length)}] "
            f"shape([{names_of([*map(code.index, shape)])}]) type({code.pure(f'hal.element_type<{element}> : i32')}) "
            f"encoding({self._row_major()}) : {_VIEW}",
            opaque=_VIEW,
        )

    def _row_major(self) -> Value:
        return self._code.pure("hal.encoding_type<dense_row_major> : i32")
