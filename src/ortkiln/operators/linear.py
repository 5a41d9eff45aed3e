"""Matrix products."""

from __future__ import annotations

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.operators import common
from ortkiln.operators.rule import Family

lowers = Family()


@lowers("MatMul", versions=(1, 9, 13))
def matmul(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    return common.matmul(g, a, b)
