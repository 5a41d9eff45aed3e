"""Decides which tensors are stored in memory. The others are computed inside the kernels that read them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from ortkiln.graph import cost, dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.folding import SMALL
from ortkiln.graph.indexing import beneath_views, keeps_order, reshape_groups, underlying
from ortkiln.steps.kernels import Kernels

_READ_BY_THE_HOST = (ops.READ, ops.LOOP, ops.EXTERN)

# Chains of up to this many simple operations are computed again for each reader, and longer ones if they are small.
_CHEAP, _CHEAP_IF_SMALL = 3, 24
_MAX_BUFFERS, _MAX_DEPTH = 28, 40  # of one fused expression
_MOST_TESTS = 12  # for each element
_REPEATEDLY = "repeatedly"


class Schedule:
    def __init__(self, g: Graph, kernels: Kernels[Any, Any]) -> None:
        self.kernels = kernels
        self._nodes = list(g.main.walk())
        self._cost = cost.element_costs(self._nodes)
        self._loaded = _loaded_constants(self._nodes)
        self.stored: set[Tensor] = {parameter for block in g.main.blocks() for parameter in block.parameters}
        self.stored.update(underlying(result) for block in g.main.blocks() for result in block.results)
        self._sources: dict[Tensor, frozenset[Tensor]] = {}
        self._split_expressions(self._store_shared())
        # A tensor that was stored for one reader is read from memory by the earlier ones too, and must outlive them.
        for node in self._sources:
            self._sources[node] = self.reads(node)
        # The stored constants, in an order that depends only on the graph's structure.
        used = (arg for node in self._nodes for arg in (*node.args, node))
        results = (underlying(result) for block in g.main.blocks() for result in block.results)
        self.weights = [t for t in dict.fromkeys([*used, *results]) if t.is_constant and t in self.stored]

    def reads(self, node: Tensor) -> frozenset[Tensor]:
        """The stored tensors that computing `node` reads."""
        return frozenset().union(*({arg} if arg in self.stored else self._sources.get(arg, ()) for arg in node.args))

    def _store_shared(self) -> list[Tensor]:
        """From the last node to the first, tracks the ways in which each is read: by which kernel, through what.

        Returns the nodes that a run computes, in order. The others are weights, or only go into weights.
        """
        ways: dict[Tensor, set[Hashable]] = defaultdict(set)
        computed = []
        for node in reversed(self._nodes):
            if node.is_constant and (not ways[node] or node.is_literal):
                continue
            cheap = self._cost[node] <= (_CHEAP_IF_SMALL if dims.estimate(node.size) <= SMALL else _CHEAP)
            shared = len(ways[node]) > 1 or _REPEATEDLY in ways[node]
            if not node.op.is_fusible or node in self._loaded or (shared and not cheap and node.op.cost > 0):
                self.stored.add(node)
            if node.is_constant and node in self.stored:
                continue
            computed.append(node)
            if node.op in _READ_BY_THE_HOST:
                self.stored.update(map(underlying, node.args))
            elif spec := self.kernels.get(node.op):
                self.stored.update(spec.stores(node))
            if _has_many_taps(node) and (padded := beneath_views(node.args[0])).op is ops.PAD:
                self.stored.add(padded)
            own = {node} if node in self.stored else ways[node]
            for position, arg in enumerate(node.args):
                if arg.op is ops.CONSTANT:
                    if not arg.is_literal:
                        self.stored.add(arg)
                elif self._repeats(node, position) or _REPEATEDLY in own or len(own) > 1:
                    ways[arg].add(_REPEATEDLY)
                else:
                    ways[arg] |= own if node.op.is_elementwise else {(node, position)}
        return computed[::-1]

    def _repeats(self, node: Tensor, position: int) -> bool:
        """Whether computing each element of `node` once reads elements of this operand several times."""
        arg = node.args[position]
        if node.op is ops.GATHER and position == 0:
            return 4 * dims.estimate(node.size) > 5 * dims.estimate(arg.size)  # more than a reflected border adds
        if node.op.is_elementwise or node.op in (ops.BROADCAST, ops.WINDOW, ops.GATHER):
            return arg.size != node.size
        return node.op in self.kernels and self.kernels[node.op].rereads(node, position)

    def _split_expressions(self, computed: Iterable[Tensor]) -> None:
        """Stores more wherever an expression would be too large, or would have to divide to find its elements."""
        depths: dict[Tensor, int] = defaultdict(int)
        flat: set[Tensor] = set()  # read at their own offsets, so a reshape costs nothing

        def is_flat(tensor: Tensor) -> bool:
            return tensor in self.stored or tensor in flat or tensor.size == 1

        for node in computed:
            if node.op is ops.RESHAPE and _merges_last_axis(node) and not is_flat(node.args[0]):
                self.stored.add(node.args[0])
            inlined = [arg for arg in node.args if arg not in self.stored and arg.op.is_fusible and not arg.is_literal]
            if len(self.reads(node)) > _MAX_BUFFERS or any(depths[arg] >= _MAX_DEPTH for arg in inlined):
                self.stored.update(inlined)
            self._sources[node] = self.reads(node)
            depths[node] = _levels(node) + max((depths[arg] for arg in inlined if arg not in self.stored), default=0)
            in_order = keeps_order(node) or (
                node.op.is_elementwise and all(a.size in (1, node.size) for a in node.args)
            )
            if in_order and all(map(is_flat, node.args)):
                flat.add(node)


def _levels(node: Tensor) -> int:
    """How deeply a node nests its operands in an expression. Kernels are generated by recursion."""
    if node.op is ops.CONCAT:
        return len(node.args).bit_length()
    return max(node.rank, 1) if node.op is ops.PAD else 3 if node.op is ops.GATHER else 1


def _loaded_constants(nodes: Iterable[Tensor]) -> set[Tensor]:
    """The constant expressions to work out at load: those that take little more memory than their sources."""
    source_bytes: dict[Tensor, int] = {}

    def size(tensor: Tensor) -> int:
        return dims.estimate(tensor.size) * tensor.dtype.itemsize

    loaded = set()
    for node in nodes:
        if node.is_constant:
            source_bytes[node] = max((source_bytes.get(arg, size(arg)) for arg in node.args), default=0)
            worthwhile = node.op is ops.TRANSPOSE or (node.op.cost > 0 and not node.is_literal)
            if worthwhile and size(node) <= max(2 * source_bytes[node], 2**20):
                loaded.add(node)
    return loaded


def _has_many_taps(node: Tensor) -> bool:
    """Whether testing each tap of a window for padding would cost more than a padded copy."""
    return node.op is ops.WINDOW and dims.estimate(node.size) > _MOST_TESTS * dims.estimate(node.args[0].size)


def _merges_last_axis(reshape: Tensor) -> bool:
    source = reshape.args[0].shape
    runs = [[axis for axis in before if source[axis] != 1] for before, _ in reshape_groups(source, reshape.shape)]
    return len(next((run for run in reversed(runs) if run), ())) > 1
