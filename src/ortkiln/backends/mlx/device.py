"""The device that MLX computes on, and the way of arrays to it."""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ortkiln.graph.core import BOOL, DType
from ortkiln.graph.source import Array

_LEAST_CACHE_BYTES = 2**28


class MlxDevice(NamedTuple):
    handle: mx.Device
    is_gpu: bool
    # On a CPU, `mx.compile` runs a C++ compiler for each kernel, which takes far longer than it saves.
    compiles: bool


def default_device() -> MlxDevice:
    handle = mx.default_device()
    is_gpu = handle.type == mx.gpu
    return MlxDevice(handle, is_gpu, compiles=is_gpu)


def mlx_type(dtype: DType) -> mx.Dtype:
    found: mx.Dtype = getattr(mx, "bool_" if dtype == BOOL else dtype.name)
    return found


def upload(array: Array) -> mx.array:
    """A copy. Unless it is told the type, MLX narrows float64."""
    return mx.array(np.require(array, requirements=("C", "A")), mlx_type(array.dtype))


class CacheKeeper:
    """Bounds MLX's pool of freed buffers, which on a GPU grows with each new shape until memory is short.

    MLX's own limit is left alone: it is global, and no one figure suits every model.
    """

    def __init__(self) -> None:
        self._allowed: int | None = None

    def after_run(self) -> None:
        """Empties the pool once it holds twice what one run put in it."""
        held = mx.get_cache_memory()
        if self._allowed is None:
            self._allowed = max(2 * held, _LEAST_CACHE_BYTES)
        elif held > self._allowed:
            mx.clear_cache()
            self._allowed = None
