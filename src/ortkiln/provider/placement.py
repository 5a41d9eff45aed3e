"""Keeps account of where a session's nodes run."""

from __future__ import annotations

from collections.abc import Iterable, Set

from ortkiln.plans import Decline, NotOffered, PartitionReport, Plan
from ortkiln.provider.causes import with_causes
from ortkiln.provider.reader import Offer
from ortkiln.variants.partition import Partition

_CPU = "CPUExecutionProvider"
_UNOFFERED = "the CPU provider is listed before this one"


class Placement:
    """The outcome for the latest offer, with its bodies.

    ONNX Runtime offers graphs in rounds, and the main graph last in each. So whichever offer turns out to be the last
    describes the whole model, and counts each node once.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan  # which this keeps up to date
        self.partitions: dict[str, PartitionReport] = {}  # by the name of the fused node
        self._compiled: dict[str, PartitionReport] = {}  # likewise, of all offers
        self._obstacles: dict[str, str] = {}  # likewise, for those that have no variants
        self._declined: list[Decline] = []
        self._declines: dict[tuple[str, str], Decline] = {}

    def record_offer(self, offer: Offer, claimed: Set[int], declines: Iterable[Decline]) -> None:
        """Starts again from `offer`, in which the nodes `claimed` are about to be compiled."""
        self._declines.update(((decline.node, decline.op_type), decline) for decline in declines)
        self.partitions, declined = {}, {}
        for node in (inner for outer in offer.graph.nodes if outer.id not in claimed for inner in outer.walk()):
            owner = offer.owners.get(node, _CPU)
            if owner != _CPU and node.name in self._compiled:
                self.partitions[node.name] = self._compiled[node.name]
            elif owner == _CPU:
                unoffered = NotOffered(node.label, node.op_type, _UNOFFERED)
                declined[node] = self._declines.get((node.label, node.op_type), unoffered)
        self._declined = with_causes(offer.graph, declined)
        self._publish()

    def record_compiled(self, name: str, partition: Partition) -> None:
        self.partitions[name] = self._compiled[name] = partition.report
        self._obstacles[name] = partition.obstacle
        self._publish()

    def warning(self) -> str | None:
        """What to tell the user if nodes stay on the CPU provider, unless the order of providers asks for that."""
        if all(isinstance(decline, NotOffered) for decline in self._declined):
            return None
        left = len(self._plan.declined)
        total = left + sum(len(report.nodes) for report in self._plan.partitions)
        main = Plan(declined=self._declined).root_causes[0]
        return (
            f"ortkiln leaves {left} of {total} nodes on the CPU provider. The main cause ({main.size} of them) is "
            f"{main.nodes[0].op_type}: {main.nodes[0].reason}. Run `ortkiln explain MODEL` for the details."
        )

    def _publish(self) -> None:
        """A partition without variants is ours only to ONNX Runtime: a nested session of the CPU provider runs it."""
        self._plan.partitions[:] = [report for report in self.partitions.values() if report.variants]
        self._plan.declined[:] = self._declined + [
            Decline(node, op_type, self._obstacles[name])
            for name, report in self.partitions.items()
            if not report.variants
            for node, op_type in zip(report.nodes, report.op_types, strict=True)
        ]
