"""One element of a tensor as an expression over stored tensors. This is where views and elementwise chains fuse."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

from ortkiln.graph import dims
from ortkiln.graph.core import ELEMENTWISE, I64, VIEWS, DType, Tensor
from ortkiln.graph.dims import Atom, Dim, Shape
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.indexing import beneath_views, broadcast_index, ravel, source_index

_PARTIAL_SUMS = 4


@dataclass(frozen=True, eq=False, slots=True)
class Expression:
    """`kind` is an elementwise operator, `multiply_add`, or one of these.

    `literal` is the number `payload`, and `size` the value of `dim`. `load` is element `dim` of the stored tensor
    `payload`. `choice` is its first operand where the condition `dim` holds, else its second; the other is not read.
    """

    kind: str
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
        direct = dims.symbols_of([dim])
        return direct.union(*(self.indirect[atom].symbols for atom in direct if atom in self.indirect))

    def make(
        self, kind: str, dtype: DType, args: Sequence[Expression] = (), dim: Dim = 0, payload: Any = None
    ) -> Expression:
        symbols = self.symbols_of(dim).union(*(arg.symbols for arg in args))
        return Expression(kind, dtype, tuple(args), dim, payload, symbols)

    def operand(self, tensor: Tensor, index: Sequence[Dim]) -> Expression:
        """The element that `tensor` gives where it is broadcast."""
        return self.element(tensor, broadcast_index(index, tensor.shape))

    def element(self, tensor: Tensor, index: Shape) -> Expression:
        if (tensor, index) not in self._made:
            self._made[tensor, index] = (
                self.make("load", tensor.dtype, dim=ravel(index, tensor.shape), payload=tensor)
                if tensor in self._stored
                else self.computed(tensor, index)
            )
        return self._made[tensor, index]

    def computed(self, tensor: Tensor, index: Shape) -> Expression:
        """An element in terms of the tensor's operands, even if the tensor is stored."""
        op, dtype = tensor.op, tensor.dtype
        if tensor.size == 0:  # only in code that never runs
            return self.make("literal", dtype, payload=0)
        if tensor.is_constant and tensor.size == 1:
            return self.make("literal", dtype, payload=constant_value(tensor).flat[0])
        if op in VIEWS:
            return self.element(tensor.args[0], source_index(tensor, index))
        if op in ELEMENTWISE:
            return self.make(op, dtype, [self.operand(arg, index) for arg in tensor.args])
        if op == "iota":
            return self.make("size", I64, dim=index[0])
        if op == "dims":
            assert tensor.content is not None
            flat, size = ravel(index, tensor.shape), tensor.content.flat[0]
            for position, other in enumerate(tensor.content.flat):
                size = dims.select(dims.equal(flat, position), other, size)
            return self.make("cast", dtype, [self.make("size", I64, dim=size)])
        if op == "fold":
            return self._fold(tensor, index)
        if op == "gather":
            source = tensor.args[0]
            places = [
                self.position(part, index, size) for part, size in zip(tensor.args[1:], source.shape, strict=True)
            ]
            return self.element(source, tuple(place for place, _ in places))
        return self._pad(tensor, index) if op == "pad" else self._concat(tensor, tensor.args, index)

    def position(self, indices: Tensor, index: Shape, size: Dim) -> tuple[Dim, Expression | None]:
        """An element of a tensor of indices, clamped to `size`, and as it was if that can make a difference."""
        raw, counter = self.operand(indices, index), beneath_views(indices)
        if raw.kind == "size" and counter.op == "iota" and dims.at_most(counter.shape[0], size) == 1:
            return raw.dim, None
        last, zero = self.make("size", I64, dim=size - 1), self.make("size", I64)
        symbol = self._new_symbol()
        self.indirect[symbol] = self.make("max", I64, [self.make("min", I64, [raw, last]), zero])
        return symbol.dim, raw

    def _fold(self, tensor: Tensor, index: Shape) -> Expression:
        [x], kind, axes = tensor.args, tensor.attrs["kind"], tensor.attrs["axes"]
        places = [range(dims.static(size)) if axis in axes else [index[axis]] for axis, size in enumerate(x.shape)]
        terms = [self.element(x, place) for place in product(*places)]
        if kind == "add" and x.dtype.kind == "f" and any(term.kind == "mul" for term in terms):
            # Several short sums, as each step of one waits for the step before.
            length = max(-(-len(terms) // _PARTIAL_SUMS), 3)
            terms = [reduce(self._add_product, terms[at : at + length]) for at in range(0, len(terms), length)]
        return reduce(lambda total, term: self.make(kind, x.dtype, [total, term]), terms)

    def _add_product(self, total: Expression, term: Expression) -> Expression:
        if term.kind != "mul":  # a tap that lies in the padding
            return self.make("add", total.dtype, [total, term])
        return self.make("multiply_add", total.dtype, [*term.args, total])

    def _choice(
        self, condition: Dim, then: Callable[[], Expression], otherwise: Callable[[], Expression]
    ) -> Expression:
        if isinstance(condition, int):
            return then() if condition else otherwise()
        first = then()
        return self.make("choice", first.dtype, [first, otherwise()], condition)

    def _pad(self, tensor: Tensor, index: Shape, axis: int = 0) -> Expression:
        """A choice for each axis, since most conditions then hold for a whole vector."""
        source, fill = tensor.args
        lows = tensor.attrs["lows"]
        if axis == tensor.rank:
            return self.element(source, tuple(at - low for at, low in zip(index, lows, strict=True)))
        end = lows[axis] + source.shape[axis]
        before_end = 1 if end == tensor.shape[axis] else dims.less(index[axis], end)
        inside = dims.all_of(1 if lows[axis] == 0 else dims.at_most(lows[axis], index[axis]), before_end)
        return self._choice(inside, lambda: self._pad(tensor, index, axis + 1), lambda: self.element(fill, ()))

    def _concat(self, tensor: Tensor, parts: Sequence[Tensor], index: Shape) -> Expression:
        if len(parts) == 1:
            return self.element(parts[0], index)
        axis, half = tensor.attrs["axis"], len(parts) // 2
        size = dims.total(part.shape[axis] for part in parts[:half])
        shifted = (*index[:axis], index[axis] - size, *index[axis + 1 :])
        return self._choice(
            dims.less(index[axis], size),
            lambda: self._concat(tensor, parts[:half], index),
            lambda: self._concat(tensor, parts[half:], shifted),
        )
