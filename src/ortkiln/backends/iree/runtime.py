"""Runs compiled programs on IREE's CPU drivers."""

from __future__ import annotations

import ctypes
import os
import re
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

# The extension module behind `iree.runtime`. That package imports ml_dtypes, which can take over a second.
from iree._runtime.libs import _runtime as iree

from ortkiln.backends.interface import Allocate, Program, RunFailure
from ortkiln.backends.iree.lower.host import CHECK_FAILED
from ortkiln.backends.iree.lower.library import STACK_BYTES
from ortkiln.backends.iree.profiling import Logbook
from ortkiln.backends.iree.weights import load_weights
from ortkiln.errors import InputError
from ortkiln.graph.core import Tensor
from ortkiln.graph.source import Array

_MEMORY = int(iree.MemoryType.DEVICE_LOCAL) | int(iree.MemoryType.HOST_VISIBLE)
_USAGE = int(iree.BufferUsage.DEFAULT) | int(iree.BufferUsage.MAPPING)
# Long enough to bridge the gap between two runs in a Python loop, short enough not to hold up whatever runs next.
_SPIN_MICROSECONDS = 200

_flags_lock = threading.Lock()
iree.disable_leak_checker()  # or sessions that are alive at exit print a long report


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
    def __init__(self, program: Program, module: bytes, weights: Sequence[Tensor], driver: str, threads: int) -> None:
        # One worker would only add the wait for it.
        driver, self._threads = ("local-sync", 1) if driver == "local-sync" or threads == 1 else (driver, threads)
        self._process = os.getpid()
        self._driver = driver
        self._instance, self._device = _open_device(driver, self._threads, self._process)
        self._import = self._device.allocator.import_host_allocation
        self._module = iree.VmModule.copy_buffer(self._instance, module)
        self._main = self._module.lookup_function("main")
        self._arrays = load_weights(weights)
        self._weights = iree.VmVariantList(len(weights))
        for array in self._arrays:
            self._weights.push_ref(self._import(_as_writable(array), _MEMORY, _USAGE))
        shapes = enumerate(program.output_shapes)
        self._returned = [(position, len(shape)) for position, shape in shapes if not program.in_place[position]]
        self._logbook = None if program.timeline is None else Logbook(program.graph, program.timeline)
        self._idle = [_Context(self._instance, self._device, self._module, self._logbook)]

    def run(self, inputs: Sequence[Array], sizes: Sequence[int], outputs: Sequence[Array], allocate: Allocate) -> None:
        if os.getpid() != self._process:
            self._move_to_this_process()
        try:
            context = self._idle.pop()
        except IndexError:
            context = _Context(self._instance, self._device, self._module, self._logbook)
        try:
            results = self._invoke(context, [*_safe_to_read(inputs, outputs), *outputs], sizes)
            if self._returned:
                self._deliver(results, allocate)
        finally:
            self._idle.append(context)

    def _move_to_this_process(self) -> None:
        """The parent's workers do not exist after a fork. Releasing what refers to them could wait for them."""
        _inherited.append(list(self._idle))
        self._instance, self._device = _open_device(self._driver, self._threads, os.getpid())
        self._idle, self._process = [], os.getpid()

    def _invoke(self, context: _Context, arrays: Sequence[Array], sizes: Sequence[int]) -> Any:
        arguments, results = iree.VmVariantList(len(arrays) + len(sizes) + 4), iree.VmVariantList(0)
        arguments.push_list(self._weights)
        arguments.push_list(context.slots)
        arguments.push_ref(context.status_buffer)
        for array in arrays:
            arguments.push_ref(self._import(array, _MEMORY, _USAGE))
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


def _safe_to_read(inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
    """Copies the inputs whose elements are misaligned, and those to whose memory the caller has bound an output."""
    if len(inputs) * len(outputs) <= 16:
        shared = [any(np.may_share_memory(array, output) for output in outputs) for array in inputs]
    else:
        starts, given = (np.array([array.ctypes.data for array in arrays], np.uint64) for arrays in (outputs, inputs))
        ends = starts + np.array([output.nbytes for output in outputs], np.uint64)
        given_ends = given + np.array([array.nbytes for array in inputs], np.uint64)
        shared = [bool(row.any()) for row in (given[:, None] < ends) & (starts < given_ends[:, None])]
    return [x.copy() if overlaps or not x.flags.aligned else x for x, overlaps in zip(inputs, shared, strict=True)]
