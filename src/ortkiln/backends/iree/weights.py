"""Puts a program's constants in memory, in the layouts that its kernels read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortkiln.graph import dims
from ortkiln.graph.core import Tensor
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.source import Array

_ALIGNMENT = 64


def load_weights(weights: Sequence[Tensor]) -> list[Array]:
    """What the model holds as it is needed stays where it is. The rest shares one block, which gets huge pages."""
    kept = {tensor: array for tensor in weights if (array := tensor.content) is not None and _is_usable(array)}
    sizes = {tensor: dims.estimate(tensor.size) * tensor.dtype.itemsize for tensor in weights if tensor not in kept}
    block = np.empty(sum(sizes.values()) + _ALIGNMENT * (len(sizes) + 1), np.uint8)
    end = 0
    for tensor, size in sizes.items():
        start = end + -(block.ctypes.data + end) % _ALIGNMENT
        end = start + size
        value = constant_value(tensor)
        kept[tensor] = block[start:end].view(tensor.dtype).reshape(value.shape)
        kept[tensor][...] = value
    return [kept[tensor] for tensor in weights]


def _is_usable(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned
