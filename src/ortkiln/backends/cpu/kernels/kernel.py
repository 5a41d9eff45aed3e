"""One kernel under construction: its buffers, its size arguments, its loops, and the code for expressions."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ortkiln.backends.codegen import transcendental
from ortkiln.backends.codegen.expressions import CHOICE, LITERAL, LOAD, MULTIPLY_ADD, SIZE, Expression, Expressions
from ortkiln.backends.codegen.kernel_builder import MOST_ARGUMENTS, KernelBuilder
from ortkiln.backends.codegen.memory import POINTER, Memref
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.codegen.sizes import Sizes
from ortkiln.backends.cpu.kernels.saturation import saturating_cast
from ortkiln.backends.cpu.subroutines import BEGIN, END
from ortkiln.graph import dims, ops
from ortkiln.graph.core import BOOL, I32, I64, DType, Tensor
from ortkiln.graph.dims import Atom, Dim
from ortkiln.graph.epilogue import Epilogue
from ortkiln.graph.op import Op
from ortkiln.steps.calls import BufferKey
from ortkiln.steps.records import THREADS
from ortkiln.targets import Target

# Where a kernel finds things in its arguments, in bytes. See native/executor/kernel_abi.h.
_GROUP_COUNT, _SIZES, _BUFFERS = ("%dispatch", 12), ("%dispatch", 24), ("%dispatch", 32)
_GROUP, _SCRATCH = ("%group", 0), ("%group", 16)
# A workgroup should get about this many simple vector operations, or waking a worker for it does not pay.
_GRAIN = 4096


class CpuKernel(KernelBuilder):
    """A vector is `lanes` consecutive values of an index: its first, plus the symbol `lane`."""

    buffers: dict[BufferKey, Memref]

    def __init__(self, target: Target, stored: Container[Tensor]) -> None:
        super().__init__(Code(), I64)
        self.target, self.lanes = target, target.lanes
        self.groups: Dim = 1
        self.grains: Dim = 1  # of work
        self.mask: Value | None = None
        self.scratch_bytes = 0
        self._scratch: dict[Value, int] = {}  # the offset of each piece
        self.size = Sizes(self.code, self._resolve)
        self.expressions = Expressions(stored, self.symbol)
        self.lane = self._new_lane()

    def _new_lane(self) -> Atom:
        lane = self.symbol(self.lanes - 1)
        self.code.known[lane] = self.code.constant(range(self.lanes), I64, self.lanes)
        return lane

    @contextmanager
    def widened(self, registers: int) -> Iterator[None]:
        """Meanwhile a vector spans several registers. Their instructions alternate, which hides latencies."""
        narrow = self.lanes, self.lane
        with self.code.region():
            self.lanes *= registers
            self.lane = self._new_lane()
            yield
        self.lanes, self.lane = narrow

    @contextmanager
    def shareable(self) -> Iterator[None]:
        """What is emitted meanwhile becomes a call, if the program has more code that differs only in its numbers.

        It must leave its results in memory.
        """
        self.code.emit(f"{BEGIN}{self.code.count}")
        with self.code.region():
            yield
        self.code.emit(END)

    def pinned(self, value: Value) -> Value:
        """The same number, with its origin hidden from LLVM.

        LLVM derives a loop's addresses anew from their origins, and if there is a division among those, it does so
        inside the loop. That halves the speed of the microkernel.
        """
        return self.code.pure(f'llvm.inline_asm "", "=r,0" {value} : (i64) -> i64')

    def scratch(self, dtype: DType, length: int) -> Memref:
        """Memory that a workgroup has to itself, from whoever runs it."""
        pointer = Value(self.code, f"%scratch{len(self._scratch)}", I64, opaque=POINTER)
        self._scratch[pointer] = self.scratch_bytes
        self.scratch_bytes += -(-length * dtype.itemsize // 64) * 64
        return Memref(pointer, dtype)

    def buffer(self, key: BufferKey, dtype: DType) -> Memref:
        if key not in self.buffers:
            self.buffers[key] = Memref(Value(self.code, f"%buffer{len(self.buffers)}", I64, opaque=POINTER), dtype)
        return self.buffers[key]

    def _resolve(self, atom: Atom) -> Value | None:
        if atom in self.expressions.indirect:
            return self.value(self.expressions.indirect[atom])
        if self._local.isdisjoint(atom.symbols):
            return self.argument(atom.dim)
        if atom.kind == "div" and not self.varies(atom.dim):
            return self.pinned(self.size.function(atom))
        return None

    @contextmanager
    def bound(self, values: Mapping[Atom, Value], mask: Value | None = None) -> Iterator[None]:
        """Gives values to symbols that have none. A mask limits the lanes that are read and written."""
        outer = self.mask
        with self.code.region():
            assert self.code.known.keys().isdisjoint(values)
            self.code.known.update(values.items())
            self.mask = mask or outer
            yield
        self.mask = outer

    def share(self, count: Dim, cost: Dim, per_worker: Dim = 4) -> tuple[Value, Value]:
        """Divides `count` items of `cost` operations among workgroups, and returns this one's range.

        With several workgroups for each worker, one that starts late or is slow delays the others less.
        """
        wanted = self.grains = dims.ceil_div(count * dims.maximum(cost, 1), _GRAIN)
        # A whole number for each worker, once there are enough for all.
        even = dims.minimum(wanted // THREADS.dim, per_worker) * THREADS.dim
        self.groups = dims.minimum(count, dims.select(dims.less(wanted, THREADS.dim), wanted, even))
        code, total = self.code, self.size(count)
        group, groups = (code.convert("extui", Value(code, name, I32), I64) for name in ("%number", "%count"))
        return self.quotient(total * group, groups), self.quotient(total * (group + 1), groups)

    def quotient(self, dividend: Value, divisor: Value) -> Value:
        """Of a number that is not negative by one that is positive. It is `pinned`."""
        return self.pinned(self.code.pure(f"arith.divui {dividend}, {divisor} : i64"))

    def loop(
        self,
        symbol: Atom,
        start: Value | int,
        stop: Value | int,
        body: Callable[..., Sequence[Value] | None],
        carried: Sequence[Value] = (),
        step: int = 1,
    ) -> list[Value]:
        """`carried = body(*carried)` with `symbol` counting."""

        def iteration(counter: Value, *values: Value) -> Sequence[Value] | None:
            with self.bound({symbol: counter}):
                return body(*values)

        return self.code.loop(start, stop, step, iteration, carried)

    def vector_loop(
        self,
        symbol: Atom,
        size: Dim,
        body: Callable[..., Sequence[Value] | None],
        carried: Sequence[Value] = (),
        part: tuple[Value, Value] | None = None,
    ) -> list[Value]:
        """A loop over `size` elements, or over a part that starts at a whole vector. The last vector is masked."""
        code, lanes = self.code, self.lanes
        start, stop = part or (0, self.size(size))
        whole = stop & -lanes
        values = list(carried)
        if dims.bounds(size)[1] >= lanes:
            values = self.loop(symbol, start, whole, body, values, lanes)
        if size % lanes == 0:
            return values

        def tail() -> Sequence[Value] | None:
            with self.bound({symbol: whole}, self.first_lanes(stop - whole)):
                return body(*values)

        return code.branch(whole < stop, tail, (lambda: values) if values else None)

    def first_lanes(self, count: Value) -> Value:
        count = self.code.cast(self.code.apply(ops.MIN, count, self.lanes), I32)
        return self.code.constant(range(self.lanes), I32, self.lanes) < count

    def varies(self, dim: Dim) -> bool:
        return self.lane in self.expressions.symbols_of(dim)

    def lane_stride(self, offset: Dim) -> Dim | None:
        """How far apart the lanes' offsets are, if they are evenly spaced."""
        terms = {monomial: c for monomial, c in dims.terms_of(offset).items() if self.lane in monomial}
        stride = dims.exact_quotient(dims.from_terms(terms), self.lane.dim)
        assert stride is not None
        return None if self.varies(stride) or self.varies(offset - stride * self.lane.dim) else stride

    def irregularity(self, expressions: Sequence[Expression]) -> int:
        """A measure of the gathers and vector divisions in them; 0 if there are none."""
        seen: set[Expression] = set()
        roots = [*expressions]
        score = 0
        while roots:
            for part in roots.pop().walk(seen):
                indirect = dims.symbols_of([part.dim]) & self.expressions.indirect.keys()
                roots += [self.expressions.indirect[atom] for atom in indirect]
                score += part.kind is LOAD and self.lane_stride(part.dim) not in (0, 1)
                score += 100 * self._divides_lanes(part.dim)
        return score

    def _divides_lanes(self, dim: Dim) -> bool:
        varying = (atom for atom in dims.atoms_of(dim) if self.lane in atom.symbols)
        return any(atom.kind == "div" or any(map(self._divides_lanes, atom.args)) for atom in varying)

    def hoist(self, expression: Expression, *symbols: Atom, guarded: bool = False) -> None:
        """Computes now the parts that depend on none of the symbols. LLVM cannot, as it fears aliasing.

        Of a `guarded` expression, which may not be safe to read, that is only the arithmetic on indices.
        """
        if expression.symbols.isdisjoint(symbols) and not guarded:
            self.value(expression)
        elif (key := ("hoisted", expression, guarded)) not in self.code.known:
            self.code.known[key] = True
            indirect = self.expressions.indirect
            for atom in dims.atoms_of(expression.dim):
                if atom.symbols.isdisjoint(symbols) and atom.symbols.isdisjoint(indirect):
                    self.size(atom.dim)
            for atom in sorted(dims.symbols_of([expression.dim]) & indirect.keys()):
                self.hoist(indirect[atom], *symbols, guarded=guarded)
            for arg in expression.args:
                self.hoist(arg, *symbols, guarded=guarded or expression.kind is CHOICE)

    def vector(self, expression: Expression) -> Value:
        return self.code.spread(self.value(expression), self.lanes)

    def _emit(self, expression: Expression) -> Value:
        """A vector if the expression depends on `lane`, else a scalar."""
        kind = expression.kind
        if kind is LITERAL:
            return self.code.constant(expression.payload, expression.dtype)
        if kind is SIZE:
            return self.size(expression.dim)
        if kind is LOAD:
            return self.load(self.buffer(expression.payload, expression.dtype), expression.dim)
        if kind is CHOICE:
            return self._choose(expression)
        return self.apply(kind, expression.dtype, [self.value(arg) for arg in expression.args])

    def apply(self, op: Op, dtype: DType, args: Sequence[Value]) -> Value:
        code = self.code
        if (
            op is ops.CAST
            and self.target.architecture == "aarch64"
            and args[0].dtype.kind == "f"
            and dtype.kind in "iu"
        ):
            return saturating_cast(code, args[0], dtype)
        if op in (ops.CAST, ops.BITCAST):
            return code.cast(args[0], dtype) if op is ops.CAST else code.bitcast(args[0], dtype)
        if op in (ops.SELECT, MULTIPLY_ADD):
            return code.where(*args) if op is ops.SELECT else code.multiply_add(*args)
        if op.is_transcendental or (op is ops.REM and dtype.kind == "f"):
            return transcendental.apply(code, op, args)
        if op in (ops.FLOOR, ops.CEIL) and self.target.cpu == "x86-64":  # LLVM would call a C library
            x = args[0] if op is ops.FLOOR else -args[0]
            nearest = code.apply(ops.ROUND, x)
            floor = code.where(nearest > x, nearest - 1, nearest)
            return floor if op is ops.FLOOR else -floor
        return code.apply(op, *args)

    def finish(self, epilogue: Epilogue, main: Value, extras: Sequence[Expression]) -> Value:
        return self.code.spread(epilogue.run(main, [self.value(extra) for extra in extras], self.apply), main.lanes)

    def load(self, memory: Memref, offset: Dim) -> Value:
        stride = self.lane_stride(offset)
        if stride == 0:
            return memory.load(self.size(offset))
        if stride is None:
            return memory.gather(0, self.size(offset), self.mask)
        base = self.size(offset - stride * self.lane.dim)
        if stride == 1:
            return memory.load(base, self.lanes, self.mask)
        steps = self.size(stride * self.lane.dim)
        low, high = dims.bounds(stride * self.lane.dim)
        return memory.gather(base, self.code.cast(steps, I32) if max(-low, high) < 2**28 else steps, self.mask)

    def store(self, memory: Memref, offset: Dim, value: Value) -> None:
        """To one element, or to consecutive ones."""
        if self.varies(offset):
            memory.store(self.code.spread(value, self.lanes), self.size(offset - self.lane.dim), self.mask)
        else:
            memory.store(value, self.size(offset))

    def _choose(self, expression: Expression) -> Value:
        code, lanes = self.code, self.lanes if self.lane in expression.symbols else 0
        condition = self.size.holds(expression.dim)

        def arm(operand: Expression, mask: Value | None = None) -> Callable[[], list[Value]]:
            def emit() -> list[Value]:
                with self.bound({}, mask):
                    return [code.spread(self.value(operand), lanes)]

            return emit

        def masked(operand: Expression, wanted: Value) -> Value:
            if operand.kind is LITERAL:
                return self.value(operand)
            # A scalar load ignores the mask, so it must not happen unless some lane wants it.
            mask = wanted & self.mask if self.mask else wanted
            return code.branch(code.any(mask), arm(operand, mask), lambda: [code.constant(0, operand.dtype, lanes)])[0]

        first, second = expression.args
        if not condition.lanes:
            return code.branch(condition, arm(first), arm(second))[0]
        return code.where(condition, masked(first, condition), masked(second, ~condition))

    def combine(self, kind: Op, a: Value, b: Any) -> Value:
        """A step of a reduction."""
        if a.dtype.kind == "f" and kind in (ops.MIN, ops.MAX):
            a, b = b, a  # The first operand is tested for NaN, which the running result should not wait for.
        return self.code.apply({ops.MIN: ops.AND, ops.MAX: ops.OR}[kind] if a.dtype == BOOL else kind, a, b)

    def fold_lanes(self, kind: Op, vector: Value) -> Value:
        code = self.code
        while vector.lanes > 1:
            half = vector.lanes // 2
            halves = [code.shuffle(vector, vector, range(start, start + half)) for start in (0, half)]
            vector = self.combine(kind, *halves)
        scalar = Value(code, "", vector.dtype)
        return code.pure(f"vector.extract {vector}[0] : {scalar.type} from {vector.type}", vector.dtype)

    @property
    def layout(self) -> str:
        count = len(self.buffers) + (len(self.arguments) > MOST_ARGUMENTS)
        bindings = ", ".join(["#hal.pipeline.binding<storage_buffer>"] * count)
        constants = 2 * min(len(self.arguments), MOST_ARGUMENTS)
        return f"#hal.pipeline.layout<constants = {constants}, bindings = [{bindings}]>"

    def text(self) -> str:
        lines = [f"(%environment: {POINTER}, %dispatch: {POINTER}, %group: {POINTER}) -> i32 {{"]

        def point(name: object, base: str, offset: int) -> None:
            lines.append(f"{name} = llvm.getelementptr {base}[{offset}] : ({POINTER}) -> {POINTER}, i8")

        def read(name: object, base: str, offset: int, type_: str = POINTER) -> None:
            point(f"{name}_at", base, offset)
            lines.append(f'{name} = "llvm.load"({name}_at) <{{alignment = 4 : i64}}> : ({POINTER}) -> {type_}')

        read("%number", *_GROUP, "i32")
        read("%count", *_GROUP_COUNT, "i32")
        read("%buffers", *_BUFFERS)
        read("%sizes", *_SIZES)
        read("%scratch", *_SCRATCH)
        for pointer, offset in self._scratch.items():
            point(pointer, "%scratch", offset)
        for position, memory in enumerate(self.buffers.values()):
            read(memory.pointer, "%buffers", 8 * position)
        if len(self.arguments) > MOST_ARGUMENTS:
            read("%table", "%buffers", 8 * len(self.buffers))
        for position, size in enumerate(self.arguments.values()):
            beyond = position - MOST_ARGUMENTS
            read(size, *(("%sizes", 8 * position) if beyond < 0 else ("%table", 8 * beyond)), "i64")
        return "\n".join([*lines, *self.code.lines, "%ok = arith.constant 0 : i32", "llvm.return %ok : i32 }"])
