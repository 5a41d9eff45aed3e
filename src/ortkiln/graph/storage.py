"""Types that are only stored. Rules see them widened, and they are narrowed again where they leave a partition."""

from __future__ import annotations

from ortkiln.graph import dims, ops, small_floats
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F16, F32, I8, U8, Declined, DType, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.source import ElementType, TensorData

_UNSUPPORTED = (ElementType.STRING, ElementType.COMPLEX64, ElementType.COMPLEX128)


def compute_type(element: ElementType | None) -> DType:
    """The type in which rules see values of this ONNX type."""
    if element is None:
        raise Declined("it works on a sequence, a map or an optional; only tensors are supported")
    if element in _UNSUPPORTED:
        raise Declined(f"type {element.name.lower()} is not supported")
    if element == ElementType.FLOAT16 or element in small_floats.TYPES:
        return F32
    return I8 if element in (ElementType.INT4, ElementType.INT2) else element.storage


def bit_width(element: ElementType) -> int:
    return 8 * element.storage.itemsize // element.per_byte


def stored_shape(element: ElementType, shape: Shape) -> Shape:
    return shape if element.per_byte == 1 else (dims.ceil_div(dims.product(shape), element.per_byte),)


def widen(g: Graph, stored: Tensor, element: ElementType, shape: Shape) -> Tensor:
    """The values of a tensor of `element.storage` and `stored_shape(element, shape)`."""
    dtype = compute_type(element)
    if element.per_byte > 1:
        stored = g.reshape(unpack(g, stored, bit_width(element), dims.product(shape), signed=dtype == I8), shape)
    return small_floats.decode(g, stored, element) if element in small_floats.TYPES else g.cast(stored, dtype)


def narrow(g: Graph, x: Tensor, element: ElementType) -> Tensor:
    """The inverse of `widen`."""
    if element.per_byte > 1 and (stored := _packed_source(g, x, element)) is not None:
        return stored
    if element in small_floats.TYPES:
        x = small_floats.encode(g, x, element)
    if element.per_byte > 1:
        return _pack(g, g.cast(x, U8), bit_width(element))
    return g.cast(x, element.storage)


def rounded(g: Graph, x: Tensor, element: ElementType, *, saturate: bool = False, round_mode: str = "up") -> Tensor:
    """The values of a floating-point type that are nearest to `x`, widened. Types below float32 round twice."""
    x = g.cast(x, compute_type(element))
    if element in small_floats.TYPES:
        x = small_floats.without_payload(g, x)
        codes = small_floats.encode(g, x, element, saturate=saturate, round_mode=round_mode)
        return small_floats.decode(g, codes, element)
    return g.cast(g.cast(x, F16), F32) if element == ElementType.FLOAT16 else x


def constant(g: Graph, data: TensorData) -> Tensor:
    compute_type(data.type)
    return widen(g, g.constant(data.array), data.type, data.shape)


def unpack(g: Graph, packed: Tensor, bits: int, count: Dim, *, signed: bool = False) -> Tensor:
    """The first `count` fields of each row of bytes, as 8-bit integers. A byte's lowest bits come first."""
    if bits < 8:
        *rows, length = packed.shape
        raised = g.reshape(packed, (*rows, length, 1)) << g.constant(range(8 - bits, -1, -bits), U8)
        packed = g.reshape(g.bitcast(raised, I8 if signed else U8) >> (8 - bits), (*rows, length * (8 // bits)))
    return g.slice(packed, packed.rank - 1, 0, count)


def _pack(g: Graph, x: Tensor, bits: int) -> Tensor:
    per_byte = 8 // bits
    length = dims.ceil_div(x.size, per_byte)
    flat = g.pad(g.reshape(x, [x.size]), [0], [length * per_byte - x.size]) & (2**bits - 1)
    packed = g.slice(flat, 0, 0, length, per_byte)
    for field in range(1, per_byte):
        packed = packed | (g.slice(flat, 0, field, length, per_byte) << field * bits)
    return packed


def _packed_source(g: Graph, x: Tensor, element: ElementType) -> Tensor | None:
    """The bytes that `x` was widened from, if it was."""
    source = x
    while source.op in (ops.RESHAPE, ops.SLICE, ops.SHR, ops.BITCAST, ops.SHL):
        source = source.args[0]
    if (source.dtype, source.shape) != (U8, stored_shape(element, x.shape)):
        return None
    return source if widen(g, source, element, x.shape) is x else None
