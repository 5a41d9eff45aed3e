"""Fuses the elementwise steps after a contraction or a normalization into it, saving their passes over memory."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

from ortkiln.graph import fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I8, U8, Tensor
from ortkiln.graph.epilogue import Epilogue
from ortkiln.graph.fused import has_fused_type
from ortkiln.graph.indexing import underlying
from ortkiln.graph.op import Op
from ortkiln.graph.rewriting import Uses, prune, rewrite

_MOST_STEPS = 48
_MOST_EXTRAS = 20  # that are in memory. IREE's runtime gives a kernel 32 buffers at most.


def fuse_epilogues(g: Graph) -> None:
    _fuse(g, (ops.CONTRACT, fused.BLOCK_DENSE, fused.NORMALIZE), extends=False)


def extend_epilogues(g: Graph, starts: Container[Op]) -> None:
    """Fuses the steps that a back end has added after these operators."""
    _fuse(g, starts, extends=True)


def _fuse(g: Graph, starts: Container[Op], *, extends: bool) -> None:
    uses = prune(g)
    chains: dict[Tensor, list[Tensor]] = {}  # by their last node
    for block in g.main.blocks():
        users: dict[Tensor, list[int]] = defaultdict(list)
        for position, node in enumerate(block.nodes):
            for arg in node.args:
                users[arg].append(position)
        taken: set[Tensor] = set()
        # Where two chains meet, the later one goes on: the other's result exists by then.
        for node in reversed(block.nodes):
            if node.op in starts and (extends or has_fused_type(node)) and not node.is_constant:
                # A normalization keeps its row in a float32 result between passes, unless that is stored already.
                any_type = node.op is not fused.NORMALIZE or (extends and not underlying(node.args[0]).op.is_fusible)
                chain = _chain(node, block.nodes, users, uses, taken, any_type)
                chains[chain[-1]] = chain
                taken.update(chain)
    members = {node for chain in chains.values() for node in chain[:-1]}

    def replace(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        if node in members:
            return node  # not kept: only the rest of its chain used it
        return _fused(g, chains[node]) if node in chains else None

    rewrite(g, replace)


def _chain(
    start: Tensor,
    nodes: Sequence[Tensor],
    users: Mapping[Tensor, list[int]],
    uses: Uses,
    taken: Container[Tensor],
    any_type: bool,
) -> list[Tensor]:
    """The most steps after `start` of which only the last is used by anything else."""
    chain, length, ends_in_bytes = [start], 1, False
    pending, open_uses, extras = sorted(users[start]), uses[start], set(start.extras)
    while pending and len(chain) <= _MOST_STEPS:
        node = nodes[heapq.heappop(pending)]
        if node is chain[-1]:
            continue
        if not node.op.is_elementwise or node.shape != start.shape or node in taken:
            break
        extras.update(arg for arg in node.args if arg not in chain)
        if sum(not extra.is_literal for extra in extras) > _MOST_EXTRAS:
            break
        open_uses -= sum(arg in chain for arg in node.args)
        chain.append(node)
        # Quantized results are stored as such, and not as the floats that their readers make of them.
        if open_uses == 0 and (any_type or node.dtype == F32) and (not ends_in_bytes or node.dtype.itemsize < 4):
            length, ends_in_bytes = len(chain), ends_in_bytes or node.dtype in (U8, I8)
        open_uses += uses[node]
        for position in users[node]:
            heapq.heappush(pending, position)
    return chain[:length]


def _fused(g: Graph, chain: Sequence[Tensor]) -> Tensor:
    start, *steps = chain
    extras = list(dict.fromkeys(arg for step in steps for arg in step.args if arg not in chain))
    epilogue = start.epilogue.then(Epilogue.of([start, *extras], steps), len(start.extras), len(extras))
    g.origin, op = start.origin, fused.DENSE if start.op is ops.CONTRACT else start.op
    return g.node(op, [*start.args, *extras], start.shape, chain[-1].dtype, start.attrs, epilogue)
