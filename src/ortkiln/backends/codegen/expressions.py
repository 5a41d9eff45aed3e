"""One element of a tensor as an expression over stored tensors. This is where views and elementwise chains fuse."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

from ortkiln.graph import dims, ops
from ortkiln.graph.core import I64, DType, Tensor
from ortkiln.graph.dims import Atom, Dim, Poly, Shape
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.indexing import beneath_views, broadcast_index, ravel, source_index
from ortkiln.graph.op import Op, OpKind

_PARTIAL_SUMS = 4

# What only expressions have.
LITERAL = Op("literal", OpKind.LEAF)  # the number `payload`
SIZE = Op("size", OpKind.LEAF)  # the value of `dim`
LOAD = Op("load", OpKind.LEAF)  # element `dim` of the stored tensor `payload`
# The first operand where the condition `dim` holds, else the second. The other is not read.
CHOICE = Op("choice", OpKind.MOVE)
MULTIPLY_ADD = Op("multiply_add", OpKind.FLOAT)


@dataclass(eq=False, slots=True)
class Expression:
    """`kind` is an elementwise operator, or one of those above."""

    kind: Op
    dtype: DType
    args: tuple[Expression, ...]
    dim: Dim
    payload: Any
    symbols: frozenset[Atom]  # all that it depends on

    def walk(self, seen: set[Expression]) -> Iterator[Expression]:
        if self not in seen:
            seen.add(self)
            yield self
            for arg in self.args:
                yield from arg.walk(seen)


class Expressions:
    def __init__(self, stored: Container[Tensor], new_symbol: Callable[[], Atom]) -> None:
        self._stored, self._new_symbol = stored, new_symbol
        self._made: dict[tuple[Tensor, Shape], Expression] = {}
        self.indirect: dict[Atom, Expression] = {}  # symbols that stand for an index read from data

    def symbols_of(self, dim: Dim) -> frozenset[Atom]:
        direct = dim.symbols if isinstance(dim, Poly) else frozenset()
        if direct.isdisjoint(self.indirect):
            return direct
        return direct.union(*(self.indirect[atom].symbols for atom in direct if atom in self.indirect))

    def make(
        self, kind: Op, dtype: DType, args: Sequence[Expression] = (), dim: Dim = 0, payload: Any = None
    ) -> Expression:
        symbols = self.symbols_of(dim).union(*[arg.symbols for arg in args])
        return Expression(kind, dtype, tuple(args), dim, payload, symbols)

    def operand(self, tensor: Tensor, index: Sequence[Dim]) -> Expression:
        """The element that `tensor` gives where it is broadcast."""
        return self.element(tensor, broadcast_index(index, tensor.shape))

    def element(self, tensor: Tensor, index: Shape) -> Expression:
        if (made := self._made.get((tensor, index))) is None:
            made = self._made[tensor, index] = (
                self.make(LOAD, tensor.dtype, dim=ravel(index, tensor.shape), payload=tensor)
                if tensor in self._stored
                else self.computed(tensor, index)
            )
        return made

    def computed(self, tensor: Tensor, index: Shape) -> Expression:
        """An element in terms of the tensor's operands, even if the tensor is stored."""
        op, dtype = tensor.op, tensor.dtype
        if tensor.size == 0:  # only in code that never runs
            return self.make(LITERAL, dtype, payload=0)
        if tensor.is_literal:
            return self.make(LITERAL, dtype, payload=constant_value(tensor).flat[0])
        if op.is_view:
            return self.element(tensor.args[0], source_index(tensor, index))
        if op.is_elementwise:
            return self.make(op, dtype, [self.operand(arg, index) for arg in tensor.args])
        if op is ops.IOTA:
            return self.make(SIZE, I64, dim=index[0])
        if op is ops.DIMS:
            assert tensor.content is not None
            flat, size = ravel(index, tensor.shape), tensor.content.flat[0]
            for position, other in enumerate(tensor.content.flat):
                size = dims.select(dims.equal(flat, position), other, size)
            return self.make(ops.CAST, dtype, [self.make(SIZE, I64, dim=size)])
        if op is ops.FOLD:
            return self._fold(tensor, index)
        if op is ops.GATHER:
            source = tensor.args[0]
            places = [
                self.position(part, index, size) for part, size in zip(tensor.args[1:], source.shape, strict=True)
            ]
            return self.element(source, tuple(place for place, _ in places))
        return self._pad(tensor, index) if op is ops.PAD else self._concat(tensor, tensor.args, index)

    def position(self, indices: Tensor, index: Shape, size: Dim) -> tuple[Dim, Expression | None]:
        """An element of a tensor of indices, clamped to `size`, and as it was if that can make a difference."""
        raw, counter = self.operand(indices, index), beneath_views(indices)
        if raw.kind is SIZE and counter.op is ops.IOTA and dims.at_most(counter.shape[0], size) == 1:
            return raw.dim, None
        last, zero = self.make(SIZE, I64, dim=size - 1), self.make(SIZE, I64)
        symbol = self._new_symbol()
        self.indirect[symbol] = self.make(ops.MAX, I64, [self.make(ops.MIN, I64, [raw, last]), zero])
        return symbol.dim, raw

    def _fold(self, tensor: Tensor, index: Shape) -> Expression:
        [x], (kind, axes, _) = tensor.args, tensor.get(ops.ReduceAttrs)
        places = [range(dims.static(size)) if axis in axes else [index[axis]] for axis, size in enumerate(x.shape)]
        terms = [self.element(x, place) for place in product(*places)]
        if kind is ops.ADD and x.dtype.kind == "f" and any(term.kind is ops.MUL for term in terms):
            # Several short sums, as each step of one waits for the step before.
            length = max(-(-len(terms) // _PARTIAL_SUMS), 3)
            terms = [reduce(self._add_product, terms[at : at + length]) for at in range(0, len(terms), length)]
        return reduce(lambda total, term: self.make(kind, x.dtype, [total, term]), terms)

    def _add_product(self, total: Expression, term: Expression) -> Expression:
        if term.kind is not ops.MUL:  # a tap that lies in the padding
            return self.make(ops.ADD, total.dtype, [total, term])
        return self.make(MULTIPLY_ADD, total.dtype, [*term.args, total])

    def _choice(
        self, condition: Dim, then: Callable[[], Expression], otherwise: Callable[[], Expression]
    ) -> Expression:
        if isinstance(condition, int):
            return then() if condition else otherwise()
        first = then()
        return self.make(CHOICE, first.dtype, [first, otherwise()], condition)

    def _pad(self, tensor: Tensor, index: Shape, axis: int = 0) -> Expression:
        """A choice for each axis, since most conditions then hold for a whole vector."""
        source, fill = tensor.args
        lows = tensor.get(ops.PadAttrs).lows
        if axis == tensor.rank:
            return self.element(source, tuple(at - low for at, low in zip(index, lows, strict=True)))
        end = lows[axis] + source.shape[axis]
        before_end = 1 if end == tensor.shape[axis] else dims.less(index[axis], end)
        inside = dims.all_of(1 if lows[axis] == 0 else dims.at_most(lows[axis], index[axis]), before_end)
        return self._choice(inside, lambda: self._pad(tensor, index, axis + 1), lambda: self.element(fill, ()))

    def _concat(self, tensor: Tensor, parts: Sequence[Tensor], index: Shape) -> Expression:
        if len(parts) == 1:
            return self.element(parts[0], index)
        axis, half = tensor.get(ops.ConcatAttrs).axis, len(parts) // 2
        size = dims.total(part.shape[axis] for part in parts[:half])
        shifted = (*index[:axis], index[axis] - size, *index[axis + 1 :])
        return self._choice(
            dims.less(index[axis], size),
            lambda: self._concat(tensor, parts[:half], index),
            lambda: self._concat(tensor, parts[half:], shifted),
        )
