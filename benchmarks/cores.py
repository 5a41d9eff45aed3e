"""Models how a run would divide among more threads than this machine may have. Nothing here is timed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from benchmarks.results import Row
from benchmarks.workloads import Workload
from ortkiln.backends.timeline import MODELLED_THREADS, Timeline
from ortkiln.engines.engines import Engines
from ortkiln.models.model import Model


def model_cores(workload: Workload, engines: Engines) -> Iterator[tuple[str, Row]]:
    """For each number of threads, the share of the work that lies in dispatches with fewer tasks, by kind of kernel.

    It takes one run, as the data decide some sizes and the trips of loops.
    """
    timeline: Timeline = []
    ours = engines.ours(Model(workload.source.path()), timeline=timeline)
    ours.run(workload.cases[workload.main_case]())
    steps = [(kernel.kind, each) for call in timeline for kernel in call.kernels() for each in kernel.divisions]
    total = sum(division.work for _, division in steps)
    row = {}
    for position, threads in enumerate(MODELLED_THREADS):
        narrow: Counter[str] = Counter()
        for kind, division in steps:
            narrow[kind] += division.work if 0 < division.tasks[position] < threads else 0
        row[str(threads)] = {kind: work / total for kind, work in narrow.most_common() if work}
    yield workload.main_case, row
