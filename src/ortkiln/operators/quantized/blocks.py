"""Weights of a few bits, with a scale for each block."""

from __future__ import annotations

from ortkiln.graph import dims, fused, storage
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import F32, I8, I64, U8, Tensor, require
from ortkiln.graph.source import ElementType
from ortkiln.operators.common import normalize_axis, take
from ortkiln.operators.quantized import scaling
from ortkiln.operators.rule import MICROSOFT, Family, Node

lowers = Family()

_INT8_ACCURACY = 4
_LARGEST_ROUNDED_BLOCK = 256  # larger ones are multiplied in float32


@lowers("MatMulNBits", versions=(1,), domain=MICROSOFT)
def matmul_n_bits(
    g: Graph,
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` allows `a` to be rounded. It is only at level 4, to int8."""
    _require_layout(bits, block_size)
    require(not weight_prepacked, "its weights are packed for another provider's kernel")
    require(a.rank > 0, "it multiplies a scalar")
    blocks = dims.ceil_div(K, block_size)
    scales = g.reshape(scales, [N, blocks])
    if zeros is None:
        zeros = g.full([N, blocks], 2 ** (bits - 1), U8)
    elif zeros.dtype == U8:
        require(groups is None, "it has g_idx and packed zero points, which the CPU provider then ignores")
        zeros = storage.unpack(g, g.reshape(zeros, [N, dims.ceil_div(blocks * bits, 8)]), bits, blocks)
    else:
        zeros = g.reshape(zeros, [N, blocks])
    length = block_size * bits // 8
    is_constant = all(x.is_constant and x.size != 0 for x in (packed, scales, zeros))
    if is_constant and groups is None and zeros.dtype == U8 and bits > 2:
        a, packed = g.with_shape(a, (*a.shape[:-1], K)), g.reshape(packed, [N, blocks, length])
        rounds = accuracy_level == _INT8_ACCURACY and block_size <= _LARGEST_ROUNDED_BLOCK
        product = fused.block_dense(g, a, packed, scales, zeros, bits=bits, rounds=rounds)
    else:
        steps = storage.unpack(g, g.reshape(packed, [N, blocks * length]), bits, K)
        product = g.contract(a, g.transpose(_weights(g, steps, scales, zeros, groups, block_size), [1, 0]))
    return product if bias is None else product + g.with_shape(bias, [N])


def _weights(g: Graph, steps: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor | None, block: int) -> Tensor:
    if groups is None:
        return _dequantize_blocks(g, steps, scales, zeros, 1, block)
    require(groups.rank == 1, f"g_idx has rank {groups.rank}; it must be a vector")
    groups = g.cast(g.slice(groups, 0, 0, steps.shape[1]), I64)
    g.verify((groups < 0) | (groups >= scales.shape[1]), "g_idx names a block that does not exist")
    return scaling.dequantize(g, steps, take(g, scales, groups, 1), take(g, zeros, groups, 1))


@lowers("GatherBlockQuantized", versions=(1,), domain=MICROSOFT)
def gather_block_quantized(
    g: Graph,
    data: Tensor,
    index: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    node: Node,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only what is gathered is dequantized. An index out of range gives zeros, as in the CPU provider."""
    element, [output] = node.input_types[0], node.output_types
    assert element is not None
    assert output is not None
    axis, blocked, last = (
        normalize_axis(gather_axis, data.rank),
        normalize_axis(quantize_axis, data.rank),
        data.rank - 1,
    )
    is_bytes, shape = element == ElementType.UINT8, data.shape
    if is_bytes:
        require(axis == 0 and 0 < blocked == last, "uint8 data must be gathered on axis 0 and quantized on the last")
        shape = replaced(shape, last, shape[last] * 8 // bits)
    elif data.dtype == F32:
        require(zeros is None, "floating-point data cannot have zero points")
    whole_axis = data.dtype == F32 and block_size == 0
    if not whole_axis:
        _require_layout(bits, block_size)
    count = 1 if whole_axis else dims.ceil_div(shape[blocked], block_size)
    scales = (g.broadcast if data.dtype == F32 else g.with_shape)(scales, replaced(shape, blocked, count))
    if zeros is not None:
        length = dims.ceil_div(count * bits, 8) if is_bytes else count
        zeros = g.with_shape(zeros, replaced(shape, blocked, length))

    index, size = g.cast(index, I64), shape[axis]
    inside = g.reshape((index >= -size) & (index < size), index.shape + (1,) * (last - axis))
    index = g.where(index < 0, index + size, index)
    steps = _take_steps(g, data, element, index, axis)
    if axis == blocked and not whole_axis:
        index = index / block_size
    scales = take(g, scales, index, axis)
    if zeros is None:
        zeros = g.full(scales.shape, 2 ** (bits - 1) if is_bytes else 0, data.dtype)
    else:
        zeros = take(g, zeros, index, axis)
        zeros = storage.unpack(g, zeros, bits, count) if is_bytes else zeros
    steps = storage.unpack(g, steps, bits, shape[last]) if is_bytes else steps
    if axis == blocked or whole_axis:
        real = scaling.dequantize(g, steps, scales, zeros)
    else:
        real = _dequantize_blocks(g, steps, scales, zeros, blocked + (index.rank - 1) * (blocked > axis), block_size)
    return storage.rounded(g, g.where(inside, real, 0), output)


def _require_layout(bits: int, block_size: int) -> None:
    require(bits in (2, 4, 8), f"its weights have {bits} bits; they must have 2, 4 or 8")
    is_power = block_size >= 16 and block_size.bit_count() == 1
    require(is_power, f"block_size is {block_size}; it must be a power of two, at least 16")


def _dequantize_blocks(g: Graph, steps: Tensor, scales: Tensor, zeros: Tensor, axis: int, block: int) -> Tensor:
    return scaling.blockwise(
        g, lambda *parts: scaling.dequantize(g, *parts), steps, scales, zeros, axis=axis, block=block
    )


def _take_steps(g: Graph, data: Tensor, element: ElementType, index: Tensor, axis: int) -> Tensor:
    """Gathers. Where its rows are whole bytes, a table of 4-bit integers stays packed in memory."""
    *rows, length = data.shape
    if element not in (ElementType.INT4, ElementType.UINT4) or axis == len(rows) or length // 2 * 2 != length:
        return take(g, data, index, axis)
    packed = g.reshape(storage.narrow(g, data, element), (*rows, length // 2))
    return storage.unpack(g, take(g, packed, index, axis), 4, length, signed=data.dtype == I8)
