"""Symbolic integers: sizes, offsets and conditions.

A `Dim` is an int, or a polynomial over atoms in a canonical form, so `==` tells whether two are provably equal.
A condition is a `Dim` that is 0 or 1. `//` and `%` round down; by zero they give some value and never fail.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Self, TypeAlias

MAX_SIZE = 2**47  # no tensor has more elements; this leaves room for byte offsets in 64 bits
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

_remembered = lru_cache(4096)  # a model's layers ask the same questions again and again


class Atom(str):
    """A symbol, or a function of dims that is no polynomial. Its value lies in `low..high`.

    It is its own name, since Python hashes and compares text many times faster than objects with methods for that.
    """

    __slots__ = ("args", "dim", "high", "kind", "low", "symbols", "typical")

    def __new__(cls, kind: str, args: tuple[Dim, ...], low: int, high: int, name: str = "") -> Self:
        # A digest keeps deep expressions small, and orders atoms alike in every process.
        return super().__new__(cls, name or "~" + hashlib.blake2b(f"{kind}{args}".encode(), digest_size=12).hexdigest())

    def __init__(self, kind: str, args: tuple[Dim, ...], low: int, high: int, name: str = "") -> None:
        self.kind, self.args, self.low, self.high = kind, args, low, high
        self.symbols: frozenset[Atom] = frozenset([self]) if name else symbols_of(args)
        self.typical: int | None = min(max(128, low), high) if name else None  # `estimate` fills in the others
        self.dim = Poly({(self,): 1})

    __repr__ = str.__str__


Monomial: TypeAlias = tuple[Atom, ...]


class Poly:
    """A polynomial that is not constant."""

    __slots__ = ("_bounds", "_symbols", "key", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items())) if len(terms) > 1 else dict(terms)
        self.key = "+".join(["*".join((str(c), *m)) for m, c in self.terms.items()])
        self._bounds: tuple[int, int] | None = None
        self._symbols: frozenset[Atom] | None = None

    @property
    def symbols(self) -> frozenset[Atom]:
        if self._symbols is None:
            self._symbols = frozenset().union(*[atom.symbols for monomial in self.terms for atom in monomial])
        return self._symbols

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.key == other.key

    def __repr__(self) -> str:
        return self.key

    def __bool__(self) -> bool:
        raise TypeError("a symbolic size has no truth value; compare it with == or use dims.select")

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int and not other:
            return self
        return self._plus(other) if isinstance(other, _DIM_TYPES) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int and other == 1:
            return self
        return self._times(other) if isinstance(other, _DIM_TYPES) else NotImplemented

    @_remembered
    def _plus(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return from_terms(terms)

    @_remembered
    def _times(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return from_terms({m: c * other for m, c in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Poly) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * floor_div(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * floor_div(other, self)


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]
_DIM_TYPES = (int, Poly)


def symbol(name: str, low: int = 0, high: int = MAX_SIZE) -> Atom:
    """The limits become part of the name, so that equal spellings always mean the same."""
    return Atom("symbol", (), low, high, name if (low, high) == (0, MAX_SIZE) else f"{name}[{low},{high}]")


def terms_of(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Poly) else {(): dim}


def from_terms(terms: Mapping[Monomial, int]) -> Dim:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Poly(kept) if any(kept) else kept.get((), 0)


def atoms_of(dim: Dim) -> Iterator[Atom]:
    return (atom for monomial in terms_of(dim) for atom in monomial)


def as_atom(dim: Dim) -> Atom | None:
    """The atom that `dim` consists of, if it is nothing more."""
    if isinstance(dim, Poly) and len(dim.terms) == 1:
        [(monomial, coefficient)] = dim.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def symbols_of(dims: Iterable[Dim]) -> frozenset[Atom]:
    return frozenset().union(*[dim.symbols for dim in dims if isinstance(dim, Poly)])


def inside_out(dims: Iterable[Dim], is_done: Callable[[Atom], bool]) -> Iterator[Atom]:
    """The atoms in `dims` that are not done, each after its arguments. The caller must do each before the next.

    Sizes nest as deeply as a model has layers, which is too deep for recursion.
    """
    pending = [atom for dim in dims for atom in atoms_of(dim)][::-1]
    while pending:
        if is_done(pending[-1]):
            pending.pop()
        elif missing := [atom for arg in pending[-1].args for atom in atoms_of(arg) if not is_done(atom)]:
            pending += missing
        else:
            yield pending.pop()


def product(dims: Iterable[Dim]) -> Dim:
    return _product(tuple(dims))


@_remembered
def _product(dims: Shape) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    terms: dict[Monomial, int] = {}
    for dim in dims:
        for monomial, coefficient in terms_of(dim).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


def strides(shape: Sequence[Dim]) -> Shape:
    """Row-major strides, in elements."""
    return _strides(tuple(shape))


@_remembered
def _strides(shape: Shape) -> Shape:
    result: list[Dim] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        result[axis - 1] = result[axis] * shape[axis]
    return tuple(result)


def bounds(dim: Dim) -> tuple[int, int]:
    """The least and the greatest value that `dim` may have."""
    if isinstance(dim, int):
        return dim, dim
    if dim._bounds is None:
        low = high = 0
        for monomial, coefficient in dim.terms.items():
            least = most = coefficient
            for atom in monomial:
                corners = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        dim._bounds = low, high
    return dim._bounds


def is_nonnegative(dim: Dim, depth: int = 2) -> bool:
    """Whether `dim` is provably at least 0, by its bounds and by cases over the minima and maxima in it."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    for monomial, coefficient in terms_of(dim).items():
        if len(monomial) == 1 and (atom := monomial[0]).kind in ("min", "max"):
            cases = (is_nonnegative(dim + coefficient * (arg - atom.dim), depth - 1) for arg in atom.args)
            if (any if (atom.kind == "max") == (coefficient > 0) else all)(cases):
                return True
    return False


