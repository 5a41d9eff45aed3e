"""The provider of one session."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import replace

from ortkiln.dim_specs import review_dim_specs
from ortkiln.errors import ArtifactError, Error, ModelError
from ortkiln.graph.source import SourceGraph, SourceNode
from ortkiln.native import Pointer, ffi
from ortkiln.plans import Decline
from ortkiln.provider.api import api, check, ep_api, get_text, ort_release
from ortkiln.provider.bodies import restore_bodies
from ortkiln.provider.compatibility import is_compiled_by, write_compatibility
from ortkiln.provider.contexts import Claim, Contexts, captured_constants, is_context
from ortkiln.provider.kernel import PartitionKernel, Ports, fusion_options
from ortkiln.provider.placement import Placement
from ortkiln.provider.reader import Offer, read_model_path, read_node_ids, read_offer, read_outline, read_signature
from ortkiln.provider.request import Request
from ortkiln.provider.sequence_maps import SEQUENCE_MAP, file_has_sequence_map
from ortkiln.provider.substitution import substitute, substitute_stored
from ortkiln.provider.supplied import SuppliedWeights
from ortkiln.store.plan_cache import find_plan
from ortkiln.variants.kernel_objects import calls_extern
from ortkiln.variants.partition import Partition, size_names
from ortkiln.variants.settings import Settings

_BUILT_IN_DOMAINS = frozenset({"", "ai.onnx", "ai.onnx.ml", "com.microsoft"})
_MOST_IN_BODIES = 128  # partitions; each may take a compilation
_BODY_REASON = "it is in the body of a node that is not compiled whole"
_CAPTURE_REASON = "its body reads outer values, which ONNX Runtime passes to a provider only from release 1.27"
_CROWDED_REASON = f"{_BODY_REASON}, and earlier bodies have {_MOST_IN_BODIES} partitions"
_LATE_REASON = "it is in a function that ONNX Runtime expanded after the compiled model's nodes were written"
_LEFT_OUT_REASON = "it was left out when the model was compiled"
_UNTYPED_REASON = "a body reads its result, whose type ONNX Runtime writes into a compiled model only from 1.31"


class Provider:
    def __init__(self, name: str, settings: Settings, contexts: Contexts, request: Request) -> None:
        self.report, self._only_graphs = request.report, request.only_graphs
        self.kernels: dict[str, PartitionKernel] = {}  # by the name of the fused node
        self.compatibility: Pointer = None  # a C string, once the session has written EPContext nodes
        self.is_idle = False  # whether it claims nothing
        self.weight_bytes = 0  # of all offers
        self._name, self._settings, self._contexts = name, settings, contexts
        self._claims: dict[frozenset[int], Claim | Error] = {}  # in the latest offer, by node ids
        self._captured: list[str] = []
        self._size_names: set[str] = set()
        self._placement = Placement(self.report.plan)
        self._supplied: SuppliedWeights | None = None  # while the model is partitioned
        self._may_call_functions = False
        self._maps_sequences: bool | None = None  # whether the model holds a SequenceMap yet to be rewritten
        self._is_compiled = False  # whether the model is a compiled one

    def claim(self, graph: Pointer, support: Pointer, layout_asked: bool) -> None:
        """Plans and compiles an offered graph, and claims its partitions. `support` is a KilnSupport."""
        if self.is_idle:
            return
        # Any session made of a compiler's options would write to the compiled model's path.
        supplied = self._supplied or SuppliedWeights(support.session_options, readable=not self._settings.exports)
        self._supplied = supplied
        try:
            offer = read_offer(graph)
            if self._is_inlining_round(offer, layout_asked):
                return
            declines = self._choose_claims(graph, offer, supplied)
        except Exception as error:
            self._warn_of_bug(error)
            offer, self._claims = read_outline(graph), {}
            declines = [Decline(node.label, node.op_type, f"ortkiln failed: {error!r}") for node in offer.graph.nodes]
        # A constant that an EPContext node reads is no part of its archive, so it must stay an input.
        keeps_constants = offer.lacks_constants or any(map(is_context, offer.graph.nodes))
        options = ffi.NULL if keeps_constants else fusion_options(self._settings)
        for ids in self._claims:
            nodes = [offer.handles[id] for id in ids]
            check(ep_api.EpGraphSupportInfo_AddNodesToFuse(support.info, nodes, len(nodes), options))
        claimed = frozenset[int]().union(*self._claims)
        self._captured = captured_constants(offer.graph, claimed)
        self._placement.record_offer(offer, claimed, declines)
        if not offer.holder:
            self._compile_bodies()

    def compile(self, graph: Pointer, fused_node: Pointer) -> PartitionKernel:
        """Loads the partition that ONNX Runtime has just fused."""
        claim = self._claims[frozenset(read_node_ids(graph))]
        if isinstance(claim, Error):
            raise claim
        name, fused = get_text(api.Node_GetName, fused_node), Ports(*read_signature(fused_node))
        try:
            kernel = PartitionKernel(claim.partition, claim.settings, claim.ports, fused)
        except Exception as error:  # IREE raises built-in exceptions of many kinds.
            if claim.replace_code is None or isinstance(error, Error | MemoryError):
                raise
            partition = claim.replace_code(f"its code does not load ({error})")
            kernel = PartitionKernel(partition, claim.settings, claim.ports, fused)
        self.kernels[name] = kernel
        self._placement.record_compiled(name, kernel.partition)
        return kernel

    def export(self, graph: Pointer, fused_nodes: Sequence[Pointer]) -> list[Pointer]:
        """The EPContext nodes for these, if the session writes a compiled model."""
        if not self._settings.exports:
            return []
        names = [get_text(api.Node_GetName, node) for node in fused_nodes]
        self.compatibility = write_compatibility(self._settings)
        return self._contexts.write(graph, {name: self.kernels[name] for name in names}, self._captured)

    def finish(self) -> None:
        """Ends partitioning: forgets the kernels of bodies that were later claimed whole, and gives the warning."""
        self._claims, self._supplied = {}, None
        self._contexts.forget()
        self.kernels = {name: self.kernels[name] for name in self._placement.partitions}
        if warning := self._placement.warning():
            self._settings.warn(warning)

    def close(self) -> None:
        """Stops the compilations in the background."""
        for kernel in self.kernels.values():
            kernel.close()

    def _choose_claims(self, graph: Pointer, offer: Offer, supplied: SuppliedWeights) -> list[Decline]:
        if not offer.holder:
            self._maps_sequences = False  # ONNX Runtime rewrites them all before its next round.
        elif self._maps_sequences is None:
            self._maps_sequences = file_has_sequence_map(read_model_path(graph))
        self.weight_bytes += sum(tensor.array.nbytes for tensor in offer.graph.constants.values())
        self._review_dim_specs(offer)
        contexts = [node for node in offer.graph.nodes if is_context(node) and node not in offer.owners]
        self._is_compiled |= is_compiled_by(self._name, graph) if offer.holder else bool(contexts)
        self._claims = {frozenset([node.id]): self._open(graph, offer, node, supplied) for node in contexts}
        partitions, declines = self._plan(offer, supplied)
        for partition in partitions:
            claim = Claim(partition, self._settings, Ports(partition.graph.inputs, partition.graph.outputs))
            self._claims[frozenset(node.id for node in partition.graph.nodes)] = claim
        self._refuse_stranded(offer, declines)
        return declines

    def _compile_bodies(self) -> None:
        """Compiles the partitions in bodies whose holders stay with another provider. One that fails runs nested."""
        for name in [name for name, report in self._placement.partitions.items() if not report.variants]:
            kernel = self.kernels[name]
            plan = find_plan(kernel.partition.graph, kernel.settings, frozenset(), False)
            if plan.declined:
                kernel.partition = replace(kernel.partition, obstacle=plan.declined[0].reason)
            else:
                kernel.adopt(*plan.partitions)
            self._placement.record_compiled(name, kernel.partition)

    def _review_dim_specs(self, offer: Offer) -> None:
        """Bodies come before the main graph. The names that ONNX Runtime invents in them would mislead."""
        specs, names = self._settings.options.dim_specs, size_names(offer.graph)
        if offer.holder:
            self._size_names.update(name for spec in specs for name in spec if name in names)
            return
        for warning in review_dim_specs(specs, names | self._size_names):
            self._settings.warn(warning)

    def _open(self, graph: Pointer, offer: Offer, node: SourceNode, supplied: SuppliedWeights) -> Claim | ArtifactError:
        """ONNX Runtime swallows an error while nodes are claimed, so one is kept until the node is compiled."""
        try:
            return substitute_stored(self._contexts.read(graph, offer, node, self._settings), node, supplied)
        except ArtifactError as error:
            return error

    def _refuse_stranded(self, offer: Offer, declines: Sequence[Decline]) -> None:
        """No other provider runs ExternDispatch, so the reason to decline one becomes the session's error."""
        reasons = {decline.node: decline.reason for decline in declines}
        claimed = frozenset[int]().union(*self._claims)
        for node in () if offer.holder else offer.graph.nodes:  # A body may yet be compiled with its holder.
            if node.id not in claimed and node.label in reasons and calls_extern(node):
                problem = f"{node.op_type} node {node.label!r} cannot run: {reasons[node.label]}"
                self._claims[frozenset([node.id])] = ModelError(problem)

    def _is_inlining_round(self, offer: Offer, layout_asked: bool) -> bool:
        """Whether ONNX Runtime only asks which functions to keep, so that compiling would be wasted.

        It does so for models with local functions, and differs from partitioning only in not asking for our layout.
        """
        self._may_call_functions |= any(node.domain not in _BUILT_IN_DOMAINS for node in offer.graph.nodes)
        return self._may_call_functions and not layout_asked

    def _plan(self, offer: Offer, supplied: SuppliedWeights) -> tuple[list[Partition], list[Decline]]:
        if self._only_graphs:
            self.report.graphs += [] if offer.holder else [offer.graph]
            return [], []
        free = [node for node in offer.graph.nodes if node not in offer.owners]
        if offer.holder == SEQUENCE_MAP or self._maps_sequences:  # The body is offered again afterwards.
            return [], []
        if reason := self._reason_to_take_nothing(offer):
            return [], [Decline(node.label, node.op_type, reason) for node in free]
        barred = {node: _CAPTURE_REASON for node in free if node.implicit_inputs and ort_release() < (1, 27)}
        originals = {name: kernel.partition.graph for name, kernel in self.kernels.items()}
        source, reasons = substitute(restore_bodies(offer.graph, originals), supplied, self._settings)
        barred |= {node: reasons[node.id] for node in free if node.id in reasons}
        return self._plan_without(offer, source, free, barred)

    def _plan_without(
        self, offer: Offer, source: SourceGraph, free: Sequence[SourceNode], barred: dict[SourceNode, str]
    ) -> tuple[list[Partition], list[Decline]]:
        declines = [Decline(node.label, node.op_type, reason) for node, reason in barred.items()]
        if len(barred) == len(free):
            return [], declines
        taken = frozenset(node.id for node in offer.graph.nodes if node in offer.owners or node in barred)
        plan = find_plan(source, self._settings, taken, bool(offer.holder))
        if self._settings.exports and ort_release() < (1, 31) and (untyped := _read_by_bodies(offer, plan.partitions)):
            return self._plan_without(offer, source, free, barred | dict.fromkeys(untyped, _UNTYPED_REASON))
        return plan.partitions, [*declines, *plan.declined]

    def _reason_to_take_nothing(self, offer: Offer) -> str | None:
        if self._is_compiled:  # It must behave the same with and without a compiler.
            return _LEFT_OUT_REASON
        if not self._settings.exports:
            return _CROWDED_REASON if offer.holder and len(self.kernels) >= _MOST_IN_BODIES else None
        # ONNX Runtime writes EPContext nodes only in the main graph, and only those of our last round with any.
        return _BODY_REASON if offer.holder else _LATE_REASON if self.kernels else None

    def _warn_of_bug(self, error: Exception) -> None:
        details = "".join(traceback.format_exception(error)).rstrip()
        self._settings.warn(f"A bug in ortkiln leaves a graph on the CPU provider. Please report it:\n{details}")


def _read_by_bodies(offer: Offer, partitions: Sequence[Partition]) -> list[SourceNode]:
    """The partitions' nodes whose results go into the body of a node that stays outside them."""
    claimed = {node.id for partition in partitions for node in partition.graph.nodes}
    read = {name for node in offer.graph.nodes if node.id not in claimed for name in node.implicit_inputs}
    return [node for node in offer.graph.nodes if node.id in claimed and read.intersection(node.outputs)]
