"""A variant in memory, and how a run is offered to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ortkiln.backends.interface import Allocate, NativeExecutable, RunFailure, SharedWeights
from ortkiln.errors import Error, InputError
from ortkiln.graph.refusals import FailedCheck
from ortkiln.graph.source import Array, TensorData
from ortkiln.steps.guard import Shapes
from ortkiln.variants.variant import Variant

_REMEMBERED_SHAPES = 256


class Stop(Exception):
    """Our programs cannot finish a run. `error` is the run's, unless the CPU provider knows better."""

    def __init__(
        self, error: Error, allocated: Mapping[int, tuple[int, ...]] = {}, written: Mapping[int, Array] = {}
    ) -> None:
        self.error = error
        self.allocated = allocated  # the shapes of the outputs that exist already, by position
        self.written = written  # those of them that the program may have changed


class Run(NamedTuple):
    """One run of a partition, as its caller offers it."""

    inputs: Sequence[TensorData]
    allocate: Allocate
    execute: Callable[[NativeExecutable], None]  # It raises `RunFailure` as `Executable.run` does.

    @property
    def shapes(self) -> Shapes:
        return tuple([tensor.shape for tensor in self.inputs])


class LoadedVariant:
    def __init__(self, variant: Variant, weights: SharedWeights) -> None:
        self.variant = variant  # keeps alive what the keys of the shared weights refer to
        self.executable = variant.compiled.load(weights)
        self._bind = lru_cache(_REMEMBERED_SHAPES)(variant.guard.bind)

    def try_run(self, run: Run) -> bool:
        """False, with no output made, if an assumption does not hold. Raises `Stop` for any other check."""
        try:
            binding = self._bind(run.shapes)
        except FailedCheck as error:
            raise Stop(error) from None
        if binding is None:
            return False
        outputs = [run.allocate(position, shape) for position, shape in binding.outputs]
        try:
            try:
                if isinstance(self.executable, NativeExecutable):
                    run.execute(self.executable)
                else:
                    self.executable.run([tensor.array for tensor in run.inputs], binding.sizes, outputs, run.allocate)
            except RunFailure as stop:
                self.variant.guard.fail(stop.failure, binding.sizes)
                return False
        except InputError as error:  # also for a tensor beyond the device's limits
            # A device with memory of its own copies a result to the host only after a whole run.
            is_native, given = isinstance(self.executable, NativeExecutable), zip(binding.outputs, outputs, strict=True)
            written = {at: output for (at, _), output in given if is_native or not isinstance(output, np.ndarray)}
            raise Stop(error, dict(binding.outputs), written) from None
        return True
