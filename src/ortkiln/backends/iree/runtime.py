"""Runs compiled programs on IREE's CPU drivers."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ortkiln.backends.interface import Allocate, Code, RunFailure, SharedWeights
from ortkiln.backends.iree.callers import SignalSink, caller
from ortkiln.backends.iree.convention import CHECK_FAILED, STATUS_LENGTH, STATUS_SIGNALS
from ortkiln.backends.iree.extension import iree
from ortkiln.backends.iree.spans import count_bytes, find_unusable, find_updates, memory_at, pack_spans, unpack_spans
from ortkiln.backends.iree.weights import load_weights
from ortkiln.backends.iree.workers import open_pool, waking_gently
from ortkiln.errors import InputError
from ortkiln.forks import ProcessBound
from ortkiln.graph.source import Array

if TYPE_CHECKING:
    from ortkiln.backends.iree.profiling import Logbook

_MEMORY = int(iree.MemoryType.DEVICE_LOCAL) | int(iree.MemoryType.HOST_VISIBLE)
_USAGE = int(iree.BufferUsage.DEFAULT) | int(iree.BufferUsage.MAPPING)
# Slots are freed after this many runs of a program that did not use them, or only for far smaller tensors.
_PATIENCE = 256
_FAR_SMALLER = 4


class _Context(ProcessBound):
    """What one run at a time may use: the state of IREE's virtual machine, and the memory for intermediates."""

    def __init__(self, workers: int, module: Any, logbook: Logbook | None) -> None:
        super().__init__()
        pool = self._pool = open_pool(workers)
        self.status = logbook.new_status() if logbook else np.zeros(STATUS_LENGTH, np.int32)
        self.workers, self.signals = workers, SignalSink(self.status)
        self.machine = iree.VmContext(pool.instance, [self.signals.hal_module(pool.instance, pool.device), module])
        self.import_memory = pool.device.allocator.import_host_allocation
        self.status_buffer = self.import_memory(self.status, _MEMORY, _USAGE)
        self.status_words, self.no_results = self.status.data, iree.VmVariantList(0)  # Both save time in each run.
        self.empty()

    def empty(self) -> None:
        # The arguments of the latest run. They serve again while the spans and sizes stay the same.
        self.made_for: tuple[bytes, Sequence[int]] | None = None
        self.arguments: Any = None
        self.copies: list[Array] = []  # of inputs; IREE keeps no memory alive
        self.slots = iree.VmVariantList(0)
        self.bound_bytes = self.most_bytes = 0  # of the inputs and outputs: in `arguments`, and in any run so far
        self.needed_at = 0  # the latest run that came near `most_bytes`


