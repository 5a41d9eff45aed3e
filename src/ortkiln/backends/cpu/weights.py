"""Puts a program's constants in memory, in the layouts that its kernels read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortkiln.backends.interface import SharedWeights
from ortkiln.graph import dims
from ortkiln.graph.core import Tensor
from ortkiln.graph.evaluate import constant_value, in_order
from ortkiln.graph.source import Array
from ortkiln.graph.structure import constant_keys
from ortkiln.pages import release_pages

_ALIGNMENT = 64


def load_weights(weights: Sequence[Tensor], shared: SharedWeights) -> list[Array]:
    """What the model holds as it is needed stays where it is. The rest shares one block, which gets huge pages."""
    keys = constant_keys(weights)
    missing = {key: tensor for key, tensor in zip(keys, weights, strict=True) if key not in shared}
    loaded = {key: array for key, t in missing.items() if (array := t.content) is not None and _is_usable(array)}
    sizes = {key: dims.static(t.size) * t.dtype.itemsize for key, t in missing.items() if key not in loaded}
    block = np.empty(sum(sizes.values()) + _ALIGNMENT * (len(sizes) + 1), np.uint8)
    end = 0
    for key, size in sizes.items():
        start = end + -(block.ctypes.data + end) % _ALIGNMENT
        end = start + size
        value = constant_value(missing[key])
        loaded[key] = block[start:end].view(missing[key].dtype).reshape(value.shape)
        loaded[key][...] = value
        release_pages(source.content for source in in_order([missing[key]]) if source.content is not None)
    shared.update(loaded)
    return [shared[key] for key in keys]


def _is_usable(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned
