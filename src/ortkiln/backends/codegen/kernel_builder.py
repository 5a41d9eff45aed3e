"""What kernels under construction have in common, for CPUs and for GPUs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from ortkiln.backends.codegen.expressions import Expression
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.graph import dims
from ortkiln.graph.core import DType
from ortkiln.graph.dims import Atom, Dim
from ortkiln.steps.calls import BufferKey

MOST_ARGUMENTS = 32  # IREE limits a dispatch's arguments. Further sizes come in a table, which is bound last.


class KernelBuilder(ABC):
    """A function's buffers, its size arguments and its own symbols."""

    def __init__(self, code: Code, size_type: DType) -> None:
        self.code, self._size_type = code, size_type
        self.buffers: dict[BufferKey, Any] = {}
        self.arguments: dict[Dim, Value] = {}  # sizes that the host works out
        self._local: set[Atom] = set()

    def symbol(self, high: int = dims.MAX_SIZE) -> Atom:
        atom = dims.symbol(f"k{len(self._local):04}", 0, high)
        self._local.add(atom)
        return atom

    def argument(self, dim: Dim) -> Value:
        """A number that comes with the dispatch, so that kernels which differ only in it are compiled once."""
        return self.arguments.setdefault(dim, Value(self.code, f"%size{len(self.arguments)}", self._size_type))

    def value(self, expression: Expression) -> Value:
        known: Value | None = self.code.known.get(expression)
        if known is None:
            known = self.code.known[expression] = self._emit(expression)
        return known

    @abstractmethod
    def _emit(self, expression: Expression) -> Value: ...

    @property
    @abstractmethod
    def layout(self) -> str:
        """Its constants and bindings, as an attribute."""

    @abstractmethod
    def text(self) -> str:
        """The function, after its name."""
