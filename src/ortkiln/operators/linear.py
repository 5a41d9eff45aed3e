"""Matrix products."""

from __future__ import annotations

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor, require
from ortkiln.operators import common
from ortkiln.operators.rule import Family

lowers = Family()


@lowers("MatMul", versions=(1, 9, 13))
def matmul(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    return common.matmul(g, a, b)


@lowers("Gemm", versions=(7, 9, 11, 13))
def gemm(
    g: Graph,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(a.rank == b.rank == 2, f"its operands have ranks {a.rank} and {b.rank}; both must be matrices")
    require(a.dtype.kind == "f", f"its type is {a.dtype}; it must be floating-point")
    y = g.contract(g.transpose(a, [1, 0]) if transA else a, g.transpose(b, [1, 0]) if transB else b) * alpha
    return y if c is None or beta == 0 else y + g.broadcast(c * beta, y.shape)
