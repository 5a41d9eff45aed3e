"""Loads programs into the executor, which is in the plugin library."""

from __future__ import annotations

import ctypes
from weakref import WeakValueDictionary, finalize

from ortkiln.backends.cpu.profiler import Recording
from ortkiln.backends.cpu.weights import load_weights
from ortkiln.backends.interface import NativeExecutable, SharedWeights, StoredProgram
from ortkiln.backends.timeline import Timeline
from ortkiln.native import Pointer, address_of, ffi, shim

_open: WeakValueDictionary[int, ExecutorProgram] = WeakValueDictionary()  # by the handle's address

# A daemon thread may be inside a program while Python exits, so that must free neither code nor weights.
_weights_in_use: dict[int, object] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_weights_in_use))


class ExecutorProgram(NativeExecutable):
    def __init__(self, stored: StoredProgram, shared: SharedWeights, timeline: Timeline | None) -> None:
        self._layout, self._timeline = stored.layout, timeline
        self._weights = load_weights(stored.weights, shared)
        spans = [number for array in self._weights for number in (array.ctypes.data, array.nbytes)]
        handle = ffi.new("void**")
        if problem := shim.kiln_open_program(stored.module, len(stored.module), spans, len(self._weights), handle):
            raise ValueError(ffi.string(problem).decode())
        self.handle = handle[0]
        _open[address_of(self.handle)], _weights_in_use[address_of(self.handle)] = self, self._weights
        finalize(self, _close, self.handle).atexit = False  # It calls nothing once Python has begun to exit.

    def record(self, start: int, end: int, records: bytes) -> Recording:
        """Takes the times of a run that has just ended."""
        recording = Recording(self._layout, start, end, records)
        if self._timeline is not None:
            self._timeline.append(recording.to_invocation())
        return recording


def _close(handle: Pointer) -> None:
    del _weights_in_use[address_of(handle)]
    shim.kiln_close_program(handle)


def find_program(address: int) -> ExecutorProgram:
    return _open[address]
