"""Applies a rule to every node of a graph, and drops what is no longer used."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

from ortkiln.background import checkpoint
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Block, Tensor

Uses: TypeAlias = Counter[Tensor]
# Builds and returns a node's replacement, of the same shape and type, or returns None.
Rule: TypeAlias = Callable[[Graph, Tensor, Uses], Tensor | None]


def prune(g: Graph) -> Uses:
    """Drops the nodes that no result or effect needs, and counts the uses of the others."""
    uses: Uses = Counter()

    def visit(block: Block) -> None:
        uses.update(block.results)
        kept = []
        for node in reversed(block.nodes):
            if node in uses or node.op.is_effect:
                kept.append(node)
                uses.update(node.args)
                for body in node.bodies:
                    visit(body)
        block.nodes = kept[::-1]

    visit(g.main)
    g.forget()
    return uses


def rewrite(g: Graph, rule: Rule) -> None:
    """Visits the nodes in order, so a rule sees operands that have been rewritten already."""
    checkpoint()
    uses = prune(g)
    g.checks_sizes = False
    replacements: dict[Tensor, Tensor] = {}

    def visit(block: Block) -> None:
        nodes, block.nodes = block.nodes, []
        with g.inside(block):
            for node in nodes:
                node.args = tuple(replacements.get(arg, arg) for arg in node.args)
                for body in node.bodies:
                    visit(body)
                g.origin = node.origin
                new = rule(g, node, uses)
                if new is None:
                    new = g.keep(node)
                if new is not node:
                    assert (new.shape, new.dtype) == (node.shape, node.dtype), f"{node} became {new}"
                    replacements[node] = new
                    uses[new] += uses[node]
        block.results = [replacements.get(result, result) for result in block.results]

    visit(g.main)
