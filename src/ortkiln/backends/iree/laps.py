"""Times the kernels of a host program. IREE has no timestamps, so a profiled run submits and waits after each node.

Every program for a GPU can do so when its caller asks, so a compiled model is profiled without a compiler.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import Any

from ortkiln.backends.iree.convention import EMPTY_LAP, LAP_BEGINS, LAP_ENDS, SIZES_OFFSET, STATUS_NODE
from ortkiln.backends.timeline import KernelRun
from ortkiln.graph.source import Array


class Laps:
    """Listens to the debug sink."""

    def __init__(self, layout: Mapping[str, Any], status: Array) -> None:
        self._layout, self._status, self._sizes = layout, status, status.view("u1")[SIZES_OFFSET:].view("i8")
        self._start = 0.0
        self._records: list[tuple[int, float, float, list[int]]] = []

    def hear(self, message: object) -> None:
        now = time.perf_counter()
        if message == LAP_BEGINS:
            self._start = now
        elif message == LAP_ENDS:
            self._records.append((int(self._status[STATUS_NODE]), self._start, now - self._start, self._sizes.tolist()))

    def take(self) -> list[KernelRun]:
        """Those since the last call, each less the time that an empty submission takes."""
        records, self._records = self._records, []
        latency = min((seconds for node, _, seconds, _ in records if node == EMPTY_LAP), default=0.0)
        return [
            self._describe(node, start, max(seconds - latency, 0.0), iter(sizes))
            for node, start, seconds, sizes in records
            if node != EMPTY_LAP
        ]

    def _describe(self, node: int, start: float, seconds: float, sizes: Iterator[int]) -> KernelRun:
        notes = (next(sizes) if note is None else note for note in self._layout["notes"][str(node)])
        moved, depth, operations, *shape = notes
        origin, kind = self._layout["kernels"][str(node)]
        return KernelRun((id(self), node), origin, kind, tuple(shape), depth, operations, start, seconds, bytes=moved)
