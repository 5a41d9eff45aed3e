"""The bookkeeping beneath the graph builder: blocks, common subexpressions, symbols and run-time checks."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ortkiln.graph import dims, ops
from ortkiln.graph.core import BOOL, I64, MAX_RANK, Block, Declined, DType, Failure, Tensor, require
from ortkiln.graph.dims import Atom, Dim, Poly, Shape
from ortkiln.graph.epilogue import NO_EPILOGUE, Epilogue
from ortkiln.graph.evaluate import constant_value, evaluate
from ortkiln.graph.folding import SMALL, fold_sizes, has_static_attributes, is_small, known_sizes, object_array
from ortkiln.graph.op import Op
from ortkiln.graph.ops import SizeCheck

if TYPE_CHECKING:
    from ortkiln.graph.builder import Graph


class Recorder:
    def __init__(self, *, optimistic: bool = True) -> None:
        self.optimistic = optimistic  # whether `assume` may assume
        self.example: dict[Atom, int] = {}  # the input sizes of the run that a general program is made for
        self.origin = ""
        self.main = self.block = Block()
        self.input_symbols: list[Atom] = []
        self.failures: list[Failure] = []
        self.equalities: list[tuple[Dim, Dim]] = []  # those that every run must satisfy
        self.checks_sizes = True  # off while rewriting, which makes no tensor much larger
        self._seen: dict[Hashable, Tensor | None] = {}  # what the enclosing blocks have made or checked, in order
        self._constants: dict[Hashable, Tensor] = {}
        self._symbol_count = 0
        self._early: set[Atom] = set()  # the input symbols again, for look-up

    def new_symbol(self, low: int = 0, high: int = dims.MAX_SIZE) -> Atom:
        self._symbol_count += 1
        return dims.symbol(f"s{self._symbol_count:06}", low, high)  # names sort by age

    def input_size(self, low: int = 0, high: int = dims.MAX_SIZE) -> Dim:
        """A new size that the caller gives with each run."""
        self.input_symbols.append(self.new_symbol(low, high))
        self._early.add(self.input_symbols[-1])
        return self.input_symbols[-1].dim

    def is_early(self, *sizes: Dim) -> bool:
        """Whether these follow from the inputs' shapes, and so are known before the program runs."""
        return dims.symbols_of(sizes) <= self._early

    def leaf(self, op: Op, shape: Sequence[Dim], dtype: DType, content: Any = None) -> Tensor:
        require(len(shape) <= MAX_RANK, f"a tensor has rank {len(shape)}; the limit is {MAX_RANK}")
        return Tensor(cast("Graph", self), op, (), None, tuple(shape), dtype, self.origin, op is ops.CONSTANT, content)

    def input(self, shape: Sequence[Dim], dtype: DType) -> Tensor:
        self.main.parameters.append(self.leaf(ops.INPUT, shape, dtype))
        return self.main.parameters[-1]

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A NumPy value as a tensor. A large array is not copied."""
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype)
        if array.size > SMALL:
            return self.leaf(ops.CONSTANT, array.shape, array.dtype, array)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.leaf(ops.CONSTANT, array.shape, array.dtype, array)
        return self._constants[key]

    def from_sizes(self, sizes: Dim | Sequence[Dim]) -> Tensor:
        """An int64 scalar or vector that holds symbolic sizes."""
        if isinstance(sizes, int | Poly):
            return self._from_content(object_array([sizes], ()), I64)
        return self._from_content(object_array(sizes, (len(sizes),)), I64)

    def _from_content(self, content: Any, dtype: DType) -> Tensor:
        if not any(isinstance(item, Poly) for item in content.flat):
            wrapped = [int(item) % 2**64 for item in content.flat]
            return self.constant(np.array(wrapped, np.uint64).reshape(content.shape).astype(dtype))
        key = (ops.DIMS, dtype, content.shape, *content.flat)
        found = self._seen.get(key)
        if found is None:
            found = self._seen[key] = self.leaf(ops.DIMS, content.shape, dtype, content)
            self.block.nodes.append(found)
        return found

    def node(
        self,
        op: Op,
        args: Sequence[Tensor],
        shape: Sequence[Dim],
        dtype: DType,
        attrs: Hashable = None,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> Tensor:
        """Adds a node, unless it folds or exists already. It checks nothing about the operands."""
        shape = tuple(shape)
        assert type(attrs) is op.attrs, f"{op} takes {op.attrs.__name__}"
        key = op, tuple(args), attrs, epilogue, shape, dtype
        if (found := self._seen.get(key)) is not None:
            return found
        constant = op.meaning is not None and all(arg.is_constant for arg in args)
        constant = constant and all(isinstance(dim, int) for dim in shape) and has_static_attributes(attrs)
        # An iota stays visible as one, because an index that is an iota makes a gather contiguous.
        keeps_iota = op is ops.IOTA or (op is ops.RESHAPE and args[0].op is ops.IOTA)
        if constant and not keeps_iota and is_small(shape) and all(is_small(arg.shape) for arg in args):
            return self.constant(evaluate(op, [constant_value(arg) for arg in args], attrs, shape, dtype))
        if (content := fold_sizes(op, args, attrs, shape, dtype, self._wrap)) is not None:
            return self._from_content(content, dtype)
        if self.checks_sizes:
            self._check_fit(shape)
        tensor = self.leaf(op, shape, dtype)
        tensor.args, tensor.attrs, tensor.epilogue, tensor.is_constant = tuple(args), attrs, epilogue, constant
        self._seen[key] = tensor
        self.block.nodes.append(tensor)
        return tensor

    def like(self, node: Tensor, args: Sequence[Tensor], attrs: Hashable = None) -> Tensor:
        """The same node with other operands, and perhaps other attributes."""
        return self.node(node.op, args, node.shape, node.dtype, attrs or node.attrs, node.epilogue)

    def _wrap(self, value: Dim, bits: int) -> Dim:
        """What an integer holds of `value`. Overflow is rare, and only plain polynomials cancel."""
        value, wrapped = dims.congruent(value, bits), dims.wrap(value, bits)
        if wrapped == value or not self.checks_sizes:
            return wrapped
        # The guard makes the main block's early checks and notices overflow. The others are made in plain int64.
        is_early, half = self.is_early(value), 2 ** (bits - 1)
        fits = dims.within(value, -half, half - 1) if is_early or bits < 64 else dims.cannot_overflow(value)
        if not dims.estimate(fits):  # such as a hash
            return wrapped
        with self.inside(self.main) if is_early and self.block is not self.main else nullcontext():
            return value if self.assume(fits) else wrapped

    def keep(self, tensor: Tensor) -> Tensor:
        """Appends a node to the current block, or returns its equal if there is one."""
        if tensor.op is not ops.DIMS:
            key = tensor.op, tensor.args, tensor.attrs, tensor.epilogue, tensor.shape, tensor.dtype
            if (found := self._seen.get(key)) is not None:
                return found
            self._seen[key] = tensor
        self.block.nodes.append(tensor)
        return tensor

    def _check_fit(self, shape: Shape) -> None:
        if shape not in self._seen:
            self._seen[shape] = None
            # The guard makes the main block's early checks, and only it notices overflow.
            is_guarded = self.block is self.main and self.is_early(*shape)
            fits = dims.at_most(dims.product(shape), dims.MAX_SIZE) if is_guarded else dims.fits(shape)
            self.check(fits, "a tensor of shape {} is too large", shape)

    def effect(self, op: Op, args: Sequence[Tensor], attrs: Hashable) -> Tensor:
        assert op.is_effect
        return self.node(op, args, (), BOOL, attrs)

    def check(self, condition: Dim, message: str, *values: Dim | Shape, assumed: bool = False) -> None:
        """Makes a run fail, naming the node, unless `condition` holds. `message` has a `{}` for each value."""
        if condition == 0:
            raise Declined(message.format(*(describe(value) for value in values)))
        if condition != 1 and (ops.CHECK, condition) not in self._seen:
            self._seen[ops.CHECK, condition] = None
            self.failures.append(Failure(self.origin, message, values, assumed))
            self.effect(ops.CHECK, (), SizeCheck(condition, len(self.failures) - 1))

    def assume(self, condition: Dim) -> bool:
        """Whether the rule may go on as if `condition` held. Use it only for what nearly always holds.

        A run for which it does not hold is repeated by a program that was built with the answer False.
        """
        if isinstance(condition, int) or not self.optimistic:
            return condition == 1
        self.check(condition, "an assumption about sizes does not hold", assumed=True)
        return True

    def settle(self, condition: Dim, *, usually: bool) -> bool:
        """Decides an early condition that a rank depends on. Even a general program serves only runs that agree."""
        known = dims.substitute(condition, self.example)
        holds = bool(known) if isinstance(known, int) else usually
        condition = condition if holds else 1 - condition
        # A general program's guard must tell. The optimistic one also serves the runs that never come this way.
        with nullcontext() if self.optimistic or self.block is self.main else self.inside(self.main):
            self.check(condition, "a rank is not the one that the program is for", assumed=True)
        if self.optimistic and (atom := dims.as_atom(condition)) and atom.kind == "equal":
            self.same_size(atom.args[0], atom.args[1])
        return holds

    def assume_or_check(self, usual: Dim, needed: Dim, message: str, *values: Dim | Shape) -> bool:
        """Assumes `usual`, or else checks `needed`, which follows from it.

        What only the program can test is checked first, or a second program would be compiled just to refuse a run.
        """
        if self.checks_early(usual) and self.assume(usual):
            return True
        self.check(needed, message, *values)
        return self.assume(usual)

    def checks_early(self, condition: Dim) -> bool:
        """Whether a check of it would be made before the program starts."""
        return isinstance(condition, int) or (self.block is self.main and self.is_early(condition))

    def same_size(self, a: Dim, b: Dim, message: str = "sizes {} and {} must be equal") -> Dim:
        """Checks that two sizes are equal, and returns the simpler."""
        if a == b:
            return a
        self.check(dims.equal(a, b), message, a, b)
        if self.block is self.main:
            self.equalities.append((a, b))
        return min(a, b, key=_complexity)

    def verify(self, wrong: Tensor, message: str) -> None:
        """Makes a run fail, naming the node, if any element of a bool tensor is true. The run goes on until then."""
        assert wrong.dtype == BOOL
        if (known := known_sizes(wrong)) is not None:
            self.check(1 - dims.any_of(*known.flat), message)
        elif wrong.is_constant:
            require(not constant_value(wrong).any(), message)
        elif (ops.VERIFY, wrong) not in self._seen:
            self._seen[ops.VERIFY, wrong] = None
            self.failures.append(Failure(self.origin, message))
            self.effect(ops.VERIFY, [wrong], ops.VerifyAttrs(len(self.failures) - 1))

    def sizes(self, tensor: Tensor, low: int = dims.INT64_MIN, high: int = dims.INT64_MAX) -> list[Dim]:
        """The elements of a small integer or bool tensor, flat, for use in shapes.

        Where they come from data, the program waits for them. `low` and `high` must hold by construction.
        """
        assert tensor.dtype.kind in "iub"
        if tensor.is_constant:
            return [int(item) for item in constant_value(tensor).flat]
        if (known := known_sizes(tensor)) is not None:
            return list(known.flat)
        require(is_small(tensor.shape), f"it takes sizes from a tensor of shape {describe(tensor.shape)}")
        found = self._seen.get((ops.READ, tensor))
        if found is None:
            low, high = (0, 1) if tensor.dtype == BOOL else (low, high)
            symbols = tuple(self.new_symbol(low, high) for _ in range(dims.static(tensor.size)))
            wide = tensor if tensor.dtype == I64 else self.node(ops.CAST, [tensor], tensor.shape, I64)
            found = self._seen[ops.READ, tensor] = self.effect(ops.READ, [wide], ops.ReadAttrs(symbols))
        return [atom.dim for atom in found.get(ops.ReadAttrs).symbols]

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Nodes go to `block` meanwhile, and are not reused outside it."""
        outer, mark = self.block, len(self._seen)
        self.block = block
        try:
            yield block
        finally:
            self.block = outer
            self.forget(mark)

    def forget(self, kept: int = 0) -> None:
        """Stops reusing all but the first nodes made, as before they are reordered or dropped."""
        while len(self._seen) > kept:
            self._seen.popitem()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Undoes what was added meanwhile if an exception passes."""
        marks = len(self.block.nodes), len(self.equalities), len(self._seen)
        try:
            yield
        except Exception:
            del self.block.nodes[marks[0] :], self.equalities[marks[1] :]
            self.forget(marks[2])
            raise


def _complexity(dim: Dim) -> tuple[int, int, str]:
    atoms = list(dims.atoms_of(dim))
    return sum(atom.kind != "symbol" for atom in atoms), len(atoms), repr(dim)


def describe(value: Dim | Shape) -> str:
    """A size or a shape for a message, with a question mark for what is not known."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(describe, value))}]"
    return str(value) if isinstance(value, int) else "?"
