"""The back end for the drivers cuda, hip, vulkan and metal."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ortkiln.backends.gpu.convention import LIMITS
from ortkiln.backends.gpu.discovery import GpuInfo, find_gpu
from ortkiln.backends.gpu.targets import MOST_BINDINGS, MOST_READS, find_target, parse_target, vulkan_name
from ortkiln.backends.gpu.vulkan import vulkan_features
from ortkiln.backends.interface import Compiled, Executable, Program, SharedWeights, StoredProgram
from ortkiln.backends.timeline import Timeline
from ortkiln.errors import BackendUnavailable
from ortkiln.graph import dims, ops
from ortkiln.graph.core import F32, F64, I64, DType, Tensor
from ortkiln.options import Options

# The types that kernels use on the way to a float32 result.
_HELPING_TYPES = {ops.POW: F64, ops.REM: F64, ops.SIN: I64, ops.COS: I64, ops.TAN: I64}
_MOST_HIP_THREADS = 1024


class GpuBackend:
    fuses_rotary = False

    def __init__(self, driver: str, options: Options, warn: Callable[[str], None]) -> None:
        self.options, self.warn = options, warn
        self.gpu: GpuInfo | None = None
        self._absence: str | None = None
        try:
            self.gpu = find_gpu(driver, options.device_id or 0)
        except BackendUnavailable as error:
            self._absence = str(error)
        detected = _architecture(self.gpu) if self.gpu else None
        if detected and not options.target_arch and not parse_target(driver, detected):
            raise BackendUnavailable(
                f"ortkiln cannot compile for this {driver} device, whose architecture is {detected}"
            )
        self.target = find_target(driver, options.target_arch or detected)
        # The user is believed only about a device that does not say what it is.
        self._device = parse_target(driver, detected) if detected else self.target if self.gpu else None
        self.precision = options.precision if options.precision in self.target.precisions else "exact"
        if self.precision != options.precision:
            warn(f"ortkiln uses no {options.precision} matrix unit on this {driver} target, so precision stays exact")

    @property
    def identity(self) -> Mapping[str, str]:
        from ortkiln.backends.iree.extension import RUNTIME  # A CPU session imports this module, and needs no IREE.

        return {"backend": f"iree-{self.target.driver}", "target": self.target.name, "runtime": RUNTIME}

    @property
    def obstacle(self) -> str | None:
        if self.gpu is None:
            return self._absence
        return None if self.can_run(self.target.name) else f"{self.gpu.name} cannot run code for {self.target.name}"

    def can_run(self, target: str) -> bool:
        if self.options.target_arch and target != self.target.name:
            return False
        made_for = parse_target(self.target.driver, target)
        return bool(made_for and self._device and made_for.runs_on(self._device))

    def holds(self, dtype: DType) -> bool:
        return self.target.holds(dtype)

    def refusal(self, node: Tensor) -> str | None:
        if node.dtype == F32 and node.op in _HELPING_TYPES and not self.holds(_HELPING_TYPES[node.op]):
            return f"its {node.op} is worked out in {_HELPING_TYPES[node.op]}, which this device lacks"
        if node.op in (ops.GATHER, ops.SCATTER) and len(node.args) > MOST_READS:
            return f"it indexes {node.args[0].rank} axes, which takes more buffers than a GPU kernel may have"
        if node.op is ops.EXTERN and len(node.args) + len(node.get(ops.ExternCall).outputs) > MOST_BINDINGS:
            return f"it passes more than {MOST_BINDINGS} tensors, the limit of a GPU kernel"
        if node.op is ops.EXTERN and math.prod(node.get(ops.ExternCall).workgroup_size) > _MOST_HIP_THREADS:
            return f"its workgroup_size has more than {_MOST_HIP_THREADS} threads, the limit of HIP"
        if not node.op.is_fusible and dims.bounds(node.size)[0] > (most := self.target.most_elements(node.dtype)):
            return f"a tensor has more than {most:,} elements, the limit on this device"
        return None

    def build(self, program: Program) -> Compiled:
        # A session that finds its plan stored never needs the kernel generators, which are slow to import.
        from ortkiln.backends.gpu.module import compile_program

        code, cached = compile_program(program, self.target, self.precision, self.options, self.warn)
        return GpuProgram(self, code, cached, program.timeline)

    def restore(self, code: StoredProgram) -> Compiled:
        return GpuProgram(self, code, cached=True)


def _architecture(gpu: GpuInfo) -> str | None:
    return vulkan_name(vulkan_features(gpu)) if gpu.driver == "vulkan" else gpu.architecture


@dataclass(frozen=True)
class GpuProgram:
    backend: GpuBackend
    code: StoredProgram
    cached: bool
    timeline: Timeline | None = None

    def load(self, shared: SharedWeights) -> Executable:
        from ortkiln.backends.gpu.hardware import open_gpu
        from ortkiln.backends.iree.runtime import HostProgram

        gpu, obstacle = self.backend.gpu, self.backend.obstacle
        if obstacle or gpu is None:
            raise BackendUnavailable(obstacle)
        return HostProgram(self.code, shared, open_gpu(gpu.driver, gpu.index), self.timeline, LIMITS)