class LoadedProgram:
    def __init__(self, code: Code, shared: SharedWeights, driver: str, threads: int, logbook: Logbook | None) -> None:
        self._workers = 0 if driver == "local-sync" or threads == 1 else threads
        self._returned, self._reusable = code.layout["returned"], dict(code.layout["reusable"])
        self._input_count, self._serial_up_to = code.layout["inputs"], code.layout["serial_up_to"]
        self._logbook, self._runs = logbook, itertools.count(1)
        pool = open_pool(workers := 0 if self._serial_up_to >= 0 else self._workers)
        self._module = iree.VmModule.copy_buffer(pool.instance, code.module)
        self._main = self._module.lookup_function("main")
        # By the number of workers. Making the first now shows whether the module loads.
        self._idle: dict[int, list[_Context]] = {0: [], 1: [], self._workers: []}
        self._idle[workers].append(first := _Context(workers, self._module, logbook))
        self._arrays = load_weights(code.weights, shared)
        self._weights = iree.VmVariantList(len(self._arrays))
        for array in self._arrays:
            self._weights.push_ref(first.import_memory(memory_at(array.ctypes.data, array.nbytes), _MEMORY, _USAGE))

    def run(self, inputs: Sequence[Array], sizes: Sequence[int], outputs: Sequence[Array], allocate: Allocate) -> None:
        self.run_at(pack_spans([*inputs, *outputs]), sizes, allocate)

    def run_at(self, spans: bytes, sizes: Sequence[int], allocate: Allocate | None = None) -> None:
        workers = 0 if (max(sizes) if sizes else 0) <= self._serial_up_to else self._workers
        if not workers and not caller.has_room:
            workers = 1
        idle, delivered_bytes = self._idle[workers], 0
        try:
            while (context := idle.pop()).process != os.getpid():
                pass
        except IndexError:
            context = _Context(workers, self._module, self._logbook)
        # After any other exception the context is dropped, with the slots of a run that may have used up the memory.
        try:
            if context.made_for != (spans, sizes):
                self._bind(context, spans, sizes)
            results = self._invoke(context)
            if allocate:
                delivered_bytes = self._deliver(results, allocate)
        except RunFailure:
            context.status[0] = 0
            self._put_back(context, 0)
            raise
        self._put_back(context, delivered_bytes)

    def _put_back(self, context: _Context, delivered_bytes: int) -> None:
        if context.copies:
            context.arguments, context.copies = None, []
        run, size = next(self._runs), context.bound_bytes + delivered_bytes
        if size * _FAR_SMALLER >= context.most_bytes:
            context.needed_at = run
            if size > context.most_bytes:
                context.most_bytes = size
        self._idle[context.workers].append(context)
        if not run % _PATIENCE:
            self._free_slots(run - _PATIENCE)

    def _free_slots(self, unneeded_since: int) -> None:
        for idle in self._idle.values():
            for context in idle.copy():
                if 0 < context.needed_at <= unneeded_since and context.process == os.getpid():
                    with suppress(ValueError):  # Another thread has just taken it.
                        idle.remove(context)
                        context.empty()
                        idle.insert(0, context)

    def _bind(self, context: _Context, packed: bytes, sizes: Sequence[int]) -> None:
        spans, context.bound_bytes = unpack_spans(packed), count_bytes(packed)
        inputs, outputs = spans[: self._input_count], spans[self._input_count :]
        updates = find_updates(inputs, outputs, self._reusable)
        memories: list[Any] = [memory_at(*span) for span in spans]
        for position in find_unusable(inputs, outputs, updates):
            context.copies.append(np.frombuffer(memories[position], np.uint8).copy())
            memories[position] = context.copies[-1]
        buffers = [context.import_memory(memory, _MEMORY, _USAGE) for memory in memories]
        for source, target in updates.items():  # The program knows an update by the two being one buffer.
            buffers[source] = buffers[self._input_count + target]
        arguments = context.arguments = iree.VmVariantList(len(buffers) + len(sizes) + 4)
        arguments.push_list(self._weights)
        arguments.push_list(context.slots)
        arguments.push_ref(context.status_buffer)
        for buffer in buffers:
            arguments.push_ref(buffer)
        for size in (*sizes, context.workers or 1):
            arguments.push_int(size)
        context.made_for = None if context.copies else (packed, sizes)

    def _invoke(self, context: _Context) -> Any:
        results, status = iree.VmVariantList(0) if self._returned else context.no_results, context.status_words
        if self._serial_up_to < 0:  # as it is for every program with a loop
            status[STATUS_SIGNALS] = caller.handles_signals
        try:
            if self._logbook:
                with waking_gently(), self._logbook.recording(context.status):
                    context.machine.invoke(self._main, context.arguments, results)
            elif context.workers:
                with waking_gently():
                    context.machine.invoke(self._main, context.arguments, results)
            else:
                context.machine.invoke(self._main, context.arguments, results)
        except Exception as error:
            context.signals.raise_caught()
            if check := re.search(rf"{CHECK_FAILED} (\d+)", str(error)):
                raise RunFailure(status[0] - 1 if status[0] else int(check[1])) from None
            if "RESOURCE_EXHAUSTED" in str(error):
                raise InputError("there is not enough memory for a run with these inputs") from error
            raise
        if status[0]:
            raise RunFailure(status[0] - 1)
        return results

    def _deliver(self, results: Any, allocate: Allocate) -> int:
        """Returns the number of bytes."""
        at = size = 0
        for position, rank in self._returned:
            output = allocate(position, tuple(results.get_variant(at + 1 + axis) for axis in range(rank)))
            if output.size:
                source = results.get_as_object(at, iree.HalBuffer).map().asarray([output.nbytes], np.dtype(np.uint8))
                output.reshape(-1).view(np.uint8)[:] = source
            at, size = at + 1 + rank, size + output.nbytes
        return size
