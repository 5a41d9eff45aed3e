"""A program's distinct kernels, and the IREE executables that hold them."""

from __future__ import annotations

from typing import NamedTuple

from ortkiln.backends.iree.kernels.kernel import Kernel
from ortkiln.backends.iree.mlir import Code, Value
from ortkiln.targets import Target

STACK_BYTES = 2**18  # the most that a kernel may put on the stack

# IREE compiles executables side by side, but each costs about as much as this many lines.
_LINES_PER_EXECUTABLE = 6000
_MOST_EXECUTABLES = 8
_FORMATS = {"x86_64": "x86_64", "aarch64": "arm_64", "riscv64": "riscv_64"}


class _Entry(NamedTuple):
    name: str
    layout: str


class Library:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._entries: dict[str, _Entry] = {}  # by the kernel's text

    def entry(self, code: Code, op: str, kernel: Kernel) -> tuple[Value, Value]:
        """The executable and the function to dispatch. Kernels with the same text are one."""
        name = self._entries.setdefault(kernel.text(), _Entry(f"{op}_{len(self._entries)}", kernel.layout)).name
        executable = code.effect(f"util.global.load immutable @{name}_executable : !hal.executable")
        return executable, code.effect(f"util.global.load immutable @{name}_function : i64")

    def text(self) -> str:
        lines = sum(text.count("\n") for text in self._entries)
        count = min(len(self._entries), 2 * (lines // _LINES_PER_EXECUTABLE) or 1, _MOST_EXECUTABLES)
        parts: list[list[str]] = [[] for _ in range(count)]
        for text in sorted(self._entries, key=len, reverse=True):
            min(parts, key=lambda part: sum(map(len, part))).append(text)
        return "\n".join(self._executable(f"part{number}", texts) for number, texts in enumerate(parts))

    def _executable(self, name: str, texts: list[str]) -> str:
        target, entries = self._target, [self._entries[text] for text in texts]
        configuration = (
            f'cpu = "{target.cpu}", cpu_features = "{target.features}", native_vector_size = {4 * target.lanes} : i64, '
            f'target_triple = "{target.architecture}-unknown-unknown-eabi-elf", '
            f"max_stack_allocation_size = {STACK_BYTES} : i64"
        )
        lines = [
            f"hal.executable private @{name} {{",
            f'hal.executable.variant public @cpu target(<"llvm-cpu", "embedded-elf-{_FORMATS[target.architecture]}", '
            f"{{{configuration}}}>) {{",
            *(f"hal.executable.export public @{e.name} ordinal({n}) layout({e.layout})" for n, e in enumerate(entries)),
            "builtin.module {",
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
