"""Matrix products and determinants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ortkiln.graph import flow, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import BOOL, I64, Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common
from ortkiln.operators.registry import all_rules
from ortkiln.operators.rule import MICROSOFT, Family, Node

lowers = Family()

_GEMM_ACTIVATIONS = frozenset(
    {"Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"}
)


@lowers("MatMul", versions=(1, 9, 13))
def matmul(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    return common.matmul(g, a, b)


@lowers("FusedMatMul", versions=(1,), domain=MICROSOFT)
@lowers("TransposeMatMul", versions=(1,), domain=MICROSOFT)
def fused_matmul(
    g: Graph,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    if transBatchA or transBatchB:
        require(a.rank == b.rank > 2, f"it moves batch axes at ranks {a.rank} and {b.rank}; one rank over 2 is needed")

    def arranged(x: Tensor, transposed: int, rows_first: int) -> Tensor:
        x = g.move_axis(x, 0, -2) if rows_first else x
        return g.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    return common.matmul(g, arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)) * alpha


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


@lowers("FusedGemm", versions=(1,), domain=MICROSOFT)
def fused_gemm(
    g: Graph,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    node: Node,
) -> Sequence[Tensor | None]:
    require(activation in _GEMM_ACTIVATIONS, f"activation {activation!r} is not supported")
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    source = replace(node.source, attributes={name: value for name, value in given.items() if value is not None})
    rule = next(rule for rule in all_rules() if (rule.domain, rule.op_type) == ("", activation))
    y = gemm(g, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return rule.lower(g, [y], replace(node, source=source))


@lowers("Det", versions=(11, 22))
def det(g: Graph, x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting. Pivot rows are marked as used instead of being swapped."""
    require(x.rank >= 2, f"its input has rank {x.rank}; it must hold matrices")
    batch, rows, columns = x.shape[:-2], x.rank - 2, x.rank - 1
    order = g.same_size(x.shape[-2], x.shape[-1], "a matrix with {} rows and {} columns is not square")
    x = g.with_shape(x, (*batch, order, order))

    def eliminate(index: Dim, carried: Sequence[Tensor]) -> flow.Iteration:
        matrix, used, product = carried
        row = g.iota(order, rows, x.rank)
        column = g.slice(matrix, columns, index, 1)
        magnitude = g.where(used, -1, abs(column))
        is_largest = g.equal(magnitude, g.reduce(ops.MAX, magnitude, [rows])) | ~g.equal(magnitude, magnitude)
        chosen = g.reduce(ops.MIN, g.where(is_largest, row, order), [rows])
        pivot_row = g.reduce(ops.ADD, g.where(g.equal(row, chosen), matrix, 0), [rows])
        pivot = g.slice(pivot_row, columns, index, 1)
        swaps = g.reduce(ops.ADD, g.cast(~used & (row < chosen), I64), [rows])
        product = product * g.where(g.equal(swaps & 1, 0), pivot, -pivot)
        factor = g.where(g.equal(pivot, 0), 0, column / pivot)
        return flow.Iteration([matrix - factor * pivot_row, used | g.equal(row, chosen), product])

    initial = [x, g.full((*batch, order, 1), False, BOOL), g.full((*batch, 1, 1), 1, x.dtype)]
    (_, _, product), _ = flow.loop(g, order, initial, eliminate)
    return g.reshape(product, batch)
