"""Writes MLIR text. It owns every name and literal, so nothing from a model can become code."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ortkiln.backends.codegen import arithmetic
from ortkiln.graph import dims, ops
from ortkiln.graph.core import BOOL, I64, DType
from ortkiln.graph.op import Op


@cache
def type_text(dtype: DType, lanes: int = 0) -> str:
    element = "i1" if dtype == BOOL else f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return f"vector<{lanes}x{element}>" if lanes else element


def object_attribute(code: bytes, suffix: str) -> str:
    """An object file by its contents, so that the compiler opens no path of a model's choosing."""
    data = f'dense<"0x{code.hex()}"> : vector<{len(code)}xi8>'
    return f'#hal.executable.object<{{path = "kernel{suffix}", data = {data}}}>'


def _binary(op: Op, *, swap: bool = False) -> Callable[[Value, Scalar], Value]:
    return lambda self, other: self.code.apply(op, *((other, self) if swap else (self, other)))


class Value:
    """A scalar or a vector in a register. Python's operators mean what the core operators do."""

    __slots__ = ("code", "dtype", "lanes", "literal", "name", "opaque", "type")

    def __init__(self, code: Code, name: str, dtype: DType, lanes: int = 0, opaque: str = "") -> None:
        """`lanes` is 0 for a scalar. `opaque` is the type, if it is no number."""
        self.code, self.name, self.dtype, self.lanes, self.opaque = code, name, dtype, lanes, opaque
        self.literal: Any = None  # the number, if it is known and the same in all lanes
        self.type = code.types[name] = opaque or type_text(dtype, lanes)

    def __str__(self) -> str:
        return self.name

    __add__, __radd__ = _binary(ops.ADD), _binary(ops.ADD, swap=True)
    __sub__, __rsub__ = _binary(ops.SUB), _binary(ops.SUB, swap=True)
    __mul__, __rmul__ = _binary(ops.MUL), _binary(ops.MUL, swap=True)
    __truediv__, __rtruediv__ = _binary(ops.DIV), _binary(ops.DIV, swap=True)
    __and__, __or__, __xor__ = _binary(ops.AND), _binary(ops.OR), _binary(ops.XOR)
    __lshift__, __rshift__ = _binary(ops.SHL), _binary(ops.SHR)
    __lt__, __gt__ = _binary(ops.LESS), _binary(ops.LESS, swap=True)
    __le__, __ge__ = _binary(ops.AT_MOST), _binary(ops.AT_MOST, swap=True)

    def __neg__(self) -> Value:
        return self.code.apply(ops.NEG, self)

    def __invert__(self) -> Value:
        return self.code.apply(ops.NOT, self)

    def __abs__(self) -> Value:
        return self.code.apply(ops.ABS, self)


Scalar: TypeAlias = Value | int | float


