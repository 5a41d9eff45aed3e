"""Runs compiled programs on a GPU."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortkiln.backends.interface import Allocate, Code, RunFailure, SharedWeights
from ortkiln.backends.iree.callers import SignalSink, caller
from ortkiln.backends.iree.convention import CHECK_FAILED, STATUS_LENGTH, STATUS_SIGNALS
from ortkiln.backends.iree.extension import iree
from ortkiln.backends.iree.gpu.convention import FEWEST_ITERATIONS, MOST_ELEMENTS, TOO_LARGE, TOO_LONG
from ortkiln.backends.iree.hardware import DeviceArray, Gpu
from ortkiln.backends.timeline import Invocation, Timeline
from ortkiln.errors import InputError
from ortkiln.forks import ProcessBound, ProcessLock
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.source import Array
from ortkiln.graph.structure import constant_keys

_LIMITS = {
    TOO_LARGE: f"a tensor has more than {MOST_ELEMENTS:,} elements, or on Vulkan 4 GiB, which is too large for {{}}",
    TOO_LONG: f"a thread would loop more than {FEWEST_ITERATIONS:,} times, which the driver of {{}} cuts short",
    "in staging buffer": "more kernels are queued on {} than IREE's Metal driver has room for",
    "RESOURCE_EXHAUSTED": "{} has not enough memory for a run with these inputs",
}


class LoadedProgram(ProcessBound):
    """Runs take turns. They would anyway on the device's queue, and so one set of intermediates serves them all."""

    def __init__(self, code: Code, shared: SharedWeights, gpu: Gpu, timeline: Timeline | None) -> None:
        super().__init__()
        gpu.enter()
        self._gpu, self._timeline = gpu, timeline
        module = iree.VmModule.copy_buffer(gpu.instance, code.module)
        self._main = module.lookup_function("main")
        self._weights, self._slots = iree.VmVariantList(len(code.weights)), iree.VmVariantList(0)
        for key, weight in zip(constant_keys(code.weights), code.weights, strict=True):
            if key not in shared:
                shared[key] = gpu.upload(constant_value(weight))
            self._weights.push_ref(shared[key].buffer)
        # Attributes are released in order. This one keeps the device open until the lists above have freed theirs.
        self._status_buffer = gpu.allocate_on_host(code.layout["status_bytes"])
        self._status = self._status_buffer.map().asarray([STATUS_LENGTH], np.dtype(np.int32))
        self._signals = SignalSink(self._status)
        self._machine = iree.VmContext(gpu.instance, [self._signals.hal_module(gpu.instance, gpu.device), module])
        self._returned, self._reusable = code.layout["returned"], dict(code.layout["reusable"])
        self._most_iterations = FEWEST_ITERATIONS if gpu.info.is_software else 2**62
        self._stand_ins: dict[int, DeviceArray] = {}  # for the arguments that are not on the device, by position
        self._lock = ProcessLock()

    def run(
        self,
        inputs: Sequence[Array | DeviceArray],
        sizes: Sequence[int],
        outputs: Sequence[Array | DeviceArray],
        allocate: Allocate,
    ) -> None:
        gpu = self._gpu
        gpu.enter()
        with self._lock:
            start = time.perf_counter()
            targets = [
                output if isinstance(output, DeviceArray) else self._stand_in(position, output)
                for position, output in enumerate(outputs, len(inputs))
            ]
            sources = [self._source(position, array, targets) for position, array in enumerate(inputs)]
            results = self._invoke([*sources, *targets], sizes)
            for output, target in zip(outputs, targets, strict=True):
                self._deliver(target, output)
            at = 0
            for position, rank in self._returned:
                output = allocate(position, tuple(results.get_variant(at + 1 + axis) for axis in range(rank)))
                buffer = results.get_as_object(at, iree.HalBuffer)
                self._deliver(DeviceArray(gpu, buffer, output.shape, output.dtype), output)
                at += 1 + rank
            if self._timeline is not None:
                self._timeline.append(Invocation(start, time.perf_counter(), 0, True, list))

    def _stand_in(self, position: int, like: Array | DeviceArray) -> DeviceArray:
        """Kept between runs, since allocating on a GPU is slow."""
        kept = self._stand_ins.get(position)
        if kept is None or kept.nbytes < like.nbytes:
            kept = self._stand_ins[position] = self._gpu.allocate(like.shape, like.dtype)
        return DeviceArray(self._gpu, kept.buffer, like.shape, like.dtype)

    def _source(self, position: int, array: Array | DeviceArray, targets: Sequence[DeviceArray]) -> DeviceArray:
        """An input is copied if an output is bound to its memory, unless that output updates it."""
        if not isinstance(array, DeviceArray):
            return self._gpu.upload(array, self._stand_in(position, array))
        bound = [at for at, target in enumerate(targets) if target.buffer is array.buffer]
        if not bound or (bound == [self._reusable.get(position)] and targets[bound[0]].shape == array.shape):
            return array
        self._gpu.copy(array, copy := self._stand_in(position, array))
        return copy

    def _deliver(self, result: DeviceArray, output: Array | DeviceArray) -> None:
        if isinstance(output, DeviceArray):
            self._gpu.copy(result, output)  # nothing, if they are the same
        else:
            self._gpu.download(result, output)

    def _invoke(self, tensors: Sequence[DeviceArray], sizes: Sequence[int]) -> Any:
        arguments, results = iree.VmVariantList(len(tensors) + len(sizes) + 4), iree.VmVariantList(0)
        arguments.push_list(self._weights)
        arguments.push_list(self._slots)
        for buffer in (self._status_buffer, *(tensor.buffer for tensor in tensors)):
            arguments.push_ref(buffer)
        for size in (*sizes, self._most_iterations):
            arguments.push_int(size)
        self._status[0], self._status[STATUS_SIGNALS] = 0, caller.handles_signals
        stopped = None
        try:
            self._machine.invoke(self._main, arguments, results)
        except Exception as error:
            self._signals.raise_caught()
            stopped = error
        if self._status[0]:  # a bad value that an earlier kernel found comes first
            raise RunFailure(int(self._status[0]) - 1)
        if stopped:
            raise self._explain(stopped)
        return results

    def _explain(self, error: Exception) -> Exception:
        if check := re.search(rf"{CHECK_FAILED} (\d+)", str(error)):
            return RunFailure(int(check[1]))
        problems = (problem for sign, problem in _LIMITS.items() if sign in str(error))
        return next((InputError(problem.format(self._gpu.info.name)) for problem in problems), error)
