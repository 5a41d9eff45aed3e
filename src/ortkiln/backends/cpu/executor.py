"""Loads programs into the executor, which is in the plugin library."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakValueDictionary, finalize

import numpy as np

from ortkiln.artifacts.archive import OpenArchive
from ortkiln.backends.cpu.profiler import Recording
from ortkiln.backends.cpu.weights import load_weights
from ortkiln.backends.interface import NativeExecutable, SharedWeights, StoredProgram
from ortkiln.backends.timeline import Timeline
from ortkiln.graph.structure import constant_keys
from ortkiln.native import Pointer, address_of, ffi, shim

_open: WeakValueDictionary[int, ExecutorProgram] = WeakValueDictionary()  # by the handle's address

# A daemon thread may be inside a program while Python exits, so that must free neither code nor weights.
_weights_in_use: dict[int, object] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_weights_in_use))


class _Ownership:
    """Keeps `weights` until nothing refers to it, and then closes the programs that read them."""

    def __init__(self, weights: object, close: Callable[[Pointer], None], handle: Pointer) -> None:
        _weights_in_use[address_of(handle)] = weights
        finalize(self, _close, close, handle).atexit = False  # It calls nothing once Python has begun to exit.


def _close(close: Callable[[Pointer], None], handle: Pointer) -> None:
    del _weights_in_use[address_of(handle)]
    close(handle)


class ExecutorProgram(NativeExecutable):
    def __init__(
        self, handle: Pointer, ownership: _Ownership, layout: Mapping[str, Any], timeline: Timeline | None = None
    ) -> None:
        self.handle, self._ownership, self._layout, self._timeline = handle, ownership, layout, timeline
        _open[address_of(handle)] = self

    def record(self, start: int, end: int, records: bytes) -> Recording:
        """Takes the times of a run that has just ended."""
        recording = Recording(self._layout, start, end, records)
        if self._timeline is not None:
            self._timeline.append(recording.to_invocation())
        return recording


def load_program(stored: StoredProgram, shared: SharedWeights, timeline: Timeline | None) -> ExecutorProgram:
    weights, handle = load_weights(stored.weights, shared), ffi.new("void**")
    spans = [number for array in weights for number in (array.ctypes.data, array.nbytes)]
    if problem := shim.kiln_open_program(stored.module, len(stored.module), spans, len(weights), handle):
        raise ValueError(ffi.string(problem).decode())
    return ExecutorProgram(handle[0], _Ownership(weights, shim.kiln_close_program, handle[0]), stored.layout, timeline)


class ArchivedPartition:
    """A compiled model's partition, which the library loads by itself, as it does in a host without Python."""

    def __init__(self, archive: OpenArchive, target: int, name: str) -> None:
        self._handle = ffi.new("KilnPartition*")
        self._ownership = _Ownership((archive, self._handle), shim.kiln_unload_partition, self._handle)
        raw_name = name.encode("utf-8", "surrogateescape")
        if problem := shim.kiln_load_partition(archive.handle, target, raw_name, self._handle):
            raise ValueError(ffi.string(problem).decode())

    def program(self, variant: int, stored: StoredProgram, shared: SharedWeights) -> ExecutorProgram:
        """Its weights join the `shared` ones, for any variant that is compiled later."""
        handle = ffi.unpack(self._handle.programs, self._handle.count)[variant]
        for position, key in enumerate(constant_keys(stored.weights)):
            if key not in shared and (weight := shim.kiln_find_weight(handle, position)).size:
                keeping = ffi.gc(weight.data, partial(_keep, self._ownership))
                shared[key] = np.frombuffer(ffi.buffer(keeping, weight.size), np.uint8)
        return ExecutorProgram(handle, self._ownership, stored.layout)


def _keep(ownership: _Ownership, pointer: Pointer) -> None:
    """As a pointer's destructor, it only makes the pointer refer to the ownership."""


def find_program(address: int) -> ExecutorProgram:
    return _open[address]
