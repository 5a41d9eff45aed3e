"""A program's distinct kernels, and the IREE executables that hold them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import NamedTuple

from ortkiln.backends.codegen.kernel_builder import MOST_ARGUMENTS, KernelBuilder
from ortkiln.backends.codegen.renaming import anonymous, renamed
from ortkiln.background import checkpoint
from ortkiln.errors import CompileError
from ortkiln.garbage import collection_paused
from ortkiln.graph import ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Atom, Dim
from ortkiln.graph.evaluate import constant_value
from ortkiln.steps.calls import BufferKey, KernelCall

MOST_KERNELS = 4096  # each takes up to a tenth of a second to compile
# The host gives the counts. Without this IREE would take them for 1.
GRID, SAME_GRID = "(%device: !hal.device, %x: index, %y: index, %z: index)", "%x, %y, %z : index, index, index"
_GRID_COUNT = f"count{GRID} -> (index, index, index) {{ hal.return {SAME_GRID} }}"


class Entry(NamedTuple):
    name: str
    layout: str
    scratch_bytes: int = 0  # of a kernel for a CPU


def call_of(kernel: KernelBuilder, name: str, grid: tuple[Dim, Dim, Dim]) -> KernelCall:
    sizes = list(kernel.arguments)
    return KernelCall(name, grid, sizes[:MOST_ARGUMENTS], list(kernel.buffers), sizes[MOST_ARGUMENTS:])


def exports(entries: Iterable[Entry]) -> Iterator[str]:
    """The lines that begin a variant."""
    for ordinal, (name, layout, scratch_bytes) in enumerate(entries):
        scratch = f" <workgroup_local_memory = {scratch_bytes}>" if scratch_bytes else ""
        yield f"hal.executable.export public @{name} ordinal({ordinal}) layout({layout}) {_GRID_COUNT}{scratch}"


class Library(ABC):
    def __init__(self, stored: Container[Tensor]) -> None:
        self._stored = stored
        self._entries: dict[str, Entry] = {}  # by the kernel's text
        self._generated: dict[Hashable, tuple[list[Tensor], list[Atom], list[KernelCall]]] = {}

    def require_room(self, g: Graph) -> None:
        """Refuses at once what the compiler would give up on only after its timeout."""
        stored = (node for node in g.main.walk() if node in self._stored and not node.is_constant)
        nodes = [node for node in stored if not node.op.is_effect and node.op is not ops.RESULT]
        if len(nodes) > MOST_KERNELS and (count := len({self._signature(node)[0] for node in nodes})) > MOST_KERNELS:
            raise CompileError(f"it needs {count} distinct kernels; the limit is {MOST_KERNELS}")

    def calls(self, node: Tensor) -> list[KernelCall]:
        """The calls that compute a node. A model's repeated layers are generated and compiled once."""
        if node.op is ops.EXTERN:
            return [self._call_extern(node)]
        checkpoint()
        signature, operands, symbols = self._signature(node)
        if signature not in self._generated:
            with collection_paused():
                self._generated[signature] = operands, symbols, list(self._generate(node))
        first, first_symbols, calls = self._generated[signature]
        calls = [renamed(call, first_symbols, symbols) for call in calls]
        mine: dict[BufferKey, BufferKey] = dict(zip(first, operands, strict=True))
        return [call._replace(buffers=[mine.get(key, key) for key in call.buffers]) for call in calls]

    @abstractmethod
    def _generate(self, node: Tensor) -> Iterator[KernelCall]:
        """Adds a node's kernels."""

    @abstractmethod
    def _call_extern(self, node: Tensor) -> KernelCall: ...

    def add(self, stem: str, kernel: KernelBuilder, scratch_bytes: int = 0) -> str:
        """The name of the kernel, or of an earlier one with the same text."""
        entry = Entry(f"{stem}_{len(self._entries)}", kernel.layout, scratch_bytes)
        return self._entries.setdefault(kernel.text(), entry).name

    def _signature(self, node: Tensor) -> tuple[Hashable, list[Tensor], list[Atom]]:
        """All that a node's kernels depend on, its stored operands, and the symbols that may differ."""
        numbers: dict[Tensor, int] = {}
        parts: list[Hashable] = []

        def visit(tensor: Tensor) -> int:
            if tensor not in numbers:
                if tensor in self._stored and tensor is not node:
                    how: Hashable = None
                elif tensor.is_literal:
                    how = constant_value(tensor).tobytes()
                else:
                    sizes = () if tensor.content is None else tuple(tensor.content.flat)
                    how = tensor.op, tensor.attrs, tensor.epilogue, sizes, tuple(map(visit, tensor.args))
                numbers[tensor] = len(parts)
                parts.append((how, tensor.shape, tensor.dtype))
            return numbers[tensor]

        visit(node)
        signature, symbols = (tuple(parts), []) if node.graph.is_early(*node.shape) else anonymous(tuple(parts))
        return signature, [tensor for tensor in numbers if tensor in self._stored], symbols
