"""The back end for CPUs: our own kernels, compiled and scheduled by IREE."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ortkiln.backends.interface import Code, Compiled, Executable, Program, SharedWeights
from ortkiln.backends.iree.compiler import runtime_version
from ortkiln.graph.core import DType, Tensor
from ortkiln.options import Options
from ortkiln.targets import TARGETS, Dot, find_target

if TYPE_CHECKING:
    from ortkiln.backends.iree.profiling import Logbook


class CpuBackend:
    fuses_rotary = False

    def __init__(
        self,
        driver: str,
        options: Options,
        threads: int,
        warn: Callable[[str], None],
        *,
        flush_subnormals: bool = False,
    ) -> None:
        self.driver, self.options, self.threads, self.warn = driver, options, threads, warn
        self.target = replace(find_target(options.target_cpu), flushes_subnormals=flush_subnormals)
        isa = self.target.isa
        if options.precision == "fp16" or (options.precision == "bf16" and not (isa and Dot.BFLOAT16 in isa.dots)):
            warn(f"ortkiln finds no {options.precision} instructions in this processor, so precision stays exact")

    @property
    def identity(self) -> Mapping[str, str]:
        mode = {"subnormals": "flushed"} if self.target.flushes_subnormals else {}
        return {"backend": "iree-cpu", "target": self.target.name, "runtime": runtime_version(), **mode}

    @property
    def obstacle(self) -> str | None:
        return None if self.target.runs_here else f"this processor cannot run code for {self.target.name}"

    def can_run(self, target: str) -> bool:
        allowed = TARGETS if self.options.target_cpu == "host" else [self.target]
        return any(other.name == target and other.runs_here for other in allowed)

    def holds(self, dtype: DType) -> bool:
        return True

    def refusal(self, node: Tensor) -> str | None:
        return None

    def build(self, program: Program) -> Compiled:
        # A session that finds its plan stored never needs the kernel generators, which are slow to import.
        from ortkiln.backends.iree.lower.module import compile_program
        from ortkiln.backends.iree.profiling import Logbook

        code, cached = compile_program(program, self.target, self.options, self.warn)
        return CpuProgram(
            self, code, cached, None if program.timeline is None else Logbook(program.graph, program.timeline)
        )

    def restore(self, code: Code) -> Compiled:
        return CpuProgram(self, code, cached=True)


@dataclass(frozen=True)
class CpuProgram:
    backend: CpuBackend
    stored: Code
    cached: bool
    logbook: Logbook | None = None

    @property
    def code(self) -> Code | None:
        return None if self.logbook else self.stored

    def load(self, shared: SharedWeights) -> Executable:
        from ortkiln.backends.iree.runtime import LoadedProgram

        return LoadedProgram(self.stored, shared, self.backend.driver, self.backend.threads, self.logbook)
