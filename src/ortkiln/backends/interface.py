"""What the planner asks of a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from ortkiln.backends.timeline import Timeline
from ortkiln.graph.builder import Graph
from ortkiln.graph.dims import Shape
from ortkiln.graph.source import Array

# Gives the array for an output, by its position and its ONNX shape.
Allocate: TypeAlias = Callable[[int, tuple[int, ...]], Array]


@dataclass(frozen=True)
class Program:
    """A core graph, ready for a back end. The caller has made the checks that follow from the inputs' shapes."""

    graph: Graph
    output_shapes: tuple[Shape, ...]  # as ONNX sees them, which for packed types differs from the results' own
    in_place: tuple[bool, ...]  # whether the caller knows an output's shape, and passes its array
    timeline: Timeline | None = None  # if given, the program times its kernels and records its runs there


class RunFailure(Exception):
    """A `check` or a `verify` failed."""

    def __init__(self, failure: int) -> None:
        self.failure = failure  # a position in `Graph.failures`


class Executable(Protocol):
    def run(self, inputs: Sequence[Array], sizes: Sequence[int], outputs: Sequence[Array], allocate: Allocate) -> None:
        """`sizes` are the input symbols' values and `outputs` the in-place ones. Safe from several threads."""


class Compiled(Protocol):
    @property
    def cached(self) -> bool: ...

    def load(self, driver: str, threads: int) -> Executable: ...
