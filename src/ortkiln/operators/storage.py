"""Types that are only stored. Rules see them widened, and they are narrowed again where they leave a partition."""

from __future__ import annotations

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F16, F32, Declined, DType, Tensor
from ortkiln.graph.dims import Shape
from ortkiln.graph.source import ElementType, TensorData

_UNSUPPORTED = (ElementType.STRING, ElementType.COMPLEX64, ElementType.COMPLEX128)


def compute_type(element: ElementType | None) -> DType:
    """The type in which rules see values of this ONNX type."""
    if element is None:
        raise Declined("it works on a sequence, a map or an optional; only tensors are supported")
    if element in _UNSUPPORTED or element > ElementType.UINT64:
        raise Declined(f"type {element.name.lower()} is not supported")
    return F32 if element == ElementType.FLOAT16 else element.storage


def stored_shape(element: ElementType, shape: Shape) -> Shape:
    return shape


def widen(g: Graph, stored: Tensor, element: ElementType, shape: Shape) -> Tensor:
    """The values of a tensor of `element.storage` and `stored_shape(element, shape)`."""
    return g.cast(stored, compute_type(element))


def narrow(g: Graph, x: Tensor, element: ElementType) -> Tensor:
    """The inverse of `widen`."""
    return g.cast(x, F16) if element == ElementType.FLOAT16 else x


def constant(g: Graph, data: TensorData) -> Tensor:
    compute_type(data.type)
    return widen(g, g.constant(data.array), data.type, data.shape)
