"""Runs compiled programs on IREE's CPU drivers."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ortkiln.backends.interface import Allocate, Code, RunFailure, SharedWeights
from ortkiln.backends.iree.convention import CHECK_FAILED, STATUS_LENGTH
from ortkiln.backends.iree.extension import iree
from ortkiln.backends.iree.spans import find_unusable, find_updates, memory_at, pack_spans, unpack_spans
from ortkiln.backends.iree.weights import load_weights
from ortkiln.backends.iree.workers import open_device, waking_gently
from ortkiln.errors import InputError
from ortkiln.graph.source import Array

if TYPE_CHECKING:
    from ortkiln.backends.iree.profiling import Logbook

_MEMORY = int(iree.MemoryType.DEVICE_LOCAL) | int(iree.MemoryType.HOST_VISIBLE)
_USAGE = int(iree.BufferUsage.DEFAULT) | int(iree.BufferUsage.MAPPING)


class _Context:
    """What one run at a time may use: the state of IREE's virtual machine, and the memory for intermediates."""

    def __init__(self, threads: int, module: Any, logbook: Logbook | None) -> None:
        instance, device = open_device(threads, os.getpid())
        self.machine = iree.VmContext(instance, [iree.create_hal_module(instance, device), module])
        self.threads, self.slots = threads, iree.VmVariantList(0)
        self.status = logbook.new_status() if logbook else np.zeros(STATUS_LENGTH, np.int32)
        self.status_buffer = device.allocator.import_host_allocation(self.status, _MEMORY, _USAGE)
        # The arguments of the latest run. They serve again while the spans and sizes stay the same.
        self.arguments: Any = None
        self.copies: list[Array] = []  # of inputs; IREE keeps no memory alive
        self.made_for: tuple[bytes, Sequence[int]] | None = None


class LoadedProgram:
    def __init__(self, code: Code, shared: SharedWeights, driver: str, threads: int, logbook: Logbook | None) -> None:
        self._threads, self._process = 1 if driver == "local-sync" else threads, os.getpid()
        instance, device = open_device(1, self._process)
        self._import = device.allocator.import_host_allocation
        self._module = iree.VmModule.copy_buffer(instance, code.module)
        self._main = self._module.lookup_function("main")
        self._arrays = load_weights(code.weights, shared)
        self._weights = iree.VmVariantList(len(self._arrays))
        for array in self._arrays:
            self._weights.push_ref(self._import(memory_at(array.ctypes.data, array.nbytes), _MEMORY, _USAGE))
        self._returned, self._reusable = code.layout["returned"], dict(code.layout["reusable"])
        self._input_count, self._serial_up_to = code.layout["inputs"], code.layout["serial_up_to"]
        self._logbook = logbook
        # By the number of threads. Making the first now shows whether the module loads.
        self._idle: dict[int, list[_Context]] = {1: [], self._threads: []}
        first = 1 if self._serial_up_to >= 0 else self._threads
        self._idle[first].append(_Context(first, self._module, logbook))

    def run(self, inputs: Sequence[Array], sizes: Sequence[int], outputs: Sequence[Array], allocate: Allocate) -> None:
        self.run_at(pack_spans([*inputs, *outputs]), sizes, allocate)

    def run_at(self, spans: bytes, sizes: Sequence[int], allocate: Allocate | None = None) -> None:
        if os.getpid() != self._process:
            self._move_to_this_process()
        threads = 1 if max(sizes, default=0) <= self._serial_up_to else self._threads
        idle = self._idle[threads]
        try:
            context = idle.pop()
        except IndexError:
            context = _Context(threads, self._module, self._logbook)
        try:
            if context.made_for != (spans, sizes):
                self._bind(context, spans, sizes)
            results = self._invoke(context)
            if allocate:
                self._deliver(results, allocate)
        finally:
            if not context.made_for:
                context.arguments, context.copies = None, []
            idle.append(context)

    def _move_to_this_process(self) -> None:
        """The parent's workers do not exist after a fork. Releasing what refers to them could wait for them."""
        _inherited.append(self._idle)
        self._idle, self._process = {threads: [] for threads in self._idle}, os.getpid()

    def _bind(self, context: _Context, packed: bytes, sizes: Sequence[int]) -> None:
        spans, context.made_for = unpack_spans(packed), None
        inputs, outputs = spans[: self._input_count], spans[self._input_count :]
        updates = find_updates(inputs, outputs, self._reusable)
        memories: list[Any] = [memory_at(*span) for span in spans]
        for position in find_unusable(inputs, outputs, updates):
            context.copies.append(np.frombuffer(memories[position], np.uint8).copy())
            memories[position] = context.copies[-1]
        buffers = [self._import(memory, _MEMORY, _USAGE) for memory in memories]
        for source, target in updates.items():  # The program knows an update by the two being one buffer.
            buffers[source] = buffers[self._input_count + target]
        arguments = context.arguments = iree.VmVariantList(len(buffers) + len(sizes) + 4)
        arguments.push_list(self._weights)
        arguments.push_list(context.slots)
        arguments.push_ref(context.status_buffer)
        for buffer in buffers:
            arguments.push_ref(buffer)
        for size in (*sizes, context.threads):
            arguments.push_int(size)
        context.made_for = None if context.copies else (packed, sizes)

    def _invoke(self, context: _Context) -> Any:
        results, status = iree.VmVariantList(0), context.status
        status[0] = 0
        try:
            if self._logbook:
                with waking_gently(), self._logbook.recording(status):
                    context.machine.invoke(self._main, context.arguments, results)
            elif context.threads > 1:
                with waking_gently():
                    context.machine.invoke(self._main, context.arguments, results)
            else:
                context.machine.invoke(self._main, context.arguments, results)
        except Exception as error:
            if check := re.search(rf"{CHECK_FAILED} (\d+)", str(error)):
                raise RunFailure(int(status[0]) - 1 if status[0] else int(check[1])) from None
            if "RESOURCE_EXHAUSTED" in str(error):
                raise InputError("there is not enough memory for a run with these inputs") from error
            raise
        if status[0]:
            raise RunFailure(int(status[0]) - 1)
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
