"""Conversions between element types."""

from __future__ import annotations

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.operators import storage
from ortkiln.operators.rule import Family, Node

lowers = Family()


@lowers("Cast", versions=(6, 9, 13, 19, 21, 23, 24, 25))
def cast(g: Graph, x: Tensor, *, node: Node, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast_like(g, x, x, node=node, saturate=saturate, round_mode=round_mode)


@lowers("CastLike", versions=(15, 19, 21, 23, 24, 25))
def cast_like(g: Graph, x: Tensor, _: Tensor, *, node: Node, saturate: int = 1, round_mode: str = "up") -> Tensor:
    [target] = node.output_types
    assert target is not None
    return g.cast(g.cast(x, target.storage), storage.compute_type(target))
