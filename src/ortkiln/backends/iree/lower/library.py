"""A program's distinct kernels, and the IREE executables that hold them."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from ortkiln.backends.iree.convention import STACK_BYTES
from ortkiln.backends.iree.kernels.extern import Import, call_function
from ortkiln.backends.iree.kernels.generators import GENERATORS
from ortkiln.backends.iree.kernels.kernel import Kernel
from ortkiln.backends.iree.kernels.subnormals import keeping_subnormals
from ortkiln.backends.iree.mlir import Code, Value, object_attribute
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.fused import PORTABLE
from ortkiln.targets import Target

# IREE compiles executables side by side, but each costs about as much as this many lines.
_LINES_PER_EXECUTABLE = 6000
_MOST_EXECUTABLES = 8
_FORMATS = {"x86_64": "x86_64", "aarch64": "arm_64", "riscv64": "riscv_64"}


class _Entry(NamedTuple):
    name: str
    layout: str


class Dispatch(NamedTuple):
    """How to call a kernel."""

    name: str
    groups: Dim
    sizes: Sequence[Dim]
    buffers: Sequence[Tensor | str]  # as in `Kernel.buffers`


class Library:
    def __init__(self, target: Target, stored: Container[Tensor]) -> None:
        self.target, self._stored = target, stored
        self._entries: dict[str, _Entry] = {}  # by the kernel's text
        self._linked: dict[Import, dict[str, _Entry]] = {}  # the kernels that call a user's function
        self._generated: dict[Hashable, tuple[list[Tensor], list[Dispatch]]] = {}

    def dispatches(self, node: Tensor) -> list[Dispatch]:
        """The calls that compute a node. A model's repeated layers are generated and compiled once."""
        signature, operands = self._signature(node)
        if signature not in self._generated:
            self._generated[signature] = operands, [self._generate(node, make) for make in GENERATORS[node.op]]
        first, dispatches = self._generated[signature]
        mine: dict[Tensor | str, Tensor] = dict(zip(first, operands, strict=True))
        return [call._replace(buffers=[mine.get(key, key) for key in call.buffers]) for call in dispatches]

    def _generate(self, node: Tensor, make: Callable[[Kernel, Tensor], None]) -> Dispatch:
        kernel = Kernel(self.target, self._stored)
        # The tuned kernels keep the flushing: subnormals are slow, and below what their sums can resolve.
        with nullcontext() if node.op in PORTABLE else keeping_subnormals(kernel.code, self.target.architecture):
            make(kernel, node)
        kernel.end()
        return Dispatch(self.add(node.op, kernel), kernel.groups, list(kernel.arguments), list(kernel.buffers))

    def add(self, stem: str, kernel: Kernel) -> str:
        """The name of the kernel, or of an earlier one with the same text."""
        return self._entries.setdefault(kernel.text(), _Entry(f"{stem}_{len(self._entries)}", kernel.layout)).name

    def link(self, node: Tensor) -> Dispatch:
        """The call for an `extern` node. Objects may define the same symbols, so each gets its own executable."""
        kernel, call = Kernel(self.target, ()), node.attrs["call"]
        entries = self._linked.setdefault(call_function(kernel, call, len(node.args) + len(call.outputs)), {})
        name = f"extern.{sum(map(len, self._linked.values()))}"  # no C function has such a name
        entry = entries.setdefault(kernel.text(), _Entry(name, kernel.layout))
        return Dispatch(entry.name, kernel.groups, list(kernel.arguments), ())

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

    def text(self) -> str:
        lines = sum(text.count("\n") for text in self._entries)
        count = min(len(self._entries), 2 * (lines // _LINES_PER_EXECUTABLE) or 1, _MOST_EXECUTABLES)
        parts: list[list[str]] = [[] for _ in range(count)]
        for text in sorted(self._entries, key=len, reverse=True):
            min(parts, key=lambda part: sum(map(len, part))).append(text)
        own = [self._executable(f"part{number}", texts) for number, texts in enumerate(parts)]
        linked = [self._executable(f"linked{n}", list(self._linked[i]), i) for n, i in enumerate(self._linked)]
        return "\n".join(own + linked)

    def _executable(self, name: str, texts: list[str], linked: Import | None = None) -> str:
        target, entries = self.target, [(self._linked[linked] if linked else self._entries)[text] for text in texts]
        objects = f"objects([{object_attribute(linked.code, '.o')}]) " if linked else ""
        configuration = (
            f'cpu = "{target.cpu}", cpu_features = "{target.features}", native_vector_size = {4 * target.lanes} : i64, '
            f'target_triple = "{target.architecture}-unknown-unknown-eabi-elf", '
            f"max_stack_allocation_size = {STACK_BYTES} : i64"
        )
        lines = [
            f"hal.executable private @{name} {{",
            f'hal.executable.variant public @cpu target(<"llvm-cpu", "embedded-elf-{_FORMATS[target.architecture]}", '
            f"{{{configuration}}}>) {objects}{{",
            *(f"hal.executable.export public @{e.name} ordinal({n}) layout({e.layout})" for n, e in enumerate(entries)),
            "builtin.module {",
            *([linked.declaration] if linked else []),
            *(f"func.func @{entry.name}{text}" for entry, text in zip(entries, texts, strict=True)),
            "} } }",
            *(f"util.global private @{entry.name}_executable : !hal.executable" for entry in entries),
            *(f"util.global private @{entry.name}_function : i64" for entry in entries),
            "util.initializer {",
            "%zero = arith.constant 0 : index",
            "%any = arith.constant -1 : i64",
            "%device = hal.devices.get %zero : !hal.device",
            f"%loaded = hal.executable.create device(%device : !hal.device) affinity(%any) target(@{name}::@cpu) "
            ": !hal.executable",
        ]
        for entry, _ in entries:
            lines += [
                f"%{entry} = hal.executable.lookup.function target(%loaded : !hal.executable) "
                f"function(@{name}::@cpu::@{entry}) : i64",
                f"util.global.store %loaded, @{entry}_executable : !hal.executable",
                f"util.global.store %{entry}, @{entry}_function : i64",
            ]
        return "\n".join([*lines, "util.return }"])
