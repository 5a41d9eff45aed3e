"""The back end for MLX's default device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx

from ortkiln.backends.interface import Compiled, Executable, Program, SharedWeights, StoredProgram
from ortkiln.backends.mlx.device import MlxDevice, default_device
from ortkiln.backends.mlx.lower.prepare import prepare
from ortkiln.backends.mlx.runtime import LoadedProgram
from ortkiln.errors import ArtifactError
from ortkiln.graph import ops
from ortkiln.graph.core import F64, DType, Tensor
from ortkiln.options import Options


class MlxBackend:
    obstacle = None
    fuses_rotary = True

    def __init__(self, options: Options) -> None:
        self._device, self._precision = default_device(), options.precision

    @property
    def identity(self) -> Mapping[str, str]:
        runtime = f"MLX {mx.__version__}"  # type: ignore[attr-defined]
        return {"backend": "mlx", "target": "gpu" if self._device.is_gpu else "cpu", "runtime": runtime}

    def can_run(self, target: str) -> bool:
        return target == self.identity["target"]

    def holds(self, dtype: DType) -> bool:
        return dtype != F64 or not self._device.is_gpu

    def refusal(self, node: Tensor) -> str | None:
        combines = node.op is ops.SCATTER and node.get(ops.ScatterAttrs).kind
        if self._device.is_gpu and combines and node.dtype.itemsize == 8:
            return f"it scatters {node.dtype} with a reduction, which MLX does for at most 32 bits on a GPU"
        return None

    def build(self, program: Program) -> Compiled:
        prepare(program.graph, self._precision, on_gpu=self._device.is_gpu)
        return MlxProgram(program, self._device)

    def restore(self, code: StoredProgram) -> Compiled:
        raise ArtifactError("it holds code for MLX, which runs only source graphs")


@dataclass(frozen=True)
class MlxProgram:
    program: Program
    device: MlxDevice

    cached = False
    code = None

    def load(self, shared: SharedWeights) -> Executable:
        return LoadedProgram(self.program, shared, self.device)
