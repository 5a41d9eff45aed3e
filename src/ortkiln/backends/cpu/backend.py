"""The back end for CPUs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ortkiln.backends.cpu.executor import load_program
from ortkiln.backends.interface import Compiled, Executable, NativeExecutable, Program, SharedWeights, StoredProgram
from ortkiln.backends.iree.tracing import is_traced
from ortkiln.backends.timeline import Timeline
from ortkiln.fleet import find_targets
from ortkiln.graph.core import DType, Tensor
from ortkiln.options import Options
from ortkiln.targets import TARGETS, Dot


class CpuBackend:
    fuses_rotary = False

    def __init__(
        self,
        options: Options,
        threads: int,
        warn: Callable[[str], None],
        *,
        flush_subnormals: bool = False,
    ) -> None:
        self.options, self.threads, self.warn = options, threads, warn
        # Tracy sees only IREE's own runtime. Windows calls functions in another way than the kernels expect.
        self.uses_executor = not is_traced() and sys.platform != "win32"
        self._listed = find_targets(options.target_cpu)
        best = next((target for target in self._listed if target.runs_here), self._listed[0])
        self.target = replace(best, flushes_subnormals=flush_subnormals)
        isa = self.target.isa
        if options.precision == "fp16" or (options.precision == "bf16" and not (isa and Dot.BFLOAT16 in isa.dots)):
            warn(f"ortkiln finds no {options.precision} instructions in this processor, so precision stays exact")

    @property
    def identity(self) -> Mapping[str, str]:
        mode = {"subnormals": "flushed"} if self.target.flushes_subnormals else {}
        runtime = "the executor" if self.uses_executor else _runtime_of_iree()
        return {"backend": "iree-cpu", "target": self.target.name, "runtime": runtime, **mode}

    @property
    def obstacle(self) -> str | None:
        return None if self.target.runs_here else f"this processor cannot run code for {self.target.name}"

    def can_run(self, target: str) -> bool:
        allowed = TARGETS if self.options.target_cpu == "host" else self._listed
        return any(other.name == target and other.runs_here for other in allowed)

    def holds(self, dtype: DType) -> bool:
        return True

    def refusal(self, node: Tensor) -> str | None:
        return None

    def build(self, program: Program) -> Compiled:
        # A session that finds its plan stored never needs the kernel generators, which are slow to import.
        from ortkiln.backends.cpu.module import CpuModule

        module = CpuModule(program, self.target, self.options)
        stored, cached = module.compile(self.warn, for_executor=self.uses_executor)
        return CpuProgram(self, stored, cached, program.timeline)

    def restore(self, code: StoredProgram) -> Compiled:
        return CpuProgram(self, code, cached=True)


@dataclass(frozen=True)
class CpuProgram:
    backend: CpuBackend
    stored: StoredProgram
    cached: bool
    timeline: Timeline | None = None

    @property
    def code(self) -> StoredProgram | None:
        return self.stored if self.timeline is None else None

    def load(self, shared: SharedWeights) -> Executable | NativeExecutable:
        if self.backend.uses_executor:
            return load_program(self.stored, shared, self.timeline)
        from ortkiln.backends.cpu.plain_device import open_cpu
        from ortkiln.backends.iree.runtime import HostProgram

        return HostProgram(self.stored, shared, open_cpu(self.backend.threads), self.timeline)


def _runtime_of_iree() -> str:
    from ortkiln.backends.iree.extension import RUNTIME

    return RUNTIME
