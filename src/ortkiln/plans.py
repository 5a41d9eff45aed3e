"""Where the nodes of a model run, and why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Decline:
    """A node that stays on ONNX Runtime's CPU provider, and why."""

    node: str
    op_type: str
    reason: str


class FailedCompilation(Decline):
    """The node was wanted, but the compiler failed, as it may not another time."""


class RuleBug(Decline):
    """The node's rule raised an exception that it was not meant to."""


class TooSmall(Decline):
    """The node could be compiled, but its partition would cost more than it gains."""


class NotOffered(Decline):
    """The CPU provider took the node before we were asked."""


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
