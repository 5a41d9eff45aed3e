"""The kernels of a program for a CPU, and their executables."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from ortkiln.backends.codegen.library import Entry, Library, call_of, exports
from ortkiln.backends.codegen.mlir import object_attribute
from ortkiln.backends.cpu.kernels.extern import Import, call_function
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.subnormals import subnormal_mode
from ortkiln.backends.cpu.machine_code import object_settings
from ortkiln.backends.cpu.plain import MOST_SCRATCH_BYTES
from ortkiln.backends.cpu.prepare import KERNELS
from ortkiln.backends.cpu.subroutines import Listing, share_code
from ortkiln.backends.iree.commands import loader
from ortkiln.cores import usable_cores
from ortkiln.forks import cached_property
from ortkiln.graph import ops
from ortkiln.graph.core import Tensor
from ortkiln.steps.calls import KernelCall
from ortkiln.targets import Target

# IREE compiles executables side by side. Starting one more costs a fifth as much as this many lines.
_LINES_PER_EXECUTABLE = 4000
_AVERSION_TO_COPIES = 8
_FORMATS = {"x86_64": "x86_64", "aarch64": "arm_64", "riscv64": "riscv_64"}


class SharedObject(NamedTuple):
    """What IREE calls an executable, and links into one ELF file."""

    name: str
    entries: Sequence[Entry]
    functions: Mapping[str, str]  # the texts of its kernels and their subroutines, by name
    linked: Import | None = None


class CpuLibrary(Library):
    def __init__(self, target: Target, stored: Container[Tensor]) -> None:
        super().__init__(stored)
        self.target, self.scratch_bytes = target, 0
        self._linked: dict[Import, dict[str, Entry]] = {}  # the kernels that call a user's function
        self._types: dict[str, Mapping[str, str]] = {}  # of each kernel's values, by its name

    def _generate(self, node: Tensor) -> Iterator[KernelCall]:
        for make in KERNELS[node.op].generators:
            k = CpuKernel(self.target, self._stored)
            with subnormal_mode(k.code, self.target.architecture, flush=self.target.flushes_subnormals), k.shareable():
                make(k, node)
            assert k.scratch_bytes <= MOST_SCRATCH_BYTES
            self.scratch_bytes = max(self.scratch_bytes, k.scratch_bytes)
            self._types[name := self.add(node.op.name, k, k.scratch_bytes)] = k.code.types
            yield call_of(k, name, (k.groups, 1, 1))._replace(work=k.grains)

    def _call_extern(self, node: Tensor) -> KernelCall:
        """Objects may define the same symbols, so each gets its own executable."""
        k, call = CpuKernel(self.target, ()), node.get(ops.ExternCall)
        entries = self._linked.setdefault(call_function(k, call, len(node.args) + len(call.outputs)), {})
        name = f"extern.{sum(map(len, self._linked.values()))}"  # no C function has such a name
        entry = entries.setdefault(k.text(), Entry(name, k.layout))
        buffers = [*node.args, *range(len(call.outputs))]
        return call_of(k, entry.name, (k.groups, 1, 1))._replace(buffers=buffers, work=k.grains)

    @cached_property
    def executables(self) -> list[SharedObject]:
        """Of all the kernels, so it is asked for last."""
        listings = {entry: Listing(text.split("\n"), self._types[entry.name]) for text, entry in self._entries.items()}
        texts = share_code(list(listings.values()))
        texts |= {entry.name: "\n".join(filter(None, listing.lines)) for entry, listing in listings.items()}
        needs = {entry: [entry.name, *sorted(listing.calls)] for entry, listing in listings.items()}
        parts = _divide(needs, {name: text.count("\n") for name, text in texts.items()})
        own = [
            SharedObject(f"part{number}", part, {name: texts[name] for entry in part for name in needs[entry]})
            for number, part in enumerate(parts)
        ]
        return own + [
            SharedObject(f"linked{number}", list(entries.values()), {e.name: text for text, e in entries.items()}, each)
            for number, (each, entries) in enumerate(self._linked.items())
        ]

    def text(self, *, for_executor: bool) -> str:
        """The executables, and for IREE's runtime what loads them."""
        lines: list[str] = []
        for executable in self.executables:
            lines += self._executable(executable, for_executor=for_executor)
            if not for_executor:
                lines += loader(executable.name, "cpu", {each.name: each.name for each in executable.entries})
        return "\n".join(lines)

    def _executable(self, executable: SharedObject, *, for_executor: bool) -> Iterator[str]:
        target, (name, entries, functions, linked) = self.target, executable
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
        yield from exports(entries)
        yield "builtin.module {"
        yield linked.declaration if linked else ""
        yield from (f"llvm.func @{function}{text}" for function, text in functions.items())
        yield "} } }"


def _divide(needs: Mapping[Entry, Sequence[str]], lines: Mapping[str, int]) -> list[list[Entry]]:
    """Parts of about one length. Each compiles all the functions that its kernels need."""
    count = min(sum(lines.values()) // _LINES_PER_EXECUTABLE or 1, usable_cores())
    parts: list[list[Entry]] = [[] for _ in range(count)]
    functions, lengths = [set[str]() for _ in parts], [0] * count
    for entry in sorted(needs, key=lambda entry: -sum(lines[name] for name in needs[entry])):
        added = [sum(lines[name] for name in needs[entry] if name not in present) for present in functions]
        # A line that is compiled twice also takes the processor from others.
        best = min(range(count), key=lambda at: lengths[at] + _AVERSION_TO_COPIES * added[at])
        parts[best].append(entry)
        functions[best].update(needs[entry])
        lengths[best] += added[best]
    return list(filter(None, parts))
