"""Loads programs, and carries a run's arrays between the caller and the thread that owns MLX."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from ortkiln.backends.interface import Allocate, Program, SharedWeights
from ortkiln.backends.mlx import owner
from ortkiln.backends.mlx.assembly import Assembler
from ortkiln.backends.mlx.device import CacheKeeper, MlxDevice, upload
from ortkiln.backends.mlx.operations import Sizes
from ortkiln.backends.mlx.run import MlxRun
from ortkiln.backends.timeline import Invocation
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.source import Array
from ortkiln.graph.structure import constant_keys

_cache = CacheKeeper()


class LoadedProgram:
    def __init__(self, program: Program, shared: SharedWeights, device: MlxDevice) -> None:
        self._program, self._device = program, device
        owner.call(device, partial(self._load, shared))

    def _load(self, shared: SharedWeights) -> None:
        g, assembler = self._program.graph, Assembler(self._device, timed=self._program.timeline is not None)
        self._symbols = [assembler.slot(symbol) for symbol in g.input_symbols]
        self._main = assembler.routine(g.main, *self._program.output_shapes)
        self._values, constants = assembler.values, assembler.constants
        for (tensor, slot), key in zip(constants.items(), constant_keys(list(constants)), strict=True):
            if key not in shared:
                shared[key] = upload(constant_value(tensor))
            self._values[slot] = shared[key]

    def run(self, inputs: Sequence[Array], sizes: Sequence[int], outputs: Sequence[Array], allocate: Allocate) -> None:
        start, run, given = time.perf_counter(), MlxRun(self._values), iter(outputs)
        results = owner.call(self._device, partial(self._compute, run, inputs, sizes), run.cancel)
        for position, (result, shape) in enumerate(results):
            output = next(given) if position in self._program.guard.in_place else allocate(position, shape)
            output[...] = result.reshape(output.shape)
        if (timeline := self._program.timeline) is not None:
            timeline.append(Invocation(start, time.perf_counter(), run.kernels.copy))

    def _compute(self, run: MlxRun, inputs: Sequence[Array], sizes: Sequence[int]) -> list[tuple[Array, Sizes]]:
        """Each result, in MLX's memory, with its ONNX shape."""
        try:
            run.assign(self._symbols, sizes)
            values, count = run.call(self._main, [upload(array) for array in inputs]), len(self._program.output_shapes)
            results = [mx.contiguous(result) for result in values[:count]]
            run.wait(*results)
            return list(zip(map(np.asarray, results), values[count:], strict=True))
        finally:
            run.values.clear()  # An exception's traceback keeps the run alive.
            run.doubts.clear()
            _cache.after_run()
