"""The kernels of a program for a CPU, and their executables."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from ortkiln.backends.codegen.library import Entry, Library, call_of, exports
from ortkiln.backends.codegen.mlir import object_attribute
from ortkiln.backends.cpu.kernels.extern import Import, call_function
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.subnormals import subnormal_mode
from ortkiln.backends.cpu.machine_code import object_settings
from ortkiln.backends.cpu.plain import MOST_SCRATCH_BYTES
from ortkiln.backends.cpu.prepare import KERNELS
from ortkiln.backends.iree.commands import loader
from ortkiln.cores import usable_cores
from ortkiln.graph import ops
from ortkiln.graph.core import Tensor
from ortkiln.steps.calls import KernelCall
from ortkiln.targets import Target

# IREE compiles executables side by side. Starting one more costs a fifth as much as this many lines.
_LINES_PER_EXECUTABLE = 4000
_FORMATS = {"x86_64": "x86_64", "aarch64": "arm_64", "riscv64": "riscv_64"}


class SharedObject(NamedTuple):
    """What IREE calls an executable, and links into one ELF file."""

    name: str
    entries: Mapping[str, Entry]  # by the kernel's text
    linked: Import | None = None


class CpuLibrary(Library):
    def __init__(self, target: Target, stored: Container[Tensor]) -> None:
        super().__init__(stored)
        self.target, self.scratch_bytes = target, 0
        self._linked: dict[Import, dict[str, Entry]] = {}  # the kernels that call a user's function

    def _generate(self, node: Tensor) -> Iterator[KernelCall]:
        for make in KERNELS[node.op].generators:
            k = CpuKernel(self.target, self._stored)
            with subnormal_mode(k.code, self.target.architecture, flush=self.target.flushes_subnormals):
                make(k, node)
            assert k.scratch_bytes <= MOST_SCRATCH_BYTES
            self.scratch_bytes = max(self.scratch_bytes, k.scratch_bytes)
            yield call_of(k, self.add(node.op.name, k, k.scratch_bytes), (k.groups, 1, 1))._replace(work=k.grains)

    def _call_extern(self, node: Tensor) -> KernelCall:
        """Objects may define the same symbols, so each gets its own executable."""
        k, call = CpuKernel(self.target, ()), node.get(ops.ExternCall)
        entries = self._linked.setdefault(call_function(k, call, len(node.args) + len(call.outputs)), {})
        name = f"extern.{sum(map(len, self._linked.values()))}"  # no C function has such a name
        entry = entries.setdefault(k.text(), Entry(name, k.layout))
        buffers = [*node.args, *range(len(call.outputs))]
        return call_of(k, entry.name, (k.groups, 1, 1))._replace(buffers=buffers, work=k.grains)

    def executables(self) -> list[SharedObject]:
        lines = sum(text.count("\n") for text in self._entries)
        count = min(len(self._entries), lines // _LINES_PER_EXECUTABLE or 1, usable_cores())
        parts: list[dict[str, Entry]] = [{} for _ in range(count)]
        lengths = [0] * count
        for text in sorted(self._entries, key=len, reverse=True):
            shortest = lengths.index(min(lengths))
            parts[shortest][text], lengths[shortest] = self._entries[text], lengths[shortest] + len(text)
        own = [SharedObject(f"part{number}", part) for number, part in enumerate(parts)]
        return own + [SharedObject(f"linked{n}", self._linked[each], each) for n, each in enumerate(self._linked)]

    def text(self, *, for_executor: bool) -> str:
        """The executables, and for IREE's runtime what loads them."""
        lines: list[str] = []
        for executable in self.executables():
            lines += self._executable(executable, for_executor=for_executor)
            if not for_executor:
                lines += loader(executable.name, "cpu", {each.name: each.name for each in executable.entries.values()})
        return "\n".join(lines)

    def _executable(self, executable: SharedObject, *, for_executor: bool) -> Iterator[str]:
        target, (name, entries, linked) = self.target, executable
        objects = f"objects([{object_attribute(linked.code, '.o')}]) " if linked and not for_executor else ""
        configuration = (
            f'cpu = "{target.cpu}", cpu_features = "{target.features}", native_vector_size = {4 * target.lanes} : i64, '
            f'target_triple = "{target.architecture}-unknown-unknown-eabi-elf"'
        )
        if for_executor:
            configuration += f", {object_settings(name)}"
        yield f"hal.executable private @{name} {{"
        yield (
            f'hal.executable.variant public @cpu target(<"llvm-cpu", "embedded-elf-{_FORMATS[target.architecture]}", '
            f"{{{configuration}}}>) {objects}{{"
        )
        yield from exports(entries.values())
        yield "builtin.module {"
        yield linked.declaration if linked else ""
        yield from (f"llvm.func @{entry.name}{text}" for text, entry in entries.items())
        yield "} } }"
