"""MLIR for one thread of a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ortkiln.backends.codegen.arithmetic import instruction
from ortkiln.backends.codegen.mlir import Code, Scalar, Value, names_of, type_text
from ortkiln.backends.codegen.sizes import Sizes
from ortkiln.graph import dims, ops
from ortkiln.graph.core import BOOL, I32
from ortkiln.graph.dims import Atom
from ortkiln.graph.op import Op

_ROUNDED = frozenset({ops.ADD, ops.SUB, ops.MUL, ops.DIV})


class ThreadCode(Code):
    """Its values are scalars, and its indices int32.

    Shader compilers treat floats as real numbers: they cancel `(x + c) - c`, merge products into sums and take
    `x == x` for true. So the operands of float arithmetic pass through an integer operation that they cannot foresee.
    """

    def __init__(self, zero: Callable[[], Value]) -> None:
        """`zero` gives an int32 0 that is known only at run time."""
        super().__init__()
        self._zero = zero
        self._literals: set[str] = set()

    def constant(self, number: Any, dtype: DTypeLike = I32, lanes: int = 0) -> Value:
        value = super().constant(number, dtype, lanes)
        if value.dtype.kind == "f" and not np.isfinite(number):  # fast math takes it for impossible
            return self.hidden(value)
        if number != 0:  # a zero invites rewrites that lose a NaN or a sign
            self._literals.add(value.name)
        return value

    def index(self, value: Value | int) -> Value:
        if not isinstance(value, Value):
            return super().index(value)
        return (
            value if value.opaque else self.pure(f"arith.index_castui {value} : {value.type} to index", opaque="index")
        )

    def displaced(self, base: Value, displacement: int) -> Value:
        """An index. Added in int32, where it may wrap, the displacement could not become part of an instruction."""
        wide = self.pure(f"arith.index_cast {base} : i32 to index", opaque="index")
        return self.pure(f"arith.addi {wide}, {self.index(displacement)} : index", opaque="index")

    def hidden(self, x: Value, op: Op = ops.XOR) -> Value:
        """`x`, by way of `op` with the zero."""
        bits = self.bitcast(x, f"i{x.dtype.itemsize}") if x.dtype.kind == "f" else x
        return self.bitcast(self.apply(op, bits, self.cast(self._zero(), bits.dtype)), x.dtype)

    def _unless_literal(self, x: Value, op: Op = ops.XOR) -> Value:
        return x if x.name in self._literals else self.hidden(x, op)

    def apply(self, op: Op, *operands: Scalar) -> Value:
        args = self.unify(operands)
        if args[0].dtype == BOOL and op in (ops.MIN, ops.MAX):
            return instruction(self, ops.AND if op is ops.MIN else ops.OR, *args)
        if op is ops.REM and args[0].dtype.kind == "i":  # IREE's SPIR-V gives that of the least integer the wrong sign
            return self.where(self.equal(args[1], 0), 0, args[0] - self.apply(ops.DIV, *operands) * args[1])
        if args[0].dtype.kind != "f":
            return super().apply(op, *operands)
        if op in _ROUNDED:
            # The two hide in different ways, or `x - x` would still be 0. A literal divisor would become a factor.
            hide = self.hidden if op is ops.DIV else self._unless_literal
            return instruction(self, op, self._unless_literal(args[0]), hide(args[1], ops.ADD))
        if op is ops.EQUAL and args[0].name == args[1].name:  # a test for NaN, which fast math may negate wrongly
            bits = np.dtype(f"i{args[0].dtype.itemsize}")
            infinity = int(np.array(np.inf, args[0].dtype).view(bits))
            return (self.bitcast(args[0], bits) & np.iinfo(bits).max) <= infinity
        if op.is_comparison:
            return instruction(self, op, self.hidden(args[0]), args[1])
        return super().apply(op, *args)

    def multiply_add(self, a: Scalar, b: Scalar, c: Scalar) -> Value:
        a, b, c = self.unify([a, b, c])
        return self.add_product(a, b, self._unless_literal(c))

    def add_product(self, a: Value, b: Value, total: Value) -> Value:
        """A step of a sum, which a compiler may rearrange."""
        if total.dtype.kind != "f":
            return a * b + total
        return self.pure(f"math.fma {a}, {b}, {total} : {total.type}", total.dtype)

    def combine(self, kind: Op, total: Value, term: Value) -> Value:
        """A step of a reduction, which a compiler may rearrange."""
        return instruction(self, kind, total, term) if kind in _ROUNDED else self.apply(kind, total, term)

    def loop(
        self,
        start: Value | int,
        stop: Value | int,
        step: Value | int,
        body: Callable[..., Sequence[Value] | None],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        def iteration(counter: Value, *values: Value) -> list[Value]:
            return [counter + step, *(body(counter, *values) or ())]

        return self.repeat(lambda counter, *_: counter < stop, iteration, [self.spread(start, 0, I32), *carried])[1:]

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] | None = None,
    ) -> list[Value]:
        """The arms end in different instructions.

        IREE merges arms that differ only in their operands, and its SPIR-V then takes one arm's operands for both.
        """
        if otherwise is None:
            return super().branch(condition, then)

        def marked(results: Sequence[Value] | None, op: Op) -> list[Value]:
            assert results
            return [self.hidden(results[0], op), *results[1:]]

        return super().branch(condition, lambda: marked(then(), ops.OR), lambda: marked(otherwise(), ops.XOR))

    def vector_of(self, values: Sequence[Value]) -> Value:
        dtype, lanes = values[0].dtype, len(values)
        return self.pure(f"vector.from_elements {names_of(values)} : {type_text(dtype, lanes)}", dtype, lanes)

    def lanes_of(self, vector: Value) -> list[Value]:
        types = f"{type_text(vector.dtype)} from {vector.type}"
        return [self.pure(f"vector.extract {vector}[{at}] : {types}", vector.dtype) for at in range(vector.lanes)]

    def exchange(self, x: Value, distance: int, lanes: int) -> Value:
        """`x` of the lane whose number differs by the bit `distance`. All of a subgroup's `lanes` must take part."""
        operands, name = f"{x}, {self.constant(distance)}, {self.constant(lanes)}", self.fresh_name()
        self.emit(f"{name}, {name}_valid = gpu.shuffle xor {operands} : {x.type}")
        return Value(self, name, x.dtype)

    def barrier(self) -> None:
        """Waits for the whole workgroup, and for what it has written to shared memory."""
        self.emit("gpu.barrier memfence [#gpu.address_space<workgroup>]")


class Indices(Sizes):
    """Evaluates `Dim`s as int32. Sums and products may wrap on the way, as long as what they give fits."""

    def function(self, atom: Atom) -> Value:
        code = self._code
        if atom.kind != "div":
            return code.cast(super().function(atom), I32)
        a, b = self(atom.args[0]), self(dims.maximum(atom.args[1], 1))
        # The complement of a negative number is not negative, and complementing its quotient rounds down.
        sign = None if dims.bounds(atom.args[0])[0] >= 0 else a >> 31
        unsigned = (code.bitcast(x, np.uint32) for x in (a ^ sign if sign else a, b))
        quotient = code.bitcast(instruction(code, ops.DIV, *unsigned), I32)
        return quotient ^ sign if sign else quotient