def _function(kind: str, args: Iterable[Dim], low: int, high: int) -> Dim:
    return low if low == high else Atom(kind, tuple(args), low, high).dim


def _divide_monomial(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, if `b` divides `a` as a polynomial."""
    if b == 0:
        return None

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return max(terms_of(dim).items(), key=lambda term: (len(term[0]), term[0]))

    divisor, scale = leading(b)
    quotient: Dim = 0
    while a != 0:
        monomial, coefficient = leading(a)
        rest = _divide_monomial(monomial, divisor)
        if rest is None or coefficient % scale:
            return None
        term = from_terms({rest: coefficient // scale})
        quotient, a = quotient + term, a - term * b
    return quotient


@_remembered
def floor_div(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Poly):
        if (exact := exact_quotient(a, b)) is not None:
            return exact
        low, high = bounds(a)
        reach = max(-low, high)
        return _function("div", (a, b), 0 if low >= 0 and bounds(b)[0] >= 0 else -reach, reach)
    if b == 0:
        return a
    if isinstance(a, int):
        return a // b
    if b < 0:
        return floor_div(-a, -b)
    whole = from_terms({m: c // b for m, c in a.terms.items() if not m or c % b == 0})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    constant = rest.terms.get((), 0)
    common = math.gcd(b, *(c for m, c in rest.terms.items() if m))
    if common > 1:
        return whole + floor_div(from_terms({m: c // common for m, c in rest.terms.items()}), b // common)
    inner = as_atom(rest - constant)
    if inner and inner.kind == "div" and isinstance(step := inner.args[1], int) and step * b <= MAX_SIZE:
        return whole + floor_div(inner.args[0] + constant * step, step * b)
    low, high = bounds(rest)
    return whole + _function("div", (rest, b), low // b, high // b)


def ceil_div(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded up, for a positive `b`."""
    return floor_div(a + b - 1, b)


def truncating_div(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded towards zero."""
    quotient = floor_div(absolute(a), absolute(b))
    return select(equal(less(a, 0), less(b, 0)), quotient, -quotient)


@_remembered
def _extreme(kind: str, a: Dim, b: Dim, pick: Callable[[int, int], int]) -> Dim:
    if is_nonnegative(b - a):
        return a if kind == "min" else b
    if is_nonnegative(a - b):
        return b if kind == "min" else a
    return _function(kind, sorted((a, b), key=repr), *map(pick, bounds(a), bounds(b)))


def minimum(a: Dim, b: Dim) -> Dim:
    return _extreme("min", a, b, min)


def maximum(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b, max)


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def absolute(dim: Dim) -> Dim:
    return maximum(dim, -dim)


@_remembered
def less(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(b - a - 1):
        return 1
    return 0 if is_nonnegative(a - b) else _function("less", (a, b), 0, 1)


def at_most(a: Dim, b: Dim) -> Dim:
    return 1 - less(b, a)


@_remembered
def equal(a: Dim, b: Dim) -> Dim:
    if a == b:
        return 1
    if is_nonnegative(a - b - 1) or is_nonnegative(b - a - 1):
        return 0
    return _function("equal", sorted((a, b), key=repr), 0, 1)


def all_of(*conditions: Dim) -> Dim:
    result: Dim = 1
    for condition in conditions:
        result = minimum(result, condition)
    return result


def any_of(*conditions: Dim) -> Dim:
    return 1 - all_of(*(1 - condition for condition in conditions))


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, int):
        return a if condition else b
    if a == b:
        return a
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _function("select", (condition, a, b), min(a_low, b_low), max(a_high, b_high))


def congruent(dim: Dim, bits: int) -> Dim:
    """The same modulo `2**bits`, with coefficients that fit a signed integer of that width."""
    half = 2 ** (bits - 1)
    return from_terms({monomial: (c + half) % (2 * half) - half for monomial, c in terms_of(dim).items()})


def wrap(dim: Dim, bits: int) -> Dim:
    """What a signed integer of 32 or 64 bits holds of `dim`."""
    dim, half = congruent(dim, bits), 2 ** (bits - 1)
    low, high = bounds(dim)
    return dim if -half <= low and high < half else _function("wrap", (dim, bits), -half, half - 1)


def cannot_overflow(dim: Dim) -> Dim:
    """A condition under which `dim` fits int64. Working it out in int64 does not overflow either."""

    def reach(limit: int) -> int:
        sizes = {atom: min(max(-atom.low, atom.high), limit) for atom in atoms_of(dim)}
        return sum(abs(c) * math.prod(sizes[atom] for atom in monomial) for monomial, c in terms_of(dim).items())

    limit = next((2**power for power in range(62, -1, -1) if reach(2**power) <= INT64_MAX), 0)
    return all_of(*(within(atom.dim, -limit, limit) for atom in sorted(set(atoms_of(dim)))))


def within(dim: Dim, low: int, high: int) -> Dim:
    return all_of(at_most(low, dim), at_most(dim, high))


def broadcast_size(a: Dim, b: Dim) -> Dim:
    """Whichever of two sizes is not 1. Repeating it with the same sizes gives the same expression."""
    sizes: set[Dim] = set()
    for dim in (a, b):
        atom = as_atom(dim)
        sizes.update(atom.args if atom and atom.kind == "broadcast" else [dim])
    sizes.discard(1)
    static = [size for size in sizes if isinstance(size, int)]
    if static or len(sizes) < 2:
        return next(iter(static or sizes), 1)
    return _function("broadcast", sorted(sizes, key=repr), 0, MAX_SIZE)


def fits(shape: Sequence[Dim]) -> Dim:
    """Whether a tensor of this shape can exist, worked out so that 64-bit arithmetic cannot overflow."""
    conditions: list[Dim] = []
    count = product(dim for dim in shape if isinstance(dim, int) and dim)
    for dim in shape:
        if isinstance(dim, Poly):
            size = maximum(dim, 1)
            conditions.append(at_most(count, floor_div(MAX_SIZE, size)))
            count = count * size
    return all_of(*conditions)


_REBUILD: dict[str, Callable[..., Dim]] = {
    "div": floor_div,
    "min": minimum,
    "max": maximum,
    "less": less,
    "equal": equal,
    "select": select,
    "wrap": wrap,
    "broadcast": lambda *sizes: reduce(broadcast_size, sizes),
}


def substitute(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    """`dim` with symbols replaced."""
    known = dict(values)

    def value_of(part: Dim) -> Dim:
        return total(c * product(known.get(atom, atom.dim) for atom in m) for m, c in terms_of(part).items())

    for atom in inside_out([dim], lambda atom: atom in known or atom.symbols.isdisjoint(values)):
        known[atom] = _REBUILD[atom.kind](*map(value_of, atom.args))
    return value_of(dim)


def static(dim: Dim) -> int:
    """A size that is a number by construction."""
    assert isinstance(dim, int), f"{dim} is not static"
    return dim


@_remembered
def estimate(dim: Dim) -> int:
    """A typical value, for choices that affect only speed."""
    if isinstance(dim, int):
        return dim
    for atom in inside_out([dim], lambda atom: atom.typical is not None):
        atom.typical = estimate(_REBUILD[atom.kind](*map(estimate, atom.args)))
    return sum(c * math.prod(atom.typical or 0 for atom in m) for m, c in dim.terms.items())


_PYTHON = {
    "div": "{0} // ({1} or 1)",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "less": "int({0} < {1})",
    "equal": "int({0} == {1})",
    "select": "{1} if {0} else {2}",
    "wrap": "({0} + 2 ** ({1} - 1)) % 2 ** {1} - 2 ** ({1} - 1)",
}


def evaluator(symbols: Sequence[Atom], dims: Sequence[Dim]) -> Callable[..., tuple[int, ...]]:
    """A fast function from the symbols' values to those of `dims`. Its source holds only numbers and its own names."""
    names = {atom: f"v{position}" for position, atom in enumerate(symbols)}
    lines = [f"def evaluate({', '.join(names.values())}):"]

    def text_of(dim: Dim) -> str:
        return " + ".join("*".join([str(int(c)), *(names[atom] for atom in m)]) for m, c in terms_of(dim).items())

    for atom in inside_out(dims, names.__contains__):
        args = [f"({text_of(arg)})" for arg in atom.args]
        if atom.kind == "broadcast":
            text = "".join(f"{arg} if {arg} != 1 else " for arg in args) + "1"
        else:
            text = _PYTHON[atom.kind].format(*args)
        names[atom] = f"v{len(names)}"
        lines.append(f" {names[atom]} = {text}")
    lines.append(f" return ({''.join(text_of(dim) + ', ' for dim in dims)})")
    scope: dict[str, Callable[..., tuple[int, ...]]] = {}
    exec("\n".join(lines), scope)
    return scope["evaluate"]
