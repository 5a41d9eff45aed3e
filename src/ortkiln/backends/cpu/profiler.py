"""Turns the executor's times of dispatches into a timeline."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from ortkiln.backends.timeline import Invocation, KernelRun, Timeline
from ortkiln.fusions.names import kernel_kind
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.cost import products
from ortkiln.graph.dims import Dim


def notes_on(node: Tensor) -> list[Dim]:
    """What a profiled program records beside the times."""
    return [*products(node), *node.shape]


class Profiler:
    def __init__(self, g: Graph, timeline: Timeline) -> None:
        self._nodes = [(node.origin, kernel_kind(node)) for node in g.main.walk()]
        self._timeline = timeline

    def record(self, start: int, end: int, records: bytes) -> None:
        """A run that has just ended, in nanoseconds. Decoding waits until it is asked for, and so adds no time."""
        now = time.perf_counter()
        words = memoryview(records).cast("q")
        self._timeline.append(Invocation(now - (end - start) / 1e9, now, end, lambda: list(self._decode(words))))

    def _decode(self, words: Sequence[int]) -> Iterator[KernelRun]:
        at = 0
        while at < len(words):
            node, start, end, count = words[at : at + 4]
            depth, operations, *shape = words[at + 4 : (at := at + 4 + count)]
            yield KernelRun((self, node), *self._nodes[node], tuple(shape), depth, operations, start, end - start)
