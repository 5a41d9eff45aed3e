"""Runs compiled programs on IREE's CPU drivers."""

from __future__ import annotations

import ctypes
import os
import re
import threading
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ortkiln.backends.interface import Allocate, Code, RunFailure, SharedWeights
from ortkiln.backends.iree.convention import CHECK_FAILED, STACK_BYTES
from ortkiln.backends.iree.extension import iree
from ortkiln.backends.iree.weights import load_weights
from ortkiln.errors import InputError
from ortkiln.graph.source import Array

if TYPE_CHECKING:
    from ortkiln.backends.iree.profiling import Logbook

_MEMORY = int(iree.MemoryType.DEVICE_LOCAL) | int(iree.MemoryType.HOST_VISIBLE)
_USAGE = int(iree.BufferUsage.DEFAULT) | int(iree.BufferUsage.MAPPING)
# Long enough to bridge the gap between two runs in a Python loop, short enough not to hold up whatever runs next.
_SPIN_MICROSECONDS = 200

_flags_lock = threading.Lock()


@cache
def _open_device(driver: str, threads: int, process: int) -> tuple[Any, Any]:
    """Sessions with the same number of threads share their workers. A forked process needs its own."""
    with _flags_lock:
        iree.parse_flags(
            f"--task_topology_group_count={threads}",
            f"--task_worker_spin_us={_SPIN_MICROSECONDS}",
            f"--task_worker_stack_size={2 * STACK_BYTES}",
        )
        device = iree.create_hal_driver(driver).create_default_device()
        return iree.VmInstance(), device


class _Context:
    """What one run at a time may use: the state of IREE's virtual machine, and the memory for intermediates."""

    def __init__(self, instance: Any, device: Any, module: Any, logbook: Logbook | None) -> None:
        self.machine = iree.VmContext(instance, [iree.create_hal_module(instance, device), module])
        self.slots = iree.VmVariantList(0)
        self.status = logbook.new_status() if logbook else np.zeros(1, np.int32)
        self.status_buffer = device.allocator.import_host_allocation(self.status, _MEMORY, _USAGE)


class LoadedProgram:
    def __init__(self, code: Code, shared: SharedWeights, driver: str, threads: int, logbook: Logbook | None) -> None:
        # One worker would only add the wait for it.
        driver, self._threads = ("local-sync", 1) if driver == "local-sync" or threads == 1 else (driver, threads)
        self._process = os.getpid()
        self._driver = driver
        self._instance, self._device = _open_device(driver, self._threads, self._process)
        self._import = self._device.allocator.import_host_allocation
        self._module = iree.VmModule.copy_buffer(self._instance, code.module)
        self._main = self._module.lookup_function("main")
        self._arrays = load_weights(code.weights, shared)
        self._weights = iree.VmVariantList(len(self._arrays))
        for array in self._arrays:
            self._weights.push_ref(self._import(_as_writable(array), _MEMORY, _USAGE))
        self._returned, self._reusable = code.layout["returned"], dict(code.layout["reusable"])
        self._logbook = logbook
        self._idle = [_Context(self._instance, self._device, self._module, self._logbook)]

    def run(self, inputs: Sequence[Array], sizes: Sequence[int], outputs: Sequence[Array], allocate: Allocate) -> None:
        if os.getpid() != self._process:
            self._move_to_this_process()
        try:
            context = self._idle.pop()
        except IndexError:
            context = _Context(self._instance, self._device, self._module, self._logbook)
        try:
            results = self._invoke(context, self._buffers(inputs, outputs), sizes)
            if self._returned:
                self._deliver(results, allocate)
        finally:
            self._idle.append(context)

    def _move_to_this_process(self) -> None:
        """The parent's workers do not exist after a fork. Releasing what refers to them could wait for them."""
        _inherited.append(list(self._idle))
        self._instance, self._device = _open_device(self._driver, self._threads, os.getpid())
        self._idle, self._process = [], os.getpid()

    def _buffers(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Any]:
        """An input is copied if it is misaligned or an output is bound to its memory, unless that output updates it."""
        results = [self._import(array, _MEMORY, _USAGE) for array in outputs]
        buffers = []
        for position, (array, shared) in enumerate(zip(inputs, _overlaps(inputs, outputs), strict=True)):
            if shared and shared == [self._reusable.get(position)] and _is_same(array, outputs[shared[0]]):
                buffers.append(results[shared[0]])
            else:
                buffers.append(
                    self._import(array.copy() if shared or not array.flags.aligned else array, _MEMORY, _USAGE)
                )
        return buffers + results

    def _invoke(self, context: _Context, buffers: Sequence[Any], sizes: Sequence[int]) -> Any:
        arguments, results = iree.VmVariantList(len(buffers) + len(sizes) + 4), iree.VmVariantList(0)
        arguments.push_list(self._weights)
        arguments.push_list(context.slots)
        arguments.push_ref(context.status_buffer)
        for buffer in buffers:
            arguments.push_ref(buffer)
        for size in (*sizes, self._threads):
            arguments.push_int(size)
        context.status[0] = 0
        try:
            if self._logbook:
                with self._logbook.recording(context.status):
                    context.machine.invoke(self._main, arguments, results)
            else:
                context.machine.invoke(self._main, arguments, results)
        except Exception as error:
            if check := re.search(rf"{CHECK_FAILED} (\d+)", str(error)):
                raise RunFailure(int(context.status[0]) - 1 if context.status[0] else int(check[1])) from None
            if "RESOURCE_EXHAUSTED" in str(error):
                raise InputError("there is not enough memory for a run with these inputs") from error
            raise
        if context.status[0]:
            raise RunFailure(int(context.status[0]) - 1)
        return results

    def _deliver(self, results: Any, allocate: Allocate) -> None:
        at = 0
        for position, rank in self._returned:
            output = allocate(position, tuple(results.get_variant(at + 1 + axis) for axis in range(rank)))
            if output.size:
                source = results.get_as_object(at, iree.HalBuffer).map().asarray([output.nbytes], np.dtype(np.uint8))
                output.reshape(-1).view(np.uint8)[:] = source
            at += 1 + rank


_inherited: list[object] = []


def _as_writable(array: Array) -> Any:
    """IREE imports only writable memory, although kernels never write to weights."""
    return (ctypes.c_char * array.nbytes).from_address(array.ctypes.data)


def _address(array: Array) -> int:
    """Three times as fast as `array.ctypes.data`."""
    if array.flags.writeable and array.size:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    return array.ctypes.data


def _is_same(a: Array, b: Array) -> bool:
    return a.shape == b.shape and _address(a) == _address(b)


def _overlaps(inputs: Sequence[Array], outputs: Sequence[Array]) -> list[list[int]]:
    """For each input, the outputs that the caller has bound to any of its memory."""
    if len(inputs) * len(outputs) <= 16:
        return [[at for at, output in enumerate(outputs) if np.may_share_memory(x, output)] for x in inputs]
    spans = np.array([(_address(array), array.nbytes) for array in (*inputs, *outputs)], np.uint64)
    starts, ends, count = spans[:, 0], spans.sum(1), len(inputs)
    overlaps: list[list[int]] = [[] for _ in inputs]
    for source, at in np.argwhere(
        (starts[:count, None] < ends[count:]) & (starts[count:] < ends[:count, None])
    ).tolist():
        overlaps[source].append(at)
    return overlaps
