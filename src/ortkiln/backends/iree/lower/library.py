"""A program's distinct kernels, and the IREE executables that hold them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ortkiln.backends.iree.kernels.frame import Frame
from ortkiln.backends.iree.mlir import Code, Value
from ortkiln.errors import CompileError
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.evaluate import constant_value

MOST_KERNELS = 4096  # each takes about a tenth of a second to compile


class Entry(NamedTuple):
    name: str
    layout: str


class Dispatch(NamedTuple):
    """How to call a kernel."""

    name: str
    groups: Dim
    sizes: Sequence[Dim]
    buffers: Sequence[Tensor | str]  # as in `Frame.buffers`
    counts: Sequence[Dim] = ()  # those that a GPU's kernel holds in int32
    iterations: Dim = 0  # at most, of all the loops of a GPU's thread together


class Library(ABC):
    def __init__(self, stored: Container[Tensor]) -> None:
        self._stored = stored
        self._entries: dict[str, Entry] = {}  # by the kernel's text
        self._generated: dict[Hashable, tuple[list[Tensor], list[Dispatch]]] = {}

    def require_room(self, nodes: Sequence[Tensor]) -> None:
        """Refuses at once what the compiler would give up on only after its timeout."""
        if len(nodes) > MOST_KERNELS and (count := len({self._signature(node)[0] for node in nodes})) > MOST_KERNELS:
            raise CompileError(f"it needs {count} distinct kernels; the limit is {MOST_KERNELS}")

    def dispatches(self, node: Tensor) -> list[Dispatch]:
        """The calls that compute a node. A model's repeated layers are generated and compiled once."""
        signature, operands = self._signature(node)
        if signature not in self._generated:
            self._generated[signature] = operands, list(self._generate(node))
        first, dispatches = self._generated[signature]
        mine: dict[Tensor | str, Tensor] = dict(zip(first, operands, strict=True))
        return [call._replace(buffers=[mine.get(key, key) for key in call.buffers]) for call in dispatches]

    @abstractmethod
    def _generate(self, node: Tensor) -> Iterator[Dispatch]:
        """Adds a node's kernels."""

    @abstractmethod
    def text(self) -> str:
        """The executables, and what loads them."""

    def add(self, stem: str, kernel: Frame) -> str:
        """The name of the kernel, or of an earlier one with the same text."""
        return self._entries.setdefault(kernel.text(), Entry(f"{stem}_{len(self._entries)}", kernel.layout)).name

    def _signature(self, node: Tensor) -> tuple[Hashable, list[Tensor]]:
        """All that a node's kernels depend on, and the stored tensors among its operands."""
        numbers: dict[Tensor, int] = {}
        parts: list[Hashable] = []

        def visit(tensor: Tensor) -> int:
            if tensor not in numbers:
                if tensor in self._stored and tensor is not node:
                    how: Hashable = None
                elif tensor.is_constant and tensor.size == 1:
                    how = constant_value(tensor).tobytes()
                else:
                    sizes = () if tensor.content is None else tuple(tensor.content.flat)
                    how = tensor.op, tuple(tensor.attrs.items()), sizes, tuple(map(visit, tensor.args))
                numbers[tensor] = len(parts)
                parts.append((how, tensor.shape, tensor.dtype))
            return numbers[tensor]

        visit(node)
        return tuple(parts), [tensor for tensor in numbers if tensor in self._stored]

    @staticmethod
    def load(code: Code, name: str) -> tuple[Value, Value]:
        """A kernel's executable and function."""
        executable = code.pure(f"util.global.load immutable @{name}_executable : !hal.executable")
        return executable, code.pure(f"util.global.load immutable @{name}_function : i64")


def loader(executable: str, variant: str, symbols: Mapping[str, str]) -> list[str]:
    """The lines that load an executable's kernels for `Library.load`. `symbols` has each one's export by its name."""
    lines = [
        *(f"util.global private @{name}_executable : !hal.executable" for name in symbols),
        *(f"util.global private @{name}_function : i64" for name in symbols),
        "util.initializer {",
        "%zero = arith.constant 0 : index",
        "%any = arith.constant -1 : i64",
        "%device = hal.devices.get %zero : !hal.device",
        f"%loaded = hal.executable.create device(%device : !hal.device) affinity(%any) "
        f"target(@{executable}::@{variant}) : !hal.executable",
    ]
    for name, symbol in symbols.items():
        lines += [
            f"%{name} = hal.executable.lookup.function target(%loaded : !hal.executable) "
            f"function(@{executable}::@{variant}::@{symbol}) : i64",
            f"util.global.store %loaded, @{name}_executable : !hal.executable",
            f"util.global.store %{name}, @{name}_function : i64",
        ]
    return [*lines, "util.return }"]
