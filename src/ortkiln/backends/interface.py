"""What the planner asks of a back end."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from ortkiln.backends.timeline import Timeline
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Limits, Tensor
from ortkiln.graph.dims import Shape
from ortkiln.graph.source import Array
from ortkiln.steps.guard import Guard

# Gives the array for an output, by its position and its ONNX shape.
Allocate: TypeAlias = Callable[[int, tuple[int, ...]], Array]
# The weights that a partition's programs have loaded, in the back end's own form, by `structure.constant_keys`.
SharedWeights: TypeAlias = dict[Hashable, Any]


@dataclass(frozen=True)
class Program:
    """A core graph, ready for a back end. The checks that follow from the inputs' shapes are in its guard."""

    graph: Graph
    output_shapes: tuple[Shape, ...]  # as ONNX sees them, which for packed types differs from the results' own
    guard: Guard
    timeline: Timeline | None = None  # if given, the program times its kernels and records its runs there


@dataclass(frozen=True)
class StoredProgram:
    """A compiled program as data. Compiled models store it, so its meaning is part of their format."""

    module: bytes
    weights: Sequence[Tensor]  # constant expressions, which are worked out at load
    layout: Mapping[str, Any]  # whatever else running it takes, in JSON's types


class RunFailure(Exception):
    """A `check` or a `verify` failed."""

    def __init__(self, failure: int) -> None:
        self.failure = failure  # a position in `Graph.failures`


class Executable(Protocol):
    def run(self, inputs: Sequence[Array], sizes: Sequence[int], outputs: Sequence[Array], allocate: Allocate) -> None:
        """`sizes` are the input symbols' values and `outputs` the in-place ones. Safe from several threads."""


class NativeExecutable:
    """A program of the executor. It applies its own guard, and takes its tensors and threads from ONNX Runtime."""

    handle: Any  # for `kiln_execute`


class Compiled(Protocol):
    @property
    def cached(self) -> bool: ...

    @property
    def code(self) -> StoredProgram | None:
        """None for a program that cannot be stored, and is built again from its source graph."""

    def load(self, shared: SharedWeights) -> Executable | NativeExecutable: ...


class Backend(Limits, Protocol):
    """A way to run programs, with one session's options. It may compile for a device that is absent."""

    @property
    def identity(self) -> Mapping[str, str]:
        """What its code is made for: `backend`, as users name it, `target`, and `runtime`, a library's version."""

    @property
    def obstacle(self) -> str | None:
        """Why its code cannot run on this machine, if it cannot."""

    @property
    def fuses_rotary(self) -> bool:
        """Whether it implements the fused operator `rotary`."""

    def can_run(self, target: str) -> bool:
        """Whether code that this back end made elsewhere, with this `target` in its identity, may serve here."""

    def build(self, program: Program) -> Compiled:
        """Raises `CompileError` if it fails."""

    def restore(self, code: StoredProgram) -> Compiled:
        """Needs no compiler."""
