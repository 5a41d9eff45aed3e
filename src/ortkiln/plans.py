"""Where the nodes of a model run, and why."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Decline:
    """A node that stays on ONNX Runtime's CPU provider, and why."""

    node: str
    op_type: str
    reason: str
    cause: str | None = None  # the declined node that drags this one along; None if this is a root cause


def unknown_rank(name: str) -> str:
    return f"the rank of {name!r} is unknown"


def in_body(op_type: str, node: str, reason: str) -> str:
    return f"in its body, {op_type} node {node!r}: {reason}"


class FailedCompilation(Decline):
    """The node was wanted, but the compiler failed, as it may not another time."""


class RuleBug(Decline):
    """The node's rule raised an exception that it was not meant to."""


class TooSmall(Decline):
    """The node could be compiled, but its partition would cost more than it gains."""


class NotOffered(Decline):
    """The CPU provider took the node before we were asked."""


@dataclass(frozen=True)
class RootCause:
    """Nodes of one operator that are declined for one reason, and those that are declined only because of them."""

    nodes: tuple[Decline, ...]
    dragged: tuple[Decline, ...]

    @property
    def size(self) -> int:
        return len(self.nodes) + len(self.dragged)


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
    def root_causes(self) -> list[RootCause]:
        """Those that keep the most nodes on the CPU provider come first. Reasons that differ only in names are one."""
        groups: dict[object, tuple[list[Decline], list[Decline]]] = defaultdict(lambda: ([], []))
        dragged_by = {}
        for root in (decline for decline in self.declined if decline.cause is None):
            nodes, dragged_by[root.node] = groups[root.op_type, re.sub(r"'[^']*'", "", root.reason)]
            nodes.append(root)
        for decline in self.declined:
            if decline.cause is not None:
                dragged_by[decline.cause].append(decline)
        causes = (RootCause(tuple(nodes), tuple(dragged)) for nodes, dragged in groups.values())
        return sorted(causes, key=lambda cause: -cause.size)

    @property
    def share(self) -> float:
        """The fraction of nodes that ortkiln runs."""
        taken = sum(len(partition.nodes) for partition in self.partitions)
        return taken / (taken + len(self.declined)) if self.declined else 1.0
