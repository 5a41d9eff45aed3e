"""The core operators: what ONNX operators decompose into, and what a back end implements.

Attributes are part of the key under which equal nodes are merged, so they must be hashable. Stored code has the names
of the operators with a `meaning`, and of their attributes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ortkiln.graph import dims, meanings
from ortkiln.graph.dims import Atom, Dim, Shape
from ortkiln.graph.op import Op, OpKind
from ortkiln.targets import Dot

if TYPE_CHECKING:
    from ortkiln.graph.core import Block, DType, Tensor

INPUT = Op("input", OpKind.LEAF)
PARAMETER = Op("parameter", OpKind.LEAF)  # of a loop's body
CONSTANT = Op("constant", OpKind.LEAF)  # the node's `content`
DIMS = Op("dims", OpKind.INDEXED, cost=0)  # likewise, but symbolic sizes
IOTA = Op("iota", OpKind.INDEXED, meaning=lambda shape: np.arange(shape[0]), cost=0)  # int64

# Integers wrap. Their `DIV` rounds towards zero, `REM` has the dividend's sign, and a zero divisor counts as 1.
ADD = Op("add", OpKind.ARITHMETIC, meaning=np.add)
SUB = Op("sub", OpKind.ARITHMETIC, meaning=np.subtract)
MUL = Op("mul", OpKind.ARITHMETIC, meaning=np.multiply)
DIV = Op("div", OpKind.ARITHMETIC, meaning=meanings.divide)
REM = Op("rem", OpKind.ARITHMETIC, meaning=np.fmod)
NEG = Op("neg", OpKind.ARITHMETIC, meaning=np.negative)
ABS = Op("abs", OpKind.ARITHMETIC, meaning=np.abs)
MIN = Op("min", OpKind.ORDER, meaning=np.minimum)  # Both pass NaN on.
MAX = Op("max", OpKind.ORDER, meaning=np.maximum)
EQUAL = Op("equal", OpKind.COMPARISON, meaning=np.equal)
LESS = Op("less", OpKind.COMPARISON, meaning=np.less)
AT_MOST = Op("at_most", OpKind.COMPARISON, meaning=np.less_equal)
AND = Op("and", OpKind.BITWISE, meaning=np.bitwise_and)
OR = Op("or", OpKind.BITWISE, meaning=np.bitwise_or)
XOR = Op("xor", OpKind.BITWISE, meaning=np.bitwise_xor)
NOT = Op("not", OpKind.BITWISE, meaning=np.invert)
SHL = Op("shl", OpKind.BITWISE, meaning=np.left_shift)  # A shift past the width shifts everything out.
SHR = Op("shr", OpKind.BITWISE, meaning=np.right_shift)
SQRT = Op("sqrt", OpKind.FLOAT, meaning=np.sqrt)
FLOOR = Op("floor", OpKind.FLOAT, meaning=np.floor)
CEIL = Op("ceil", OpKind.FLOAT, meaning=np.ceil)
ROUND = Op("round", OpKind.FLOAT, meaning=np.rint)  # to even
EXP = Op("exp", OpKind.TRANSCENDENTAL, meaning=np.exp)
EXPM1 = Op("expm1", OpKind.TRANSCENDENTAL, meaning=np.expm1)
LOG = Op("log", OpKind.TRANSCENDENTAL, meaning=np.log)
LOG1P = Op("log1p", OpKind.TRANSCENDENTAL, meaning=np.log1p)
ERF = Op("erf", OpKind.TRANSCENDENTAL, meaning=np.vectorize(math.erf, otypes=[np.float64]))
SIGMOID = Op("sigmoid", OpKind.TRANSCENDENTAL, meaning=lambda x: 1 / (1 + np.exp(-x)))
POW = Op("pow", OpKind.TRANSCENDENTAL, meaning=np.power)
SIN = Op("sin", OpKind.TRANSCENDENTAL, meaning=np.sin)
COS = Op("cos", OpKind.TRANSCENDENTAL, meaning=np.cos)
TAN = Op("tan", OpKind.TRANSCENDENTAL, meaning=np.tan)
ASIN = Op("asin", OpKind.TRANSCENDENTAL, meaning=np.arcsin)
ACOS = Op("acos", OpKind.TRANSCENDENTAL, meaning=np.arccos)
ATAN = Op("atan", OpKind.TRANSCENDENTAL, meaning=np.arctan)
SINH = Op("sinh", OpKind.TRANSCENDENTAL, meaning=np.sinh)
COSH = Op("cosh", OpKind.TRANSCENDENTAL, meaning=np.cosh)
TANH = Op("tanh", OpKind.TRANSCENDENTAL, meaning=np.tanh)
ASINH = Op("asinh", OpKind.TRANSCENDENTAL, meaning=np.arcsinh)
ACOSH = Op("acosh", OpKind.TRANSCENDENTAL, meaning=np.arccosh)
ATANH = Op("atanh", OpKind.TRANSCENDENTAL, meaning=np.arctanh)
SELECT = Op("select", OpKind.MOVE, meaning=np.where)
CAST = Op("cast", OpKind.MOVE, meaning=meanings.cast)  # The meanings of these two take the result's type too.
BITCAST = Op("bitcast", OpKind.MOVE, meaning=lambda x, dtype: x.view(dtype))


class TransposeAttrs(NamedTuple):
    perm: tuple[int, ...]


class SliceAttrs(NamedTuple):
    """`out[i] = x[start + i * step]`"""

    starts: Shape
    steps: Shape
    whole: bool = False  # only the sizes are spelled anew


class WindowAttrs(NamedTuple):
    """`out[i, k] = x[i * step + k * dilation]`. The `k` axes come last."""

    axes: tuple[int, ...]
    steps: Shape
    dilations: tuple[int, ...]


class PadAttrs(NamedTuple):
    """The second operand is the filling."""

    lows: Shape


class ConcatAttrs(NamedTuple):
    axis: int


RESHAPE = Op("reshape", OpKind.VIEW, meaning=lambda shape, x: x.reshape(shape))
TRANSPOSE = Op("transpose", OpKind.VIEW, TransposeAttrs, meaning=lambda shape, x, perm: x.transpose(perm))
# It keeps the rank. Each size is the operand's, or that is 1, perhaps only at run time.
BROADCAST = Op("broadcast", OpKind.VIEW, meaning=lambda shape, x: np.broadcast_to(x, shape))
SLICE = Op("slice", OpKind.VIEW, SliceAttrs, meaning=meanings.strided_slice)
WINDOW = Op("window", OpKind.VIEW, WindowAttrs, meaning=meanings.window)
PAD = Op("pad", OpKind.INDEXED, PadAttrs, meaning=meanings.pad)
CONCAT = Op("concat", OpKind.INDEXED, ConcatAttrs, meaning=lambda shape, *parts, axis: np.concatenate(parts, axis))
GATHER = Op("gather", OpKind.INDEXED, meaning=meanings.gather)  # `out[i] = x[a[i], b[i]...]`, with clamped indices


class ScatterAttrs(NamedTuple):
    """`out[a[i], b[i]...]` takes in `updates[i]`, in order. Indices out of range are dropped."""

    kind: Op | None  # None replaces
    update: bool = False  # `x` is an input with zeros for what is unused; in that input's memory they may be left out


class ReduceAttrs(NamedTuple):
    """The axes stay, with size 1."""

    kind: Op  # ADD, MUL, MIN or MAX
    axes: tuple[int, ...]
    parts: Dim = 1  # a back end may ask for several partial results, as `[parts, results]`


class ScanAttrs(NamedTuple):
    """Inclusive, forwards."""

    kind: Op
    axis: int


class SortAttrs(NamedTuple):
    """The first indices of a stable sort of the last axis. NaN is greatest."""

    descending: bool


class ContractAttrs(NamedTuple):
    """`[batch..., rows..., depth...] x [batch..., depth..., n]`, by their numbers of axes. uint8 x int8 is int32."""

    batch: int
    depth: int
    dot: Dot = Dot.FLOAT  # what a CPU multiplies with
    precision: str = "exact"  # what a GPU does


def contraction_products(node: Tensor) -> tuple[Dim, Dim]:
    left = node.args[0]
    depth = dims.product(left.shape[left.rank - node.get(ContractAttrs).depth :])
    return depth, 2 * node.size * depth


SCATTER = Op("scatter", OpKind.KERNEL, ScatterAttrs, meaning=meanings.scatter)
REDUCE = Op("reduce", OpKind.KERNEL, ReduceAttrs, meaning=meanings.reduce)
# A `REDUCE` of few elements, which a back end has chosen to spell out. It is too dear to compute twice.
FOLD = Op("fold", OpKind.INDEXED, ReduceAttrs, cost=100)
SCAN = Op("scan", OpKind.KERNEL, ScanAttrs, meaning=meanings.scan)
ARGSORT = Op("argsort", OpKind.KERNEL, SortAttrs, meaning=meanings.argsort)
CONTRACT = Op("contract", OpKind.KERNEL, ContractAttrs, meaning=meanings.contract, products=contraction_products)


class ReadAttrs(NamedTuple):
    """Gives the elements of a small tensor to the shape arithmetic."""

    symbols: tuple[Atom, ...]


class SizeCheck(NamedTuple):
    """Stops the program unless a condition on sizes holds."""

    condition: Dim
    failure: int  # a position in `Graph.failures`


class VerifyAttrs(NamedTuple):
    """Makes the run fail in the end if any element is true."""

    failure: int


class VaryingSize(NamedTuple):
    """An axis of a result of control flow whose size is known only afterwards, as `outer`."""

    position: int
    axis: int
    outer: Atom
    inner: Atom | None = None  # its size at the start of an iteration


@dataclass(frozen=True)
class BranchFlow:
    condition: Dim
    bodies: tuple[Block, Block]  # then, else
    varying: tuple[VaryingSize, ...]


@dataclass(frozen=True)
class LoopFlow:
    """The node's operands start the carried values. The body's further results are stacked."""

    trips: Dim
    enter: Dim  # whether the first iteration runs
    proceed: Dim  # evaluated after an iteration: whether the next runs
    index: Atom
    count: Atom  # how many iterations ran
    bodies: tuple[Block]
    varying: tuple[VaryingSize, ...]


@dataclass(frozen=True)
class ExternCall:
    """A user's precompiled kernel. Its parameters are the node's operands, then the outputs, then the constants."""

    name: str  # an identifier of C
    code: bytes = field(repr=False)  # the object file that defines it
    digest: bytes  # stands for `code` in the keys of caches
    outputs: tuple[tuple[Shape, DType], ...]
    constants: tuple[Dim, ...]  # within int32
    workgroup_count: tuple[Dim, Dim, Dim]  # from 0 and within int32, as is their product
    workgroup_size: tuple[int, ...]


class ResultAttrs(NamedTuple):
    """One of the results of `IF`, `LOOP` or `EXTERN`."""

    position: int


READ = Op("read", OpKind.EFFECT, ReadAttrs)
CHECK = Op("check", OpKind.EFFECT, SizeCheck)
VERIFY = Op("verify", OpKind.EFFECT, VerifyAttrs)
IF = Op("if", OpKind.EFFECT, BranchFlow)
LOOP = Op("loop", OpKind.EFFECT, LoopFlow)
EXTERN = Op("extern", OpKind.EFFECT, ExternCall)
RESULT = Op("result", OpKind.KERNEL, ResultAttrs)

BY_NAME = {op.name: op for op in list(globals().values()) if isinstance(op, Op)}
