"""The conditions under which a compiled program may run, and what follows for it from its inputs' shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ortkiln.dim_specs import SizeRange
from ortkiln.forks import cached_property
from ortkiln.graph import dims
from ortkiln.graph.core import Failure
from ortkiln.graph.dims import Atom, Dim, Shape
from ortkiln.graph.ops import SizeCheck
from ortkiln.graph.recorder import describe
from ortkiln.graph.refusals import FailedCheck

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
Place: TypeAlias = tuple[int, int]  # an input's position and an axis


@dataclass(frozen=True)
class Binding:
    """What follows from the shapes of a run's inputs."""

    sizes: tuple[int, ...]  # the values of the input symbols
    outputs: tuple[tuple[int, tuple[int, ...]], ...]  # the position and the shape of each in-place output


@dataclass(frozen=True)
class Guard:
    symbols: Sequence[Atom]
    input_shapes: Sequence[Shape]
    ranges: Mapping[Place, SizeRange]  # of a program that `dim_specs` asked for
    checks: Sequence[SizeCheck]  # those that can be made before the program starts
    failures: Sequence[Failure]
    may_be_wrong: bool  # whether the program itself can find an assumption wrong
    in_place: Mapping[int, Shape]  # the outputs that the caller allocates, by position

    def bind(self, shapes: Shapes) -> Binding | None:
        """None if the program assumes something that these shapes contradict. Raises `FailedCheck` for bad ones."""
        if [len(shape) for shape in shapes] != [len(shape) for shape in self.input_shapes]:
            return None
        if not all(allowed.admits(shapes[value][axis]) for (value, axis), allowed in self.ranges.items()):
            return None
        sizes = tuple(shapes[at[0]][at[1]] // step if at else 0 for at, step in self.symbol_places)
        values = iter(self._evaluate(*sizes))
        if any(size != next(values) for shape in shapes for size in shape):
            return None
        for check in self.checks:
            if not next(values):
                if not self.may_be_wrong:  # Otherwise this check may rest on an assumption that is yet to be tested.
                    self.fail(check.failure, sizes)
                return None
        return Binding(sizes, tuple((at, tuple(next(values) for _ in shape)) for at, shape in self.in_place.items()))

    def conditions(self, given: Sequence[Sequence[Dim]]) -> Iterator[Dim]:
        """What `bind` asks of inputs with the right ranks and these sizes, once the symbols have their values."""
        for (value, axis), (low, high, step) in self.ranges.items():
            size = given[value][axis]
            yield from (dims.at_most(low, size), dims.at_most(size, high), dims.equal(size % step, 0))
        for shape, sizes in zip(self.input_shapes, given, strict=True):
            yield from map(dims.equal, shape, sizes)
        yield from (check.condition for check in self.checks)

    def describe(self) -> str:
        """All that a program's code takes from it."""
        assumed = [failure.assumed for failure in self.failures]
        return repr(
            (self.input_shapes, self.ranges, [check.condition for check in self.checks], assumed, self.in_place)
        )

    def fail(self, position: int, sizes: Sequence[int]) -> None:
        """Raises the error for a failed check, unless it was an assumption."""
        failure = self.failures[position]
        if failure.assumed:
            return
        known = dict(zip(self.symbols, sizes, strict=True))

        def concrete(value: Dim | Shape) -> str:
            if isinstance(value, tuple):
                return describe(tuple(dims.substitute(size, known) for size in value))
            return describe(dims.substitute(value, known))

        raise FailedCheck(failure, failure.message.format(*map(concrete, failure.values)))

    @cached_property
    def symbol_places(self) -> list[tuple[Place | None, int]]:
        """For each symbol, an axis whose size is a multiple of it, and the factor."""
        places: dict[dims.Monomial, tuple[Place, int]] = {}
        for value, shape in enumerate(self.input_shapes):
            for axis, size in enumerate(shape):
                if len(terms := dims.terms_of(size)) == 1:
                    [(monomial, step)] = terms.items()
                    places.setdefault(monomial, ((value, axis), step))
        return [places.get((atom,), (None, 1)) for atom in self.symbols]

    @cached_property
    def _evaluate(self) -> Callable[..., tuple[int, ...]]:
        wanted = [
            *(size for shape in self.input_shapes for size in shape),
            *(check.condition for check in self.checks),
            *(size for shape in self.in_place.values() for size in shape),
        ]
        return dims.evaluator(self.symbols, wanted)