class Code:
    """The body of one function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.known: dict[Hashable, Any] = {}  # what the enclosing regions have computed
        self.types: dict[str, str] = {}  # of its values, by name
        self.count = 0  # of the names so far

    def fresh_name(self) -> str:
        self.count += 1
        return f"%v{self.count}"

    def emit(self, text: str) -> None:
        self.lines.append(text)

    def effect(self, text: str, dtype: DType = I64, lanes: int = 0, opaque: str = "") -> Value:
        """An operation that must run each time that it is written, such as a load."""
        self.lines.append(f"{(name := self.fresh_name())} = {text}")
        return Value(self, name, dtype, lanes, opaque)

    def pure(self, text: str, dtype: DType = I64, lanes: int = 0, opaque: str = "") -> Value:
        """An operation whose result can be reused."""
        key = text, dtype
        value: Value | None = self.known.get(key)
        if value is None:
            value = self.known[key] = self.effect(text, dtype, lanes, opaque)
        return value

    def constant(self, number: Any, dtype: DTypeLike = I64, lanes: int = 0) -> Value:
        """A literal. For a vector, `number` is one for all lanes or a sequence."""
        dtype = np.dtype(dtype)
        if type(number) is int and dtype is I64 and not lanes and dims.INT64_MIN <= number <= dims.INT64_MAX:
            value = self.pure(f"arith.constant {number} : i64")  # most are such
            value.literal = number
            return value
        if not isinstance(number, int | float) and np.ndim(number):
            text, number = f"[{', '.join(_literal(item, dtype) for item in number)}]", None
        else:
            text = _literal(number, dtype)
        text = f"dense<{text}>" if lanes else text
        suffix = "" if dtype == BOOL and not lanes else f" : {type_text(dtype, lanes)}"
        value = self.pure(f"arith.constant {text}{suffix}", dtype, lanes)
        value.literal = number
        return value

    def spread(self, value: Scalar, lanes: int, dtype: DType = I64) -> Value:
        """`value` in every lane. A Python number gets type `dtype`."""
        if not isinstance(value, Value):
            return self.constant(value, dtype, lanes)
        if value.lanes == lanes:
            return value
        if value.literal is not None:
            return self.constant(value.literal, value.dtype, lanes)
        text = f"vector.broadcast {value} : {value.type} to {type_text(value.dtype, lanes)}"
        return self.pure(text, value.dtype, lanes)

    def unify(self, operands: Sequence[Scalar], lanes: int = 0) -> list[Value]:
        dtype = I64
        for operand in reversed(operands):
            if isinstance(operand, Value):
                dtype, lanes = operand.dtype, operand.lanes if operand.lanes > lanes else lanes
        return [x if isinstance(x, Value) and x.lanes == lanes else self.spread(x, lanes, dtype) for x in operands]

    def apply(self, op: Op, *operands: Scalar) -> Value:
        """A core elementwise operator that is not transcendental. Scalars and Python numbers adapt."""
        return arithmetic.apply(self, op, operands)

    def where(self, condition: Value, a: Scalar, b: Scalar) -> Value:
        a, b = self.unify([a, b], condition.lanes)
        types = f"{condition.type}, {a.type}" if condition.lanes else a.type
        return self.pure(f"arith.select {condition}, {a}, {b} : {types}", a.dtype, a.lanes)

    def equal(self, a: Scalar, b: Scalar) -> Value:
        return self.apply(ops.EQUAL, a, b)

    def multiply_add(self, a: Scalar, b: Scalar, c: Scalar) -> Value:
        """`a * b + c` in floats, rounded once where the processor has such an instruction and twice elsewhere."""
        a, b, c = self.unify([a, b, c])
        return self.pure(
            f"llvm.intr.fmuladd({a.name}, {b.name}, {c.name}) : ({a.type}, {a.type}, {a.type}) -> {a.type}",
            a.dtype,
            a.lanes,
        )

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        return value if value.dtype is dtype else arithmetic.cast(self, value, np.dtype(dtype))

    def convert(self, op: str, value: Value, dtype: DTypeLike) -> Value:
        """One of `arith`'s conversions, such as `fptosi`, with no check of the range."""
        dtype = np.dtype(dtype)
        target = type_text(dtype, value.lanes)
        if target == value.type:
            return Value(self, value.name, dtype, value.lanes)
        return self.pure(f"arith.{op} {value} : {value.type} to {target}", dtype, value.lanes)

    def bitcast(self, value: Value, dtype: DTypeLike) -> Value:
        return self.convert("bitcast", value, dtype)

    def shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        """The chosen lanes of two vectors, numbered on from `a` to `b`."""
        return self.pure(f"vector.shuffle {a}, {b} {list(lanes)} : {a.type}, {b.type}", a.dtype, len(lanes))

    def index(self, value: Value | int) -> Value:
        """An int64 as MLIR's `index`."""
        text = (
            f"arith.index_cast {value} : i64 to index"
            if isinstance(value, Value)
            else f"arith.constant {value} : index"
        )
        return self.pure(text, opaque="index")

    def any(self, condition: Value) -> Value:
        if not condition.lanes:
            return condition
        return self.pure(f"vector.reduction <or>, {condition} : {condition.type} into i1", BOOL)

    @contextmanager
    def region(self) -> Iterator[None]:
        """What becomes known meanwhile is forgotten afterwards. Nothing that was known may be replaced."""
        before = len(self.known)
        yield
        while len(self.known) > before:
            self.known.popitem()

    def _structured(self, line: int, head: str, like: Sequence[Value]) -> list[Value]:
        """Fills in the first line of an operation with regions, once the types of its results are known."""
        results = self._like(like)
        self.lines[line] = f"{names_of(results)} = {head}" if results else head
        return results

    def _like(self, values: Sequence[Value]) -> list[Value]:
        return [Value(self, self.fresh_name(), value.dtype, value.lanes, value.opaque) for value in values]

    def _yield(self, values: Sequence[Value] | None, op: str = "scf.yield") -> None:
        self.emit(f"{op} {names_of(values)} : {types_of(values)} }}" if values else f"{op} }}")

    def loop(
        self,
        start: Value | int,
        stop: Value | int,
        step: Value | int,
        body: Callable[..., Sequence[Value] | None],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        """`carried = body(i, *carried)` for `i` in `range(start, stop, step)`."""
        start, stop, step = self.unify([start, stop, step])
        counter, inner = Value(self, self.fresh_name(), I64), self._like(carried)
        head = f"scf.for {counter} = {start} to {stop} step {step}"
        if carried:
            head += f" iter_args({_assignments(inner, carried)}) -> ({types_of(carried)})"
        self.emit("")
        line = len(self.lines) - 1
        with self.region():
            self._yield(body(counter, *inner))
        return self._structured(line, head + " : i64 {", carried)

    def repeat(
        self, condition: Callable[..., Value], body: Callable[..., Sequence[Value]], carried: Sequence[Value]
    ) -> list[Value]:
        """`while condition(*carried): carried = body(*carried)`."""
        before, after = self._like(carried), self._like(carried)
        self.emit("")
        line = len(self.lines) - 1
        with self.region():
            self._yield(before, f"scf.condition({condition(*before)})")
        self.emit(f"do {{ ^bb0({', '.join(f'{value}: {value.type}' for value in after)}):")
        with self.region():
            self._yield(body(*after))
        head = f"scf.while ({_assignments(before, carried)}) : ({types_of(carried)}) -> ({types_of(carried)}) {{"
        return self._structured(line, head, carried)

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] | None = None,
    ) -> list[Value]:
        """The results of whichever function a scalar condition picks."""
        self.emit("")
        line = len(self.lines) - 1
        with self.region():
            self._yield(results := then())
        if otherwise:
            self.emit("else {")
            with self.region():
                self._yield(otherwise())
        return self._structured(line, f"scf.if {condition} -> ({types_of(results or ())}) {{", results or ())


def names_of(values: Sequence[Value]) -> str:
    return ", ".join([value.name for value in values])


def types_of(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)


def _assignments(names: Sequence[Value], values: Sequence[Value]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in zip(names, values, strict=True))


def _literal(number: Any, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype.kind == "f":  # by its bits, so that nothing is rounded and NaN needs no spelling
        return f"0x{int(np.asarray(number, dtype).view(f'u{dtype.itemsize}')):0{2 * dtype.itemsize}X}"
    half = 2 ** (8 * dtype.itemsize - 1)
    return str((int(number) + half) % (2 * half) - half)
