"""Tells whether a program that has stopped may have spoiled its inputs, by writing outputs that are bound to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ortkiln.graph.source import Array, SourceGraph, TensorData

if TYPE_CHECKING:
    from ortkiln.backends.iree.device import DeviceArray

_CACHES = {3: 1, 4: 2}  # of GroupQueryAttention: each past among its inputs, with its present among the outputs


def spoils_inputs(graph: SourceGraph, inputs: Sequence[TensorData], written: Mapping[int, Array]) -> bool:
    """`written` has the outputs that the program wrote in place, by position."""
    return any(
        _overlap(tensor.array, output) and not _extends_cache(graph, name, graph.outputs[position])
        for name, tensor in zip(graph.inputs, inputs, strict=True)
        for position, output in written.items()
    )


def _overlap(a: Array | DeviceArray, b: Array | DeviceArray) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)
    return a.buffer is b.buffer


def _extends_cache(graph: SourceGraph, past: str, present: str) -> bool:
    """Such an output changes only what follows each sequence's past, which a second run does not read."""
    readers = [node for node in graph.nodes for name in node.reads() if name == past]
    if len(readers) != 1 or (node := readers[0]).op_type != "GroupQueryAttention":
        return False
    return any(node.inputs[i : i + 1] + node.outputs[o : o + 1] == (past, present) for i, o in _CACHES.items())
