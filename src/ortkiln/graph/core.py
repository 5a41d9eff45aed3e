"""The core operators: what ONNX operators decompose into, and what a back end implements.

| Operators | Attributes | Meaning |
|---|---|---|
| `input`, `parameter` | | An argument of the program, or of a loop's body |
| `constant`, `dims` | | The array `content`, of numbers or of symbolic sizes |
| `iota` | | 0, 1, 2... as int64 |
| `ELEMENTWISE` | | Operands broadcast where a size is statically 1, aligned at their last axes |
| `reshape` | | The same elements in row-major order |
| `transpose` | `perm` | |
| `broadcast` | | Same rank; each size is the operand's, or that is 1, perhaps only at run time |
| `slice` | `starts`, `steps`, `whole` | `out[i] = x[start + i * step]`; if `whole`, only the sizes are spelled anew |
| `window` | `axes`, `steps`, `dilations` | `out[i, k] = x[i * step + k * dilation]`; the `k` axes come last |
| `pad` | `lows` | Filled with the second operand |
| `concat` | `axis` | |
| `gather` | | `out[i] = x[a[i], b[i]...]`, an index tensor per axis; indices are clamped |
| `scatter` | `kind` | `out[a[i], b[i]...]` takes in `updates[i]`, in order; indices out of range are dropped |
| | `update` | `x` is an input with zeros for what is unused; in that input's memory, the zeros may be left out |
| `reduce` | `kind`, `axes` | The axes stay, with size 1 |
| `fold` | `kind`, `axes` | A `reduce` of few elements, which a back end has chosen to spell out |
| `scan` | `kind`, `axis` | Inclusive, forwards |
| `argsort` | `descending` | The first indices of a stable sort of the last axis; NaN is greatest |
| `contract` | `batch`, `depth` | `[batch..., rows..., depth...] x [batch..., depth..., n]`; uint8 x int8 is int32 |
| `read` | `symbols` | Gives the elements of a small tensor to the shape arithmetic |
| `check` | `check` | Stops the program unless a condition on sizes holds |
| `verify` | `failure` | Makes the run fail in the end if any element is true |
| `if`, `loop`, `result` | `flow`; `position` | Control flow, and one of its results |
| `extern` | `call` | A precompiled kernel, with results as control flow has them: see `extern.py` |

The fused operators are in `fused.py`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from ortkiln.graph.dims import Atom, Dim, Shape, product
from ortkiln.graph.source import Array

if TYPE_CHECKING:
    from ortkiln.graph.builder import Graph

DType: TypeAlias = np.dtype[Any]
BOOL, I8, U8, I32, I64, F16, F32, F64 = map(np.dtype, ("?", "i1", "u1", "i4", "i8", "f2", "f4", "f8"))

TRANSCENDENTAL = frozenset(
    {"exp", "expm1", "log", "log1p", "erf", "pow"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
)
FLOAT_ONLY = TRANSCENDENTAL | {"sqrt", "floor", "ceil", "round"}  # `round` is to even
BITWISE = frozenset({"and", "or", "xor", "not", "shl", "shr"})  # a shift past the width shifts everything out
COMPARISONS = frozenset({"equal", "less", "at_most"})
# Integers wrap. Their `div` rounds towards zero, `rem` has the dividend's sign, and a zero divisor counts as 1.
# `min` and `max` pass NaN on. float16 is only stored, moved and cast.
ARITHMETIC = frozenset({"add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max"})
ELEMENTWISE = FLOAT_ONLY | BITWISE | COMPARISONS | ARITHMETIC | {"select", "cast", "bitcast"}
VIEWS = frozenset({"reshape", "transpose", "broadcast", "slice", "window"})
# An element of these can be computed by itself, wherever it is needed.
FUSIBLE = VIEWS | ELEMENTWISE | {"iota", "dims", "pad", "concat", "gather", "fold"}
EFFECTS = frozenset({"read", "check", "verify", "if", "loop", "extern"})

MAX_RANK = 16


class Declined(Exception):
    """We will not run this node. The message says what was found and what is needed."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """An operator and its result. Python's operators build elementwise nodes; `==` is identity."""

    graph: Graph
    op: str
    args: tuple[Tensor, ...]
    attrs: Mapping[str, Any]
    shape: Shape
    dtype: DType
    origin: str  # the label of the ONNX node that it came from
    is_constant: bool  # derived from constants alone, with a static shape
    content: Array | None = None

    __array_ufunc__ = None  # so that `numpy_scalar * tensor` reaches __rmul__

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def bodies(self) -> tuple[Block, ...]:
        flow: Branch | Loop | None = self.attrs.get("flow")
        return flow.bodies if flow else ()

    def __repr__(self) -> str:
        return f"{self.op}:{self.dtype}{list(self.shape)}"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value; compare it with None")

    def __add__(self, other: Operand) -> Tensor:
        return self.graph.apply("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return self.graph.apply("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return self.graph.apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self.graph.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self.graph.apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return self.graph.apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.graph.apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.graph.apply("div", other, self)

    def __and__(self, other: Operand) -> Tensor:
        return self.graph.apply("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return self.graph.apply("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return self.graph.apply("xor", self, other)

    def __lshift__(self, other: Operand) -> Tensor:
        return self.graph.apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Tensor:
        return self.graph.apply("shr", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return self.graph.apply("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return self.graph.apply("at_most", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return self.graph.apply("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return self.graph.apply("at_most", other, self)

    def __neg__(self) -> Tensor:
        return self.graph.apply("neg", self)

    def __invert__(self) -> Tensor:
        return self.graph.apply("not", self)

    def __abs__(self) -> Tensor:
        return self.graph.apply("abs", self)


Operand: TypeAlias = Tensor | Dim | float


@dataclass(frozen=True)
class Failure:
    """What to tell the user when a run stops. `message` has a `{}` for each of `values`."""

    origin: str
    message: str
    values: tuple[Dim | Shape, ...] = ()
    assumed: bool = False  # the inputs may be valid; a program without this assumption will tell


@dataclass(frozen=True)
class Check:
    condition: Dim
    failure: int  # a position in `Graph.failures`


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


@dataclass(frozen=True)
class VaryingSize:
    """An axis of a result of control flow whose size is known only afterwards, as `outer`."""

    position: int
    axis: int
    outer: Atom
    inner: Atom | None = None  # its size at the start of an iteration


@dataclass(frozen=True)
class Branch:
    condition: Dim
    bodies: tuple[Block, Block]  # then, else
    varying: tuple[VaryingSize, ...]


@dataclass(frozen=True)
class Loop:
    """The node's operands start the carried values. The body's further results are stacked."""

    trips: Dim
    enter: Dim  # whether the first iteration runs
    proceed: Dim  # evaluated after an iteration: whether the next runs
    index: Atom
    count: Atom  # how many iterations ran
    bodies: tuple[Block]
    varying: tuple[VaryingSize, ...]


def identity_of(kind: str, dtype: DType) -> Any:
    """The value that a reduction of this kind gives for no elements."""
    if kind in ("add", "mul"):
        return dtype.type(kind == "mul")
    if dtype.kind == "f":
        return dtype.type(np.inf if kind == "min" else -np.inf)
    if dtype == BOOL:
        return np.bool_(kind == "min")
    return dtype.type(np.iinfo(dtype).max if kind == "min" else np.iinfo(dtype).min)


class Limits(Protocol):
    """What a back end cannot do. A node that needs any of it is declined."""

    def holds(self, dtype: DType) -> bool:
        """Whether its device has this type."""

    def refusal(self, node: Tensor) -> str | None:
        """Why it cannot run this core or fused operator, if it cannot. Constant expressions are never asked."""
