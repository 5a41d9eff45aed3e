"""What the planner decided, and a way for callers to watch it decide."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from ortkiln.backends.timeline import Timeline
from ortkiln.graph.source import SourceGraph


@dataclass(frozen=True)
class Decline:
    """A node that stays on ONNX Runtime's CPU provider, and why."""

    node: str
    op_type: str
    reason: str


class FailedCompilation(Decline):
    """The node was wanted, but the compiler failed, as it may not another time."""


@dataclass(frozen=True)
class PartitionReport:
    """Nodes that run as one compiled program."""

    nodes: tuple[str, ...]
    op_types: tuple[str, ...]
    fusions: tuple[str, ...]  # one name for each time that a fusion fired
    compile_seconds: float
    cached: bool
    variants: int = 1  # the generic program, and those that `dim_specs` asked for


@dataclass
class Plan:
    """Where each node of a model runs, after ONNX Runtime's own basic optimizations."""

    partitions: list[PartitionReport] = field(default_factory=list)
    declined: list[Decline] = field(default_factory=list)

    @property
    def fusions(self) -> Counter[str]:
        """How often each fusion fired."""
        return Counter(name for partition in self.partitions for name in partition.fusions)

    @property
    def share(self) -> float:
        """The fraction of nodes that ortkiln runs."""
        taken = sum(len(partition.nodes) for partition in self.partitions)
        return taken / (taken + len(self.declined)) if self.declined else 1.0


@dataclass
class Observer:
    """Collects the plan of a session that this thread creates, and hears of its progress."""

    plan: Plan = field(default_factory=Plan)
    progress: Callable[[str], None] | None = None
    timeline: Timeline | None = None  # if given, the session is profiled
    driver: str | None = None  # if given, a compiled model is made for this driver, whose device may be absent
    graphs: list[SourceGraph] | None = None  # if given, it gets the main graph of each offer, and nothing is claimed
    archives: Mapping[str, memoryview] = field(default_factory=dict)  # taken out of EPContext nodes, by their `notes`


_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observe(
    progress: Callable[[str], None] | None = None,
    timeline: Timeline | None = None,
    driver: str | None = None,
    archives: Mapping[str, memoryview] | None = None,
) -> Iterator[Plan]:
    """Yields a plan that is filled in when a session is created inside the block."""
    observer = Observer(progress=progress, timeline=timeline, driver=driver, archives=archives or {})
    token = _observer.set(observer)
    try:
        yield observer.plan
    finally:
        _observer.reset(token)


@contextmanager
def collect_graphs() -> Iterator[list[SourceGraph]]:
    """Yields a list of the graphs that a session created inside the block offers. They are not compiled."""
    with observe():
        observer = _observer.get()
        assert observer is not None
        observer.graphs = []
        yield observer.graphs


def current_observer() -> Observer | None:
    return _observer.get()


def report_progress(message: str) -> None:
    observer = _observer.get()
    if observer and observer.progress:
        observer.progress(message)
