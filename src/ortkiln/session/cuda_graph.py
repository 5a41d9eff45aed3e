"""Sessions whose runs replay a captured CUDA graph."""

from __future__ import annotations

import threading

import numpy as np
import onnxruntime as ort

from ortkiln.engines.capture import capturing, device_work
from ortkiln.engines.engines import Engines
from ortkiln.engines.names import compiled_for
from ortkiln.engines.runner import SessionRunner
from ortkiln.errors import OptionError
from ortkiln.graph.source import Array
from ortkiln.models.model import Model
from ortkiln.session.buffers import Buffers


def check_cuda_graph(model: Model, engines: Engines) -> None:
    """Holds the options to what a replay needs: the same work, on one stream, with no node left on the CPU."""
    wanting = {name for name, options in engines.vendors.items() if getattr(options, "cuda_graph", False)}
    if not wanting:
        return
    if not (model.origin or engines.selection.required):
        raise OptionError("cuda_graph needs one required back end, such as backend='cuda', or a compiled model")
    if wanting.isdisjoint([compiled_for(model)] if model.origin else engines.selection.names):
        return
    if engines.common.parallel_execution:
        raise OptionError("cuda_graph needs sequential execution, but parallel_execution is on")
    for name, size in model.dynamic_sizes():
        if size not in engines.common.dims:
            raise OptionError(
                f"cuda_graph needs fixed shapes, but input {name!r} has the size {size or '?'!r}; set dims"
            )


class CudaGraph:
    """A captured graph replays with the addresses that it first saw, so all runs of a session share device buffers."""

    def __init__(self, runner: SessionRunner, like: Buffers, device: str, device_id: int) -> None:
        self._runner, self._lock = runner, threading.Lock()
        self._thread = threading.local()  # ONNX Runtime captures again for each thread.
        self._mirrors: dict[str, ort.OrtValue] = {}
        with device_work(runner.backend):
            self._binding = runner.session.io_binding()
            for name, array in (like.inputs | like.outputs).items():
                self._mirrors[name] = ort.OrtValue.ortvalue_from_shape_and_type(
                    [array.nbytes], np.uint8, device, device_id
                )
            for arrays, bind in (like.inputs, self._binding.bind_input), (like.outputs, self._binding.bind_output):
                for name, array in arrays.items():
                    bind(name, device, device_id, int(like.types[name]), array.shape, self._mirrors[name].data_ptr())

    def run(self, buffers: Buffers) -> None:
        is_captured = getattr(self._thread, "is_captured", False)
        with self._lock, device_work(self._runner.backend) if is_captured else capturing():
            for name, array in buffers.inputs.items():
                self._mirrors[name].update_inplace(_bytes(array))
            self._runner.session.run_with_iobinding(self._binding)
            for name, array in buffers.outputs.items():
                _bytes(array)[:] = self._mirrors[name].numpy()
        self._thread.is_captured = True


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
