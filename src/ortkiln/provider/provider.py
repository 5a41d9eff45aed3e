"""The provider of one session."""

from __future__ import annotations

import traceback

from ortkiln.planner.plan import Partition, Settings, plan_graph
from ortkiln.planner.report import Decline
from ortkiln.provider.api import Pointer, api, check, ep_api, ffi, get_text, ort_release
from ortkiln.provider.bodies import restore_bodies
from ortkiln.provider.kernel import Kernel
from ortkiln.provider.placement import Placement
from ortkiln.provider.reader import Offer, read_node_ids, read_offer, read_signature

_BUILT_IN_DOMAINS = frozenset({"", "ai.onnx", "ai.onnx.ml", "com.microsoft"})
_CAPTURE_REASON = "its body reads outer values, which ONNX Runtime passes to a provider only from release 1.27"


class Provider:
    def __init__(self, settings: Settings) -> None:
        self.kernels: dict[str, Kernel] = {}  # by the name of the fused node
        self._settings = settings
        self._claims: dict[frozenset[int], Partition] = {}  # in the latest offer, by node ids
        self._placement = Placement()
        self._may_call_functions = False

    def claim(self, graph: Pointer, support: Pointer, layout_asked: bool) -> None:
        """Plans and compiles an offered graph, and claims its partitions."""
        try:
            offer = read_offer(graph)
        except Exception as error:
            self._warn_of_bug(error)
            return
        if self._is_inlining_round(offer, layout_asked):
            return

        partitions, declines = self._plan(offer)
        self._claims = {frozenset(node.id for node in partition.graph.nodes): partition for partition in partitions}
        for ids in self._claims:
            nodes = [offer.handles[id] for id in ids]
            check(ep_api.EpGraphSupportInfo_AddNodesToFuse(support, nodes, len(nodes), ffi.NULL))
        compiled = {name: kernel.partition.report for name, kernel in self.kernels.items()}
        self._placement.record_offer(offer, frozenset[int]().union(*self._claims), declines, compiled)

    def compile(self, graph: Pointer, fused_node: Pointer) -> Kernel:
        """Loads the partition that ONNX Runtime has just fused."""
        partition = self._claims[frozenset(read_node_ids(graph))]
        name = get_text(api.Node_GetName, fused_node)
        self.kernels[name] = Kernel(partition, self._settings, *read_signature(fused_node))
        self._placement.record_compiled(name, partition.report)
        return self.kernels[name]

    def finish(self) -> None:
        """Ends partitioning: forgets the kernels of bodies that were later claimed whole, and gives the warning."""
        self._claims = {}
        self.kernels = {name: self.kernels[name] for name in self._placement.partitions}
        if warning := self._placement.warning():
            self._settings.warn(warning)

    def _is_inlining_round(self, offer: Offer, layout_asked: bool) -> bool:
        """Whether ONNX Runtime only asks which functions to keep, so that compiling would be wasted.

        It does so for models with local functions, and differs from partitioning only in not asking for our layout.
        """
        self._may_call_functions |= any(node.domain not in _BUILT_IN_DOMAINS for node in offer.graph.nodes)
        return self._may_call_functions and not layout_asked

    def _plan(self, offer: Offer) -> tuple[list[Partition], list[Decline]]:
        free = [node for node in offer.graph.nodes if node not in offer.owners]
        if offer.holder == "SequenceMap":  # ONNX Runtime rewrites it as a Loop, which fails if its body has fused nodes
            return [], []
        barred = [node for node in free if node.implicit_inputs and ort_release() < (1, 27)]
        declines = [Decline(node.label, node.op_type, _CAPTURE_REASON) for node in barred]
        if len(barred) == len(free):
            return [], declines
        taken = frozenset(node.id for node in offer.graph.nodes if node in offer.owners or node in barred)
        originals = {name: kernel.partition.graph for name, kernel in self.kernels.items()}
        try:
            plan = plan_graph(restore_bodies(offer.graph, originals), self._settings, taken, bool(offer.holder))
        except Exception as error:
            self._warn_of_bug(error)
            return [], [Decline(node.label, node.op_type, f"ortkiln failed: {error!r}") for node in free]
        return plan.partitions, [*declines, *plan.declined]

    def _warn_of_bug(self, error: Exception) -> None:
        details = "".join(traceback.format_exception(error)).rstrip()
        self._settings.warn(f"A bug in ortkiln leaves a graph on the CPU provider. Please report it:\n{details}")
