"""Operators that quantize or dequantize."""

from __future__ import annotations

from collections.abc import Callable

from ortkiln.graph import dims, ops, storage
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, U8, Tensor, require
from ortkiln.graph.source import ElementType
from ortkiln.operators.common import normalize_axis
from ortkiln.operators.quantized import elementwise, scaling
from ortkiln.operators.rule import MICROSOFT, Family, Node

lowers = Family()

_VERSIONS = (10, 13, 19, 21, 23, 24, 25, 28)
_MOST_STEPS = 32  # from a product to its dequantized result


@lowers("QuantizeLinear", versions=_VERSIONS)
@lowers("QuantizeLinear", versions=(1,), domain=MICROSOFT)
def quantize_linear(
    g: Graph,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    node: Node,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """Like the CPU provider, it adds no zero point to floats."""
    target = _output_type(node)
    dtype = storage.compute_type(target)
    require(scale.dtype == F32, f"its scale is {scale.dtype}; it must be a float")
    is_half = node.version >= 23 and (precision or node.input_types[1]) == ElementType.FLOAT16
    require(is_half or precision in (0, ElementType.FLOAT), f"precision is {precision}; it must be float or float16")
    division = ElementType.FLOAT16 if is_half else ElementType.FLOAT

    def convert(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        if not is_half and target in (ElementType.UINT8, ElementType.INT8) and x.dtype == F32:
            for shortcut in (scaling.original_steps, _residual_sum):
                if (found := shortcut(g, x, scale, zero)) is not None:
                    return found
        steps = storage.rounded(g, storage.rounded(g, x, division) / storage.rounded(g, scale, division), division)
        if dtype == F32:
            return storage.rounded(g, steps, target, saturate=bool(saturate))
        return scaling.to_steps(g, steps, zero, storage.bit_width(target))

    zero = g.full(scale.shape, 0, dtype) if zero is None else zero
    return _with_parameters(g, convert, x, scale, zero, axis, block_size)


@lowers("DequantizeLinear", versions=_VERSIONS)
@lowers("DequantizeLinear", versions=(1,), domain=MICROSOFT)
def dequantize_linear(
    g: Graph,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    node: Node,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    if zero is not None and x.dtype == F32:
        g.verify(~g.equal(zero, 0), "the zero point of a floating-point type must be 0")
        zero = None
    zero = g.full(scale.shape, 0, x.dtype) if zero is None else zero
    real = _with_parameters(g, lambda *operands: scaling.dequantize(g, *operands), x, scale, zero, axis, block_size)
    return storage.rounded(g, real, _output_type(node))


@lowers("DynamicQuantizeLinear", versions=(11,))
def dynamic_quantize_linear(g: Graph, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return scaling.quantize_dynamically(g, x)


def _residual_sum(g: Graph, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor | None:
    """A QDQ model's sum of uint8 as QLinearAdd, which the CPU provider makes of it too.

    The two can round a tie differently. So it is only done after a product, whose last bits differ anyway.
    """
    if x.op is not ops.ADD or not scaling.is_ordinary(scale) or any(arg.shape != x.shape for arg in x.args):
        return None
    a, b = (scaling.dequantized_from(g, arg) for arg in x.args)
    if not a or not b or not a[0].dtype == b[0].dtype == zero.dtype == U8 or not any(map(_follows_product, x.args)):
        return None
    return elementwise.qlinear_add(g, *a, *b, scale, zero)


def _follows_product(x: Tensor) -> bool:
    for _ in range(_MOST_STEPS):
        operands = [arg for arg in x.args if not arg.is_constant]
        if not operands or not x.op.is_fusible:
            break
        x = operands[0]
    return x.op is ops.CONTRACT


def _output_type(node: Node) -> ElementType:
    [element] = node.output_types
    assert element is not None
    return element


def _with_parameters(
    g: Graph, function: Callable[..., Tensor], x: Tensor, scale: Tensor, zero: Tensor, axis: int, block: int
) -> Tensor:
    """Applies an elementwise function with a scale and a zero point per tensor, per axis or per block."""
    require(block >= 0, f"block_size {block} is negative")
    if scale.rank <= 1 and (scale.size == 1 or x.rank == 0 or (not block and not -x.rank <= axis < x.rank)):
        return function(x, *scaling.per_tensor(g, scale, zero, zero.dtype))
    axis = normalize_axis(axis, x.rank)
    if block:
        return scaling.blockwise(g, function, x, scale, zero, axis=axis, block=block)
    g.check(dims.equal(scale.size, zero.size), "it has {} scales and {} zero points", scale.size, zero.size)
    return function(x, *(scaling.per_axis(g, each, x.shape[axis], x.rank - 1 - axis) for each in (scale, zero)))
