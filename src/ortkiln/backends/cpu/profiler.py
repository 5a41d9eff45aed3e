"""Reads the executor's times of dispatches, and what `notes.py` has put beside them."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ortkiln.backends.timeline import MODELLED_THREADS, Division, Invocation, KernelRun
from ortkiln.targets import Dot

_DIVISION_NOTES = 1 + len(MODELLED_THREADS)


class KernelName(NamedTuple):
    origin: str  # the ONNX node, as in `Tensor.origin`
    kind: str


_REST = KernelName("", "Unrecorded")  # all that follows the last record of a run that had too many


class Record(NamedTuple):
    """Its times are nanoseconds on the executor's clock."""

    node: int
    name: KernelName
    start: int
    end: int
    notes: Sequence[int]


class Recording(NamedTuple):
    """One run of a program. Decoding waits until it is asked for, and so adds no time to the run."""

    layout: Mapping[str, Any]  # the program's
    start: int
    end: int
    records: bytes

    def decode(self) -> Iterator[Record]:
        words, at = memoryview(self.records).cast("q"), 0
        while at < len(words):
            node, start, end, count = words[at : at + 4]
            name = _REST if node < 0 else KernelName(*self.layout["kernels"][str(node)])
            yield Record(node, name, start, end, words[at + 4 : (at := at + 4 + count)])

    def to_invocation(self) -> Invocation:
        """For a run of a profiled program that has just ended."""
        now = time.perf_counter()
        return Invocation(now - (self.end - self.start) / 1e9, now, lambda: list(self._kernel_runs(now)))

    def _kernel_runs(self, ended_at: float) -> Iterator[KernelRun]:
        """A node's kernels count as one."""
        records: list[Record] = []
        for record in self.decode():
            if records and records[0].node != record.node:
                records.clear()
            records.append(record)
            if len(record.notes) > _DIVISION_NOTES or record.name is _REST:
                dot, moved, weights, depth, operations, *shape = record.notes[_DIVISION_NOTES:] or (0,) * 5
                start, seconds = ended_at - (self.end - records[0].start) / 1e9, (record.end - records[0].start) / 1e9
                yield KernelRun(
                    (id(self.layout), record.node),
                    record.name.origin,
                    record.name.kind,
                    tuple(shape),
                    depth,
                    operations,
                    start,
                    seconds,
                    arithmetic=list(Dot)[dot].name.lower() if operations else "",
                    bytes=moved,
                    weight_bytes=weights,
                    divisions=tuple(Division(n[0], tuple(n[1:_DIVISION_NOTES])) for *_, n in records if n),
                )
                records = []
