"""Runs host programs on IREE's runtime."""

from __future__ import annotations

import re
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortkiln.backends.interface import Allocate, RunFailure, SharedWeights, StoredProgram
from ortkiln.backends.iree.convention import CHECK_FAILED, REPLAY, STATUS_PROFILED, STATUS_SIGNALS, arrange_arguments
from ortkiln.backends.iree.device import Allocation, ContextBound, DeviceArray, HalDevice
from ortkiln.backends.iree.extension import iree
from ortkiln.backends.iree.laps import Laps
from ortkiln.backends.iree.recordings import RecordedRuns
from ortkiln.backends.iree.signals import SignalSink
from ortkiln.backends.timeline import Invocation, Timeline
from ortkiln.errors import InputError
from ortkiln.forks import ProcessLock
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.source import Array
from ortkiln.graph.structure import constant_keys

_LIMITS = {
    "in staging buffer": "more kernels are queued on {} than IREE's Metal driver has room for",
    "RESOURCE_EXHAUSTED": "{} has not enough memory for a run with these inputs",
}


class HostProgram(ContextBound):
    """Runs take turns. They would anyway on the device's queue, and so one set of intermediates serves them all."""

    def __init__(
        self,
        code: StoredProgram,
        shared: SharedWeights,
        device: HalDevice,
        timeline: Timeline | None,
        limits: Mapping[int, str] = {},
    ) -> None:
        """`limits` has the message for each failure below 0, with a place for the device's name."""
        super().__init__(device.context())
        self._device, self._timeline, self._limits = device, timeline, limits
        with self._context:
            self._load(code, shared)

    def _load(self, code: StoredProgram, shared: SharedWeights) -> None:
        device = self._device
        module = iree.VmModule.copy_buffer(device.instance, code.module)
        self._main = module.lookup_function("main")
        self._replay = module.lookup_function(REPLAY) if self._timeline is None else None
        self._recordings = RecordedRuns(self._context)
        self._weights, self._slots = iree.VmVariantList(len(code.weights)), iree.VmVariantList(0)
        for key, weight in zip(constant_keys(code.weights), code.weights, strict=True):
            if key not in shared:
                shared[key] = device.upload(constant_value(weight))
            self._weights.push_ref(shared[key].buffer.hal)
        # Attributes are released in order. This one keeps the device open until the lists above have freed theirs.
        self._status_buffer = device.allocate_on_host(code.layout["status_bytes"])
        self._status = self._status_buffer.map().asarray([code.layout["status_bytes"] // 4], np.dtype(np.int32))
        self._status[STATUS_PROFILED] = self._timeline is not None
        self._laps = Laps(code.layout, self._status)
        self._signals = SignalSink(self._status, self._laps.hear)
        self._machine = iree.VmContext(device.instance, [self._signals.hal_module(device.instance, device.hal), module])
        self._returned, self._reusable = code.layout["returned"], dict(code.layout["reusable"])
        self._stand_ins: dict[int, DeviceArray] = {}  # for the arguments that are not on the device, by position
        self._lock = device.shared_turns or ProcessLock()

    def run(
        self,
        inputs: Sequence[Array | DeviceArray],
        sizes: Sequence[int],
        outputs: Sequence[Array | DeviceArray],
        allocate: Allocate,
    ) -> None:
        try:
            with self._device.context():
                self._run(inputs, sizes, outputs, allocate)
        except BaseException as error:
            # The error may outlive the device, and IREE's lists in its frames would then free their buffers too late.
            traceback.clear_frames(error.__traceback__)
            raise

    def _run(
        self,
        inputs: Sequence[Array | DeviceArray],
        sizes: Sequence[int],
        outputs: Sequence[Array | DeviceArray],
        allocate: Allocate,
    ) -> None:
        device = self._device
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
                buffer = Allocation(results.get_as_object(at, iree.HalBuffer), self._context)
                self._deliver(DeviceArray(device, buffer, output.shape, output.dtype), output)
                at += 1 + rank
            if self._timeline is not None:
                self._timeline.append(Invocation(start, time.perf_counter(), self._laps.take().copy))

    def _stand_in(self, position: int, like: Array | DeviceArray) -> DeviceArray:
        """Kept between runs, since allocating on a GPU is slow."""
        kept = self._stand_ins.get(position)
        if kept is None or kept.nbytes < like.nbytes:
            kept = self._stand_ins[position] = self._device.allocate(like.shape, like.dtype)
        return DeviceArray(self._device, kept.buffer, like.shape, like.dtype)

    def _source(self, position: int, array: Array | DeviceArray, targets: Sequence[DeviceArray]) -> DeviceArray:
        """An input is copied if an output is bound to its memory, unless that output updates it."""
        if not isinstance(array, DeviceArray):
            return self._device.upload(array, self._stand_in(position, array))
        bound = [at for at, target in enumerate(targets) if target.buffer is array.buffer]
        if not bound or (bound == [self._reusable.get(position)] and targets[bound[0]].shape == array.shape):
            return array
        self._device.copy(array, copy := self._stand_in(position, array))
        return copy

    def _deliver(self, result: DeviceArray, output: Array | DeviceArray) -> None:
        if isinstance(output, DeviceArray):
            self._device.copy(result, output)  # nothing, if they are the same
        else:
            self._device.download(result, output)

    def _invoke(self, tensors: Sequence[DeviceArray], sizes: Sequence[int]) -> Any:
        buffers = [tensor.buffer for tensor in tensors]
        if recording := self._recordings.find(buffers, sizes):
            (arguments := iree.VmVariantList(1)).push_ref(recording.commands)
            self._call(self._replay, arguments)
            return recording.results
        results = self._call(self._main, self._list_arguments(buffers, sizes))
        if self._replay:
            self._recordings.keep(buffers, sizes, results)
        return results

    def _list_arguments(self, buffers: Sequence[Allocation], sizes: Sequence[int]) -> Any:
        listed = arrange_arguments(
            weights=self._weights,
            slots=self._slots,
            status=self._status_buffer,
            tensors=[buffer.hal for buffer in buffers],
            sizes=sizes,
            threads=self._device.threads,
            most_iterations=self._device.most_iterations,
        )
        arguments = iree.VmVariantList(len(listed))
        for argument in listed:
            if isinstance(argument, int):
                arguments.push_int(argument)
            elif isinstance(argument, iree.VmVariantList):
                arguments.push_list(argument)
            else:
                arguments.push_ref(argument)
        return arguments

    def _call(self, function: Any, arguments: Any) -> Any:
        self._status[0], self._status[STATUS_SIGNALS] = 0, threading.current_thread() is threading.main_thread()
        results, stopped = iree.VmVariantList(0), None
        try:
            self._machine.invoke(function, arguments, results)
        except Exception as error:
            stopped = error
            self._laps.take()
        self._signals.raise_caught()
        if self._status[0]:  # a bad value that an earlier kernel found comes first
            raise RunFailure(int(self._status[0]) - 1)
        if stopped:
            raise self._explain(stopped)
        return results

    def _explain(self, error: Exception) -> Exception:
        if check := re.search(rf"{CHECK_FAILED} (-?\d+)", str(error)):
            limit = self._limits.get(failure := int(check[1]))
            return InputError(limit.format(self._device.name)) if limit else RunFailure(failure)
        problems = (problem for sign, problem in _LIMITS.items() if sign in str(error))
        return next((InputError(problem.format(self._device.name)) for problem in problems), error)
