"""A graph's nodes and blocks. The operators are declared in `ops.py` and `fused.py`."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np

from ortkiln.graph import ops
from ortkiln.graph.dims import Dim, Shape, product
from ortkiln.graph.epilogue import NO_EPILOGUE, Epilogue
from ortkiln.graph.op import Op
from ortkiln.graph.source import Array

if TYPE_CHECKING:
    from ortkiln.graph.builder import Graph

DType: TypeAlias = np.dtype[Any]
BOOL, I8, U8, I32, I64, F16, F32, F64 = map(np.dtype, ("?", "i1", "u1", "i4", "i8", "f2", "f4", "f8"))

MAX_RANK = 16

Attrs = TypeVar("Attrs")


class Declined(Exception):
    """We will not run this node. The message says what was found and what is needed."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """A node: an operator and its result. Python's operators build elementwise nodes; `==` is identity."""

    graph: Graph
    op: Op
    args: tuple[Tensor, ...]
    attrs: Hashable  # of the type that `op` declares; see `get`
    shape: Shape
    dtype: DType
    origin: str  # the label of the ONNX node that it came from
    is_constant: bool  # derived from constants alone, with a static shape
    content: Array | None = None
    epilogue: Epilogue = NO_EPILOGUE

    __array_ufunc__ = None  # so that `numpy_scalar * tensor` reaches __rmul__

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_literal(self) -> bool:
        """Whether it is a constant of one element, which kernels hold in their code."""
        return self.is_constant and self.size == 1

    @property
    def bodies(self) -> tuple[Block, ...]:
        flow = self.attrs
        return flow.bodies if self.op.is_effect and isinstance(flow, (ops.BranchFlow, ops.LoopFlow)) else ()

    @property
    def extras(self) -> tuple[Tensor, ...]:
        """The epilogue's other operands, which broadcast against the value that it works on."""
        return () if self.op.main_operands is None else self.args[self.op.main_operands :]

    def get(self, kind: type[Attrs]) -> Attrs:
        """The attributes, as the type that the operator declares."""
        assert isinstance(self.attrs, kind), f"{self} has no {kind.__name__}"
        return self.attrs

    def __repr__(self) -> str:
        return f"{self.op}:{self.dtype}{list(self.shape)}"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value; compare it with None")

    def __add__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.ADD, self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.ADD, other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.SUB, self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.SUB, other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.MUL, self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.MUL, other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.DIV, other, self)

    def __and__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.AND, self, other)

    def __or__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.OR, self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.XOR, self, other)

    def __lshift__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.SHL, self, other)

    def __rshift__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.SHR, self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.LESS, self, other)

    def __le__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.AT_MOST, self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.LESS, other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return self.graph.apply(ops.AT_MOST, other, self)

    def __neg__(self) -> Tensor:
        return self.graph.apply(ops.NEG, self)

    def __invert__(self) -> Tensor:
        return self.graph.apply(ops.NOT, self)

    def __abs__(self) -> Tensor:
        return self.graph.apply(ops.ABS, self)


Operand: TypeAlias = Tensor | Dim | float


@dataclass(frozen=True)
class Failure:
    """What to tell the user when a run stops. `message` has a `{}` for each of `values`."""

    origin: str
    message: str
    values: tuple[Dim | Shape, ...] = ()
    assumed: bool = False  # the inputs may be valid; a program without this assumption will tell


@dataclass(eq=False)
class Block:
    """Nodes in an order in which they can run. They may use those of enclosing blocks. Constants are not listed."""

    parameters: list[Tensor] = field(default_factory=list)
    nodes: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)

    def walk(self) -> Iterator[Tensor]:
        """Every node, a body's before the node that owns it."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()
            yield node

    def blocks(self) -> Iterator[Block]:
        yield self
        for node in self.walk():
            yield from node.bodies


class Limits(Protocol):
    """What a back end cannot do. A node that needs any of it is declined."""

    def holds(self, dtype: DType) -> bool:
        """Whether its device has this type."""

    def refusal(self, node: Tensor) -> str | None:
        """Why it cannot run this core or fused operator, if it cannot. Constant expressions are never asked."""
