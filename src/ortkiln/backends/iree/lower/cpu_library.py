"""The kernels of a program for a CPU, and their executables."""

from __future__ import annotations

from collections.abc import Container, Iterator

from ortkiln.backends.iree.convention import STACK_BYTES
from ortkiln.backends.iree.kernels.extern import Import, call_function
from ortkiln.backends.iree.kernels.generators import GENERATORS
from ortkiln.backends.iree.kernels.kernel import Kernel
from ortkiln.backends.iree.kernels.subnormals import subnormal_mode
from ortkiln.backends.iree.lower.library import Dispatch, Entry, Library, loader
from ortkiln.backends.iree.mlir import object_attribute
from ortkiln.graph.core import Tensor
from ortkiln.targets import Target

# IREE compiles executables side by side, but each costs about as much as this many lines.
_LINES_PER_EXECUTABLE = 6000
_MOST_EXECUTABLES = 8
_FORMATS = {"x86_64": "x86_64", "aarch64": "arm_64", "riscv64": "riscv_64"}


class CpuLibrary(Library):
    def __init__(self, target: Target, stored: Container[Tensor]) -> None:
        super().__init__(stored)
        self.target = target
        self._linked: dict[Import, dict[str, Entry]] = {}  # the kernels that call a user's function

    def _generate(self, node: Tensor) -> Iterator[Dispatch]:
        for make in GENERATORS[node.op]:
            kernel = Kernel(self.target, self._stored)
            with subnormal_mode(kernel.code, self.target.architecture, flush=self.target.flushes_subnormals):
                make(kernel, node)
            kernel.end()
            yield Dispatch(self.add(node.op, kernel), kernel.groups, list(kernel.arguments), list(kernel.buffers))

    def link(self, node: Tensor) -> Dispatch:
        """The call for an `extern` node. Objects may define the same symbols, so each gets its own executable."""
        kernel, call = Kernel(self.target, ()), node.attrs["call"]
        entries = self._linked.setdefault(call_function(kernel, call, len(node.args) + len(call.outputs)), {})
        name = f"extern.{sum(map(len, self._linked.values()))}"  # no C function has such a name
        entry = entries.setdefault(kernel.text(), Entry(name, kernel.layout))
        return Dispatch(entry.name, kernel.groups, list(kernel.arguments), ())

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
            *loader(name, "cpu", {entry.name: entry.name for entry in entries}),
        ]
        return "\n".join(lines)
