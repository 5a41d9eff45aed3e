"""What a profiled program notes for each dispatch, and the reading of the executor's records."""

from __future__ import annotations

import time
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ortkiln.backends.timeline import MODELLED_THREADS, Division, Invocation, KernelRun
from ortkiln.graph import cost, dims
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim
from ortkiln.steps.records import THREADS, Dispatch
from ortkiln.targets import Dot

_DIVISION_NOTES = 1 + len(MODELLED_THREADS)
_UNSHARED_GRAIN = 4096  # bytes, for a kernel that never divides its work and so states none


class KernelName(NamedTuple):
    origin: str  # the ONNX node, as in `Tensor.origin`
    kind: str


_REST = KernelName("", "Unrecorded")  # all that follows the last record of a run that had too many


def notes_for(step: Dispatch, node: Tensor, stored: Container[Tensor], *, is_last: bool) -> list[Dim]:
    """How the dispatch divides, and after a node's last one, what the node has done."""
    reads = cost.reads(node, stored)
    moved = dims.total(reads.values()) + node.size * node.dtype.itemsize
    groups = dims.product(step.grid)
    work = dims.ceil_div(moved, _UNSHARED_GRAIN) if (groups, step.work) == (1, 1) else step.work
    division = [work, *(dims.substitute(groups, {THREADS: threads}) for threads in MODELLED_THREADS)]
    if not is_last:
        return division
    weights = dims.total(length for tensor, length in reads.items() if tensor.is_constant)
    dot = list(Dot).index(getattr(node.attrs, "dot", Dot.FLOAT))
    return [*division, dot, moved, weights, *cost.products(node), *node.shape]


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
            records = [*records, record] if records and records[0].node == record.node else [record]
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
