"""Loads programs into the executor, which is in the plugin library."""

from __future__ import annotations

from weakref import WeakValueDictionary

from ortkiln.backends.cpu.profiler import Profiler
from ortkiln.backends.cpu.weights import load_weights
from ortkiln.backends.interface import NativeExecutable, SharedWeights, StoredProgram
from ortkiln.native import address_of, ffi, shim

_open: WeakValueDictionary[int, ExecutorProgram] = WeakValueDictionary()  # by the handle's address


class ExecutorProgram(NativeExecutable):
    def __init__(self, stored: StoredProgram, shared: SharedWeights, profiler: Profiler | None) -> None:
        self.profiler, self._weights = profiler, load_weights(stored.weights, shared)
        spans = [number for array in self._weights for number in (array.ctypes.data, array.nbytes)]
        handle = ffi.new("void**")
        if problem := shim.kiln_open_program(stored.module, len(stored.module), spans, len(self._weights), handle):
            raise ValueError(ffi.string(problem).decode())
        self.handle = ffi.gc(handle[0], shim.kiln_close_program)
        _open[address_of(self.handle)] = self


def find_program(address: int) -> ExecutorProgram:
    return _open[address]
