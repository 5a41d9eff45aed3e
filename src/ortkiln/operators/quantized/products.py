"""Matrix products of 8-bit integers."""

from __future__ import annotations

from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import F32, Tensor, require
from ortkiln.graph.integer_products import integer_contract
from ortkiln.operators.common import unsqueeze
from ortkiln.operators.quantized import scaling
from ortkiln.operators.rule import MICROSOFT, Family

lowers = Family()


@lowers("MatMulInteger", versions=(10,))
def matmul_integer(
    g: Graph, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _without_vector_axes(g, _sums(g, a, b, a_zero, b_zero), a, b)


@lowers("QLinearMatMul", versions=(10, 21))
def qlinear_matmul(
    g: Graph,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    require(F32 not in (a.dtype, b.dtype, y_zero.dtype), "it works on float8; only 8-bit integers are supported")
    y_scale, y_zero = scaling.per_tensor(g, y_scale, y_zero, y_zero.dtype)
    scale = scaling.single(g, a_scale, "a scale") * _per_column(g, b_scale, b) / y_scale
    return _without_vector_axes(g, scaling.requantize(g, _sums(g, a, b, a_zero, b_zero), scale, y_zero), a, b)


@lowers("MatMulIntegerToFloat", versions=(1,), domain=MICROSOFT)
def matmul_integer_to_float(
    g: Graph,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = g.cast(_sums(g, a, b, a_zero, b_zero), F32)
    # The fusion that makes this operator takes the scales from a Mul, in either order and of any shape.
    scale = a_scale * b_scale
    if bias is None:
        product = _without_vector_axes(g, sums, a, b)
        return product * g.broadcast(g.reshape(scale, ()) if scale.size == 1 else scale, product.shape)
    require(1 in (a_scale.size, b_scale.size), "it has a bias, and neither scale is known to be a single value")
    return _without_vector_axes(g, sums * _per_column(g, scale, b) + g.reshape(bias, sums.shape[-1:]), a, b)


@lowers("DynamicQuantizeMatMul", versions=(1,), domain=MICROSOFT)
def dynamic_quantize_matmul(
    g: Graph, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = scaling.quantize_dynamically(g, a)
    return matmul_integer_to_float(g, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@lowers("QGemm", versions=(1,), domain=MICROSOFT)
def qgemm(
    g: Graph,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(a.rank == b.rank == 2, f"its operands have ranks {a.rank} and {b.rank}; they must be matrices")
    require((y_scale is None) == (y_zero is None), "its output needs both a scale and a zero point, or neither")
    a = g.transpose(a, [1, 0]) if transA else a
    b = g.transpose(b, [1, 0]) if transB else b
    sums = _sums(g, a, b, a_zero, b_zero)
    if bias is not None:
        sums = sums + g.broadcast(bias, sums.shape)
    scale = scaling.single(g, a_scale, "a scale") * alpha * scaling.per_axis(g, b_scale, b.shape[1])
    if y_scale is None or y_zero is None:
        return g.cast(sums, F32) * scale
    y_scale, y_zero = scaling.per_tensor(g, y_scale, y_zero, y_zero.dtype)
    return scaling.requantize(g, sums, scale / y_scale, y_zero)


def _per_column(g: Graph, parameter: Tensor, b: Tensor) -> Tensor:
    """A scale or a zero point of `b`, which may differ between columns and between matrices."""
    if parameter.size == 1 or b.rank == 1:
        return scaling.single(g, parameter, "a scale or zero point of a vector")
    if parameter.rank == 1:
        return scaling.per_axis(g, parameter, b.shape[-1])
    return g.with_shape(parameter, replaced(b.shape, b.rank - 2, 1))


def _sums(g: Graph, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """`numpy.matmul` of the operands less their zero points, except that a vector counts as a matrix."""
    require(a.rank > 0 and b.rank > 0, "it multiplies a scalar")
    a_zero = scaling.single_zero(g, a_zero, a.dtype)
    b_zero = g.constant(0, b.dtype) if b_zero is None else _per_column(g, b_zero, b)
    a = unsqueeze(g, a, 0) if a.rank == 1 else a
    b = unsqueeze(g, b, 1) if b.rank == 1 else b
    if b.rank == 2:
        return integer_contract(g, a, b, a_zero, b_zero)
    batch = g.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = g.broadcast(a, batch + a.shape[-2:]), g.broadcast(b, batch + b.shape[-2:])
    return integer_contract(g, a, b, a_zero, b_zero, batch=len(batch))


def _without_vector_axes(g: Graph, product: Tensor, a: Tensor, b: Tensor) -> Tensor:
    *batch, rows, columns = product.shape
    return g.reshape(product, batch + [rows] * (a.rank > 1) + [columns] * (b.rank > 1))
