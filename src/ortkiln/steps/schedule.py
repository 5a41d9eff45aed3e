"""Decides which tensors are stored in memory. The others are computed inside the kernels that read them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import ELEMENTWISE, FUSIBLE, TRANSCENDENTAL, VIEWS, Tensor
from ortkiln.graph.folding import SMALL
from ortkiln.graph.fused import extras_of
from ortkiln.graph.indexing import beneath_views, keeps_order, reshape_groups, underlying

_FREE = VIEWS | {"iota", "dims"}

# Chains of up to this many simple operations are computed again for each reader, and longer ones if they are small.
_CHEAP, _CHEAP_IF_SMALL = 3, 24
_MAX_BUFFERS, _MAX_DEPTH = 28, 40  # of one fused expression
_MOST_TESTS = 12  # for each element
_REPEATEDLY = "repeatedly"


def _is_literal(tensor: Tensor) -> bool:
    return tensor.is_constant and tensor.size == 1


class Schedule:
    def __init__(self, g: Graph) -> None:
        self._nodes = list(g.main.walk())
        self._cost = _costs(self._nodes)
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
            if node.is_constant and (not ways[node] or _is_literal(node)):
                continue
            cheap = self._cost[node] <= (_CHEAP_IF_SMALL if dims.estimate(node.size) <= SMALL else _CHEAP)
            shared = len(ways[node]) > 1 or _REPEATEDLY in ways[node]
            if node.op not in FUSIBLE or node in self._loaded or (shared and not cheap and node.op not in _FREE):
                self.stored.add(node)
            if node.is_constant and node in self.stored:
                continue
            computed.append(node)
            self.stored.update(_must_be_stored(node))
            if _has_many_taps(node) and (padded := beneath_views(node.args[0])).op == "pad":
                self.stored.add(padded)
            own = {node} if node in self.stored else ways[node]
            for position, arg in enumerate(node.args):
                if arg.op == "constant":
                    if not _is_literal(arg):
                        self.stored.add(arg)
                elif _repeats(node, position) or _REPEATEDLY in own or len(own) > 1:
                    ways[arg].add(_REPEATEDLY)
                else:
                    ways[arg] |= own if node.op in ELEMENTWISE else {(node, position)}
        return computed[::-1]

    def _split_expressions(self, computed: Iterable[Tensor]) -> None:
        """Stores more wherever an expression would be too large, or would have to divide to find its elements."""
        depths: dict[Tensor, int] = defaultdict(int)
        flat: set[Tensor] = set()  # read at their own offsets, so a reshape costs nothing

        def is_flat(tensor: Tensor) -> bool:
            return tensor in self.stored or tensor in flat or tensor.size == 1

        for node in computed:
            if node.op == "reshape" and _merges_last_axis(node) and not is_flat(node.args[0]):
                self.stored.add(node.args[0])
            fused = [arg for arg in node.args if arg not in self.stored and arg.op in FUSIBLE and not _is_literal(arg)]
            if len(self.reads(node)) > _MAX_BUFFERS or any(depths[arg] >= _MAX_DEPTH for arg in fused):
                self.stored.update(fused)
            self._sources[node] = self.reads(node)
            depths[node] = _levels(node) + max((depths[arg] for arg in fused if arg not in self.stored), default=0)
            in_order = keeps_order(node) or (
                node.op in ELEMENTWISE and all(a.size in (1, node.size) for a in node.args)
            )
            if in_order and all(map(is_flat, node.args)):
                flat.add(node)


def _levels(node: Tensor) -> int:
    """How deeply a node nests its operands in an expression. Kernels are generated by recursion."""
    if node.op == "concat":
        return len(node.args).bit_length()
    return max(node.rank, 1) if node.op == "pad" else 3 if node.op == "gather" else 1


def _costs(nodes: Iterable[Tensor]) -> dict[Tensor, int]:
    """What an element would cost if nothing that can be fused were stored."""
    costs: dict[Tensor, int] = {}
    for node in nodes:
        inherited = sum(costs.get(arg, 0) for arg in node.args if not arg.is_constant)
        costs[node] = min(_own_cost(node) + inherited, 100) if node.op in FUSIBLE else 0
    return costs


def _own_cost(node: Tensor) -> int:
    if node.op == "pad" and node.shape[-1:] == node.args[0].shape[-1:]:
        return 2  # whole vectors are inside or outside
    if node.op in ELEMENTWISE:
        return 12 if node.op in TRANSCENDENTAL else 1
    return 0 if node.op in _FREE else 100 if node.op == "fold" else 4


def _loaded_constants(nodes: Iterable[Tensor]) -> set[Tensor]:
    """The constant expressions to work out at load: those that take little more memory than their sources."""
    source_bytes: dict[Tensor, int] = {}

    def size(tensor: Tensor) -> int:
        return dims.estimate(tensor.size) * tensor.dtype.itemsize

    loaded = set()
    for node in nodes:
        if node.is_constant:
            source_bytes[node] = max((source_bytes.get(arg, size(arg)) for arg in node.args), default=0)
            worthwhile = node.op == "transpose" or (node.op not in _FREE and not _is_literal(node))
            if worthwhile and size(node) <= max(2 * source_bytes[node], 2**20):
                loaded.add(node)
    return loaded


def _must_be_stored(node: Tensor) -> Iterator[Tensor]:
    """What kernels and the host read by address."""
    if node.op in ("read", "loop", "extern"):
        yield from map(underlying, node.args)
    elif node.op in ("dense", "attention", "argsort"):
        strided = node.args[1:3] if node.op == "attention" else node.args[:1]
        yield from (source for source in map(beneath_views, strided) if not _is_literal(source))
    if node.op == "dense":
        yield node.args[1]
    elif node.op == "block_dense":
        yield from (source for source in map(underlying, node.args[:4]) if not _is_literal(source))
    elif node.op == "attention":
        yield from (extra for extra in extras_of(node) if 1 not in extra.shape[-2:] and _reads_matrix(extra))


def _has_many_taps(node: Tensor) -> bool:
    """Whether testing each tap of a window for padding would cost more than a padded copy."""
    return node.op == "window" and dims.estimate(node.size) > _MOST_TESTS * dims.estimate(node.args[0].size)


def _reads_matrix(tensor: Tensor, budget: int = 8) -> bool:
    """Whether a mask is more than a few operations on rows and columns, as a causal mask is."""
    if sum(size != 1 for size in tensor.shape[-2:]) < 2:
        return False
    if tensor.op not in ELEMENTWISE | {"broadcast", "transpose"} or not budget:
        return True
    return any(_reads_matrix(arg, budget - 1) for arg in tensor.args)


def _repeats(node: Tensor, position: int) -> bool:
    """Whether computing each element of `node` once reads elements of this operand several times."""
    arg = node.args[position]
    if node.op == "gather" and position == 0:
        return dims.estimate(node.size) > dims.estimate(arg.size)
    if node.op in ELEMENTWISE | {"broadcast", "window", "gather"}:
        return arg.size != node.size
    if node.op in ("dense", "block_dense", "normalize"):
        return arg in extras_of(node) and arg.size != node.size
    return node.op == "to_winograd" or (node.op in ("attention", "from_winograd") and position > 0)


def _merges_last_axis(reshape: Tensor) -> bool:
    source = reshape.args[0].shape
    runs = [[axis for axis in before if source[axis] != 1] for before, _ in reshape_groups(source, reshape.shape)]
    return len(next((run for run in reversed(runs) if run), ())) > 1
