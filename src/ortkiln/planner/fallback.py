"""The last resort for a partition: its source graph in a nested session of ONNX Runtime's CPU provider."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime as ort

from ortkiln.errors import InputError, ModelError
from ortkiln.forks import ProcessBound
from ortkiln.graph.source import Array, SourceGraph, TensorData

if TYPE_CHECKING:
    from ortkiln.backends.iree.hardware import DeviceArray

_LOG_FATAL_ONLY = 4


class CpuRunner(ProcessBound):
    """Runs a graph as `Runner` does. Tensors travel by address, which also serves the types that NumPy lacks."""

    def __init__(self, graph: SourceGraph, threads: int = 0) -> None:
        from ortkiln.graph.export import exported_name, to_model

        super().__init__()
        self._inputs = [exported_name(name) for name in graph.inputs]
        self._outputs = [exported_name(name) for name in graph.outputs]
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _LOG_FATAL_ONLY  # The outer session reports the errors.
        # Spinning workers would take the cores from whatever runs next.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            model = to_model(graph).SerializeToString()
            self._session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            raise ModelError(f"the CPU provider cannot run these nodes: {error}") from error

    def run(self, inputs: Sequence[TensorData], allocate: Callable[[int, tuple[int, ...]], Array]) -> None:
        binding = self._session.io_binding()
        arrays = [_on_host(tensor.array) for tensor in inputs]
        for name, tensor, array in zip(self._inputs, inputs, arrays, strict=True):
            binding.bind_input(name, "cpu", 0, int(tensor.type), tensor.shape, array.ctypes.data)
        for name in self._outputs:
            binding.bind_output(name)
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise InputError(str(error)) from error
        for index, value in enumerate(binding.get_outputs()):
            output = allocate(index, tuple(value.shape()))
            if output.size:
                _fill(output, np.ctypeslib.as_array((ctypes.c_uint8 * output.nbytes).from_address(value.data_ptr())))


def _on_host(array: Array | DeviceArray) -> Array:
    return array if isinstance(array, np.ndarray) else array.to_host()


def _fill(output: Array | DeviceArray, data: Array) -> None:
    if isinstance(output, np.ndarray):
        output.reshape(-1).view(np.uint8)[:] = data
    else:
        output.gpu.upload(data, output)
