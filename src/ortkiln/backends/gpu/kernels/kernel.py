"""One GPU kernel under construction: its buffers, its arguments, its threads, and the code for expressions."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ortkiln.backends.codegen.expressions import CHOICE, LITERAL, LOAD, SIZE, Expression, Expressions
from ortkiln.backends.codegen.kernel_builder import MOST_ARGUMENTS, KernelBuilder
from ortkiln.backends.codegen.memory import element_type
from ortkiln.backends.codegen.mlir import Value, type_text
from ortkiln.backends.gpu.kernels import functions
from ortkiln.backends.gpu.kernels.code import Indices, ThreadCode
from ortkiln.backends.gpu.targets import MOST_BINDINGS, SHARED_BYTES, WORKGROUP_SIZE, GpuTarget
from ortkiln.graph import dims, ops
from ortkiln.graph.core import BOOL, I32, I64, DType, Tensor
from ortkiln.graph.dims import Atom, Dim, Shape
from ortkiln.graph.indexing import ravel
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT, BufferKey

_GLOBAL, _SHARED = "#hal.descriptor_type<storage_buffer>", "#gpu.address_space<workgroup>"
RUN = 4  # neighbouring elements that one instruction moves


@dataclass(frozen=True)
class DeviceMemref:
    """A flat buffer. Offsets count elements."""

    code: ThreadCode
    name: str
    dtype: DType
    length: int | None = None
    space: str = _GLOBAL

    @property
    def type(self) -> str:
        return f"memref<{self.length or '?'}x{type_text(element_type(self.dtype))}, {self.space}>"

    def _at(self, offset: Value | int) -> str:
        return f"{self.name}[{self.code.index(offset)}] : {self.type}"

    def load(self, offset: Value | int, lanes: int = 0) -> Value:
        dtype, place = element_type(self.dtype), self._at(offset)
        text = f"vector.load {place}, {type_text(dtype, lanes)}" if lanes else f"memref.load {place}"
        return self.code.cast(self.code.effect(text, dtype, lanes), self.dtype)

    def store(self, value: Value, offset: Value | int) -> None:
        value = self.code.cast(value, element_type(self.dtype))
        operands = f"{value}, {self._at(offset)}"
        self.code.emit(f"vector.store {operands}, {value.type}" if value.lanes else f"memref.store {operands}")


HOST = Op("host", OpKind.LEAF)  # the int64 value of `dim`, which unlike an index may need all its bits
SHARED = Op("shared", OpKind.LEAF)  # element `dim` of the shared memory `payload`


def _is_run(offsets: Sequence[Dim]) -> bool:
    """Every buffer begins at a multiple of 16 bytes, so such a run is aligned."""
    return offsets[0] % RUN == 0 and list(offsets) == [offsets[0] + at for at in range(RUN)]


class _Expressions(Expressions):
    def __init__(self, stored: Container[Tensor], new_symbol: Callable[[], Atom], counts: dict[Dim, None]) -> None:
        super().__init__(stored, new_symbol)
        self._counts = counts

    def element(self, tensor: Tensor, index: Shape) -> Expression:
        if tensor in self._stored or tensor.op in (ops.RESHAPE, ops.IOTA):
            self._counts[tensor.size] = None
        elif tensor.op in (ops.PAD, ops.CONCAT, ops.GATHER):
            self._counts.update(dict.fromkeys((*tensor.shape, *tensor.args[0].shape)))
        return super().element(tensor, index)

    def computed(self, tensor: Tensor, index: Shape) -> Expression:
        if tensor.op is not ops.DIMS or tensor.size == 0:
            return super().computed(tensor, index)
        assert tensor.content is not None
        flat, sizes = ravel(index, tensor.shape), list(tensor.content.flat)

        def among(start: int, stop: int) -> Expression:
            if stop == start + 1:
                return self.make(HOST, I64, dim=sizes[start])
            middle = (start + stop) // 2
            return self._choice(dims.less(flat, middle), lambda: among(start, middle), lambda: among(middle, stop))

        return self.make(ops.CAST, tensor.dtype, [among(0, len(sizes))])


class GpuKernel(KernelBuilder):
    """The code of one thread. Positions are `Dim`s over symbols that stand for its values."""

    code: ThreadCode
    buffers: dict[BufferKey, DeviceMemref]

    def __init__(self, target: GpuTarget, stored: Container[Tensor]) -> None:
        super().__init__(ThreadCode(lambda: self.argument(0)), I32)
        self.target = target
        self.groups: Dim = 0
        self.counts: dict[Dim, None] = {}  # what the host must find small enough for int32
        self.iterations: Dim = 0  # at most, of all of a thread's loops together
        self._repeats: Dim = 1
        self._shared: list[DeviceMemref] = []
        self.size = Indices(self.code, self._resolve)
        self.expressions = _Expressions(stored, self.symbol, self.counts)
        self.thread = self.let(self._builtin("gpu.thread_id x"), WORKGROUP_SIZE - 1)

    def _builtin(self, text: str) -> Value:
        return self.code.pure(f"arith.index_castui {self.code.effect(text)} : index to i32", I32)

    def let(self, value: Value | Dim, high: int = dims.MAX_SIZE) -> Dim:
        """A symbol for a value from 0 to `high`, within the current region."""
        atom = self.symbol(high)
        self.code.known[atom] = value if isinstance(value, Value) else self.size(value)
        return atom.dim

    def split(self, number: Dim, outer: int, inner: int) -> tuple[Dim, Dim]:
        """The quotient and the remainder of a number below `outer * inner`, as symbols that know their bounds."""
        return self.let(number // inner, outer - 1), self.let(number % inner, inner - 1)

    def _resolve(self, atom: Atom) -> Value | None:
        if atom in self.expressions.indirect:
            return self.code.cast(self.value(self.expressions.indirect[atom]), I32)
        return self.argument(atom.dim) if self._local.isdisjoint(atom.symbols) else None

    def buffer(self, key: BufferKey, dtype: DType) -> DeviceMemref:
        return self.buffers.setdefault(key, DeviceMemref(self.code, f"%buffer{len(self.buffers)}", dtype))

    def shared(self, dtype: DType, length: int) -> DeviceMemref:
        """Memory that a workgroup's threads share."""
        self._shared.append(DeviceMemref(self.code, f"%shared{len(self._shared)}", dtype, length, _SHARED))
        return self._shared[-1]

    @property
    def shared_bytes(self) -> int:
        return sum((memory.length or 0) * memory.dtype.itemsize for memory in self._shared)

    def launch(self, groups: Dim, body: Callable[[Dim], None]) -> None:
        """Runs `body(number)` on that many workgroups. They are laid out in rows, with a few to spare."""
        self.groups = groups
        x, y, width = (
            self._builtin(f"hal.interface.workgroup.{name} : index") for name in ("id[0]", "id[1]", "count[0]")
        )
        group = self.let(y * width + x)
        self.when(dims.less(group, groups), lambda: body(group))

    def for_each(self, count: Dim, body: Callable[[Dim], None]) -> None:
        """Runs `body(number)` on that many threads."""

        def one_group(group: Dim) -> None:
            number = self.let(group * WORKGROUP_SIZE + self.thread)
            self.when(dims.less(number, count), lambda: body(number))

        self.counts[count] = None
        self.launch(dims.ceil_div(count, WORKGROUP_SIZE), one_group)

    def when(self, condition: Dim, body: Callable[[], None]) -> None:
        if condition != 0:
            self.code.branch(self.size.holds(condition), body)

    def loop(
        self,
        start: Dim,
        stop: Dim,
        step: Dim,
        body: Callable[..., Sequence[Value] | None],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        """`carried = body(i, *carried)` for `i` in `range(start, stop, step)`. The host knows `stop` and `step`."""
        outer, trips = self._repeats, dims.ceil_div(stop, step)
        self.counts[stop] = None
        self.iterations, self._repeats = self.iterations + outer * (trips + 1), outer * trips

        def iteration(counter: Value, *values: Value) -> Sequence[Value] | None:
            return body(self.let(counter), *values)

        results = self.code.loop(self.size(start), self.size(stop), self.size(step), iteration, carried)
        self._repeats = outer
        return results

    def is_contiguous(self, element: Callable[[Dim], Expression]) -> bool:
        """Whether neighbouring positions are neighbours in the largest tensor that their elements read."""
        position = self.symbol()
        loads = [part for part in element(position.dim).walk(set()) if part.kind is LOAD]
        largest = max(loads, key=lambda load: dims.estimate(load.payload.size), default=None)
        return largest is not None and dims.terms_of(largest.dim).get((position,)) in (1, -1)

    def element(self, tensor: Tensor, index: Sequence[Dim]) -> Value:
        return self.value(self.expressions.element(tensor, tuple(index)))

    def _place(self, memory: DeviceMemref, offset: Dim) -> Value:
        if memory.space != _SHARED:
            return self.size(offset)
        displacement = dims.terms_of(offset).get((), 0)
        return self.code.displaced(self.size(offset - displacement), displacement)

    def load_all(self, memory: DeviceMemref, offsets: Sequence[Dim]) -> list[Value]:
        """With one instruction for each run."""
        values: list[Value] = []
        for run in (offsets[at : at + RUN] for at in range(0, len(offsets), RUN)):
            if _is_run(run) and memory.dtype != BOOL and memory.dtype.itemsize <= 4:
                values += self.code.lanes_of(memory.load(self._place(memory, run[0]), RUN))
            else:
                values += [memory.load(self._place(memory, offset)) for offset in run]
        return values

    def store_all(self, memory: DeviceMemref, values: Mapping[Dim, Value]) -> None:
        """By their offsets, with one instruction for each run."""
        offsets = list(values)
        for run in (offsets[at : at + RUN] for at in range(0, len(offsets), RUN)):
            if _is_run(run):
                memory.store(self.code.vector_of([values[offset] for offset in run]), self._place(memory, run[0]))
            else:
                for offset in run:
                    memory.store(values[offset], self._place(memory, offset))

    def fetch(self, run: Sequence[Expression]) -> None:
        """Loads what four elements need, with one instruction wherever they read a run. `value` does the rest."""
        first, known = run[0], self.code.known
        if all(part in known for part in run):
            return
        alike = len(set(run)) == RUN and all(part.kind is first.kind and part not in known for part in run)
        if alike and first.kind in (LOAD, SHARED) and all(part.payload is first.payload for part in run):
            known.update(zip(run, self.load_all(self._memory(first), [part.dim for part in run]), strict=True))
        elif alike and first.kind is CHOICE and all(part.dim == first.dim for part in run):
            arms = [partial(self._fetched, arm) for arm in zip(*(part.args for part in run), strict=True)]
            known.update(zip(run, self.code.branch(self.size.holds(first.dim), *arms), strict=True))
        elif first.args and first.kind is not CHOICE and all(part.kind is first.kind for part in run):
            if (key := tuple(run)) not in known:  # parts may be shared many times over
                known[key] = True
                for operands in zip(*(part.args for part in run), strict=True):
                    self.fetch(operands)
        else:
            for part in run:
                self.value(part)

    def _fetched(self, run: Sequence[Expression]) -> list[Value]:
        self.fetch(run)
        return list(map(self.value, run))

    def _memory(self, load: Expression) -> DeviceMemref:
        memory: DeviceMemref = load.payload if load.kind is SHARED else self.buffer(load.payload, load.dtype)
        assert memory.dtype == load.dtype
        return memory

    def _emit(self, expression: Expression) -> Value:
        code, kind, dim = self.code, expression.kind, expression.dim
        if kind is LITERAL:
            return code.constant(expression.payload, expression.dtype)
        if kind is SIZE:
            return code.cast(self.size(dim), I64)
        if kind is HOST:
            return self._wide(dim)
        if kind in (LOAD, SHARED):
            return self._memory(expression).load(self.size(dim))
        if kind is CHOICE:
            first, second = expression.args
            return code.branch(self.size.holds(dim), lambda: [self.value(first)], lambda: [self.value(second)])[0]
        return self.apply(kind, expression.dtype, [self.value(arg) for arg in expression.args])

    def _wide(self, dim: Dim) -> Value:
        code = self.code
        if isinstance(dim, int):
            return code.constant(dim, I64)
        low, high = code.bitcast(self.argument(dim), "u4"), self.argument(dim // 2**32)
        return (code.cast(high, I64) << 32) | code.cast(low, I64)

    def apply(self, op: Op, dtype: DType, args: Sequence[Value]) -> Value:
        return functions.apply(self.code, self.target, op, dtype, args)

    def finish(self, node: Tensor, main: Value, index: Shape) -> Value:
        """Applies a fused node's epilogue at this index of its result."""
        extras = [self.value(self.expressions.operand(extra, index)) for extra in node.extras]
        return node.epilogue.run(main, extras, self.apply)

    def store(self, value: Value, offset: Dim) -> None:
        """Writes an element of the result."""
        self.buffer(RESULT, value.dtype).store(value, self.size(offset))

    @property
    def _bindings(self) -> list[tuple[DeviceMemref, bool]]:
        """Each with whether it is only read. Arguments past the push constants come last, in a table."""
        table = [(DeviceMemref(self.code, "%table", I32), True)] if len(self.arguments) > MOST_ARGUMENTS else []
        return [*((memory, isinstance(key, Tensor)) for key, memory in self.buffers.items()), *table]

    @property
    def layout(self) -> str:
        kinds = (f"#hal.pipeline.binding<storage_buffer{', ReadOnly' * read_only}>" for _, read_only in self._bindings)
        constants = min(len(self.arguments), MOST_ARGUMENTS)
        return f"#hal.pipeline.layout<constants = {constants}, bindings = [{', '.join(kinds)}]>"

    def text(self) -> str:
        assert len(self._bindings) <= MOST_BINDINGS
        assert self.shared_bytes <= SHARED_BYTES
        layout = f"layout({self.layout})"
        # Only matrix units and shuffles depend on it, and a Vulkan device would refuse a size that it lacks.
        subgroup = "" if self.target.is_spirv else f" subgroup_size = {self.target.subgroup_size}"
        lines = [
            "() attributes {translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline "
            f"workgroup_size = [{WORKGROUP_SIZE}, 1, 1]{subgroup}>}} {{",
            f"%unbounded = arith.constant {2**31 - 1} : index",
            *(f"{memory.name} = memref.alloc() alignment = 16 : {memory.type}" for memory in self._shared),
        ]
        for position, (memory, read_only) in enumerate(self._bindings):
            binding = f"binding({position}) alignment(16){' flags(ReadOnly)' * read_only}"
            lines.append(
                f"{memory.name} = hal.interface.binding.subspan {layout} {binding} : {memory.type}{{%unbounded}}"
            )
        for position, size in enumerate(self.arguments.values()):
            if position < MOST_ARGUMENTS:
                lines.append(f"{size} = hal.interface.constant.load {layout} ordinal({position}) : i32")
            else:
                lines.append(f"{size}_at = arith.constant {position - MOST_ARGUMENTS} : index")
                lines.append(f"{size} = memref.load %table[{size}_at] : {self._bindings[-1][0].type}")
        return "\n".join([*lines, *self.code.lines, "return }"])
