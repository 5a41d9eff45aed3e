"""The last resort for a partition: its source graph in a nested session of ONNX Runtime's CPU provider."""

from __future__ import annotations

import ctypes
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime as ort

from ortkiln.errors import ModelError, RefusedRun, Status
from ortkiln.forks import ProcessBound, ProcessLock
from ortkiln.graph.export import detach_weights, exported_name, to_model
from ortkiln.graph.source import Array, SourceGraph, TensorData

if TYPE_CHECKING:
    from ortkiln.backends.iree.device import DeviceArray

_LOG_FATAL_ONLY = 4
# With this status, ONNX Runtime's Python API would move the outer session to the CPU provider for good.
_PROVIDER_FAILED = 11


class CpuRunner:
    """Runs a graph as `Runner` does.

    A session packs a copy of its weights, which a bad request is not worth. So with `doubts_inputs`, until a run has
    succeeded, each is first tried in a session that takes the weights as inputs.
    """

    def __init__(
        self, graph: SourceGraph, threads: int = 0, flushes: bool = False, *, doubts_inputs: bool = False
    ) -> None:
        self._graph, self._weights = detach_weights(graph)
        self._threads, self._flushes, self._doubts_inputs = threads, flushes, doubts_inputs and bool(self._weights)
        self._session: _Session | None = None
        self._lock = ProcessLock()

    def run(self, inputs: Sequence[TensorData], allocate: Callable[[int, tuple[int, ...]], Array]) -> None:
        """Raises `RefusedRun` with the CPU provider's message and status. It writes no output before it has all."""
        feeds = {name: _to_value(tensor) for name, tensor in zip(self._graph.inputs, inputs, strict=True)}
        if self._doubts_inputs:
            with suppress(ModelError):  # Some kernels take only constant weights.
                self._open().run(feeds)
            self._doubts_inputs = False
        values = self._open().run(feeds)
        outputs = [allocate(index, tuple(value.shape())) for index, value in enumerate(values)]
        for output, value in zip(outputs, values, strict=True):
            if output.size:
                _fill(output, np.ctypeslib.as_array((ctypes.c_uint8 * output.nbytes).from_address(value.data_ptr())))

    def _open(self) -> _Session:
        with self._lock:
            session, packs = self._session, not self._doubts_inputs
            if session is None or (session.packs, session.process) != (packs, os.getpid()):
                session = self._session = _Session(
                    self._graph, self._weights, self._threads, self._flushes, packs=packs
                )
            return session


class _Session(ProcessBound):
    """It reads the weights where they lie, so they may be of any size."""

    def __init__(
        self, graph: SourceGraph, weights: Mapping[str, TensorData], threads: int, flushes: bool, *, packs: bool
    ) -> None:
        super().__init__()
        self.packs = packs
        self._outputs = [exported_name(name) for name in graph.outputs]
        self._weights = {name: _to_value(tensor) for name, tensor in weights.items()}
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _LOG_FATAL_ONLY  # The outer session reports the errors.
        # Spinning workers would take the cores from whatever runs next.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.set_denormal_as_zero", str(int(flushes)))
        try:
            if packs and weights:
                # The first call serves the optimizer, with copies. The second has the session drop those.
                options.add_external_initializers(list(self._weights), list(self._weights.values()))
                for name, value in self._weights.items():
                    options.add_initializer(name, value)
            model = to_model(graph, weights) if packs else to_model(replace(graph, inputs=(*graph.inputs, *weights)))
            self._session = ort.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            raise ModelError(f"the CPU provider cannot run these nodes: {error}") from error

    def run(self, feeds: Mapping[str, ort.OrtValue]) -> Sequence[ort.OrtValue]:
        given = {exported_name(name): value for name, value in feeds.items()} | ({} if self.packs else self._weights)
        try:
            return list(self._session.run_with_ort_values(self._outputs, given))
        except Exception as error:
            raise _refusal(str(error)) from error


def _refusal(text: str) -> RefusedRun:
    found = re.match(r"\[ONNXRuntimeError\] : (\d+) : \w+ : (.*)", text, re.DOTALL)
    status, message = (int(found[1]), found[2]) if found else (Status.FAIL, text)
    return RefusedRun(message.strip(), Status.FAIL if status == _PROVIDER_FAILED else status)


def _to_value(tensor: TensorData) -> ort.OrtValue:
    """Without a copy, unless it is on a GPU or misaligned. That also serves the types that NumPy lacks."""
    array = np.require(_on_host(tensor.array), requirements=("C", "A"))
    if tensor.type.per_byte > 1:  # Only the shape and the address are taken from this view, which is too long to read.
        array = np.lib.stride_tricks.as_strided(array, (math.prod(tensor.shape),), (1,)).reshape(tensor.shape)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, int(tensor.type))


def _on_host(array: Array | DeviceArray) -> Array:
    return array if isinstance(array, np.ndarray) else array.to_host()


def _fill(output: Array | DeviceArray, data: Array) -> None:
    if isinstance(output, np.ndarray):
        output.reshape(-1).view(np.uint8)[:] = data
    else:
        output.device.upload(data, output)
