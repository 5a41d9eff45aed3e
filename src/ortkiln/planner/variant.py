"""One compiled program for a partition, with the conditions under which it may run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ortkiln.backends.interface import Compiled, Program
from ortkiln.backends.iree import compiler
from ortkiln.errors import CompileError, InputError
from ortkiln.fusions import fuse
from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Check, Failure
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.recorder import describe
from ortkiln.graph.source import SourceGraph
from ortkiln.operators.tracer import Trace
from ortkiln.planner.settings import Settings
from ortkiln.targets import find_target

Shapes: TypeAlias = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Call:
    """What follows from the shapes of a run's inputs."""

    sizes: tuple[int, ...]  # the values of the input symbols
    outputs: tuple[tuple[int, tuple[int, ...]], ...]  # the position and the shape of each in-place output


class Variant:
    def __init__(self, source: SourceGraph, traced: Trace, settings: Settings) -> None:
        g = self._graph = traced.graph
        self._input_shapes = [traced.shapes[name] for name in source.inputs]
        self._checks = _take_early_checks(g)
        # If the program can find an assumption wrong, another will run, and its outputs may have other shapes.
        self._may_be_wrong = any(
            node.op == "check" and g.failures[node.attrs["check"].failure].assumed for node in g.main.walk()
        )
        shapes = tuple(traced.shapes[name] for name in source.outputs)
        in_place = tuple(not self._may_be_wrong and g.is_early(*shape) for shape in shapes)
        self._in_place = [(position, shape) for position, shape in enumerate(shapes) if in_place[position]]

        places = [
            (value, axis, size) for value, shape in enumerate(self._input_shapes) for axis, size in enumerate(shape)
        ]
        first_place = {size: (value, axis) for value, axis, size in reversed(places)}
        self._symbol_places = [first_place.get(atom.dim) for atom in g.input_symbols]
        wanted = [
            *(size for _, _, size in places),
            *(check.condition for check in self._checks),
            *(size for _, shape in self._in_place for size in shape),
        ]
        self._evaluate = dims.evaluator(g.input_symbols, wanted)

        target = find_target(settings.options.target_cpu)
        try:
            self.fusions = fuse(g)
            self.compiled: Compiled = compiler.build(
                Program(g, shapes, in_place, settings.timeline), target, settings.options, settings.warn
            )
        except CompileError:
            raise
        except Exception as error:
            raise CompileError(f"ortkiln has a bug: {error!r}") from error

    def prepare(self, shapes: Shapes) -> Call | None:
        """None if this variant assumes something that these shapes contradict. Raises if they cannot be valid."""
        if [len(shape) for shape in shapes] != [len(shape) for shape in self._input_shapes]:
            return None
        sizes = tuple(shapes[place[0]][place[1]] if place else 0 for place in self._symbol_places)
        values = iter(self._evaluate(*sizes))
        if any(size != next(values) for shape in shapes for size in shape):
            return None
        for check in self._checks:
            if not next(values):
                self.fail(check.failure, sizes)
                return None
        return Call(sizes, tuple((at, tuple(next(values) for _ in shape)) for at, shape in self._in_place))

    def fail(self, position: int, sizes: Sequence[int]) -> None:
        """Raises the error for a failed check, unless an assumption may be to blame."""
        failure: Failure = self._graph.failures[position]
        if failure.assumed or self._may_be_wrong:
            return
        known = dict(zip(self._graph.input_symbols, sizes, strict=True))

        def concrete(value: Dim | Shape) -> str:
            if isinstance(value, tuple):
                return describe(tuple(dims.substitute(size, known) for size in value))
            return describe(dims.substitute(value, known))

        raise InputError(f"{failure.origin}: {failure.message.format(*map(concrete, failure.values))}")


def _take_early_checks(g: Graph) -> list[Check]:
    """Removes the checks that can be made before the program starts."""
    early = {node: None for node in g.main.nodes if node.op == "check" and g.is_early(node.attrs["check"].condition)}
    g.main.nodes = [node for node in g.main.nodes if node not in early]
    return [node.attrs["check"] for node in early]
