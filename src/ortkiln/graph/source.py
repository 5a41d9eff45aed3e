"""An ONNX graph as ONNX Runtime hands it over.

These are plain dataclasses because importing `onnx` or `onnx_ir` takes longer than a whole warm start.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DeclaredShape: TypeAlias = tuple[int | str | None, ...]


class ElementType(enum.IntEnum):
    """ONNX's element types, by their `TensorProto.DataType` numbers."""

    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    FLOAT8E8M0 = 24
    UINT2 = 25
    INT2 = 26

    @property
    def storage(self) -> np.dtype[Any]:
        """The NumPy type that holds this type's bits: unsigned integers where NumPy has no equal."""
        return np.dtype(_STORAGE.get(self.name, "uint8"))

    @property
    def per_byte(self) -> int:
        """How many elements share a byte, the first in its lowest bits."""
        return _PER_BYTE.get(self.name, 1)

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the array that holds such a tensor: flat for types narrower than a byte."""
        return shape if self.per_byte == 1 else (-(-math.prod(shape) // self.per_byte),)


_STORAGE = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "BFLOAT16": "uint16",
    "STRING": "object",
    **{name: name.lower() for name in ("BOOL", "FLOAT16", "COMPLEX64", "COMPLEX128")},
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)},
}
_PER_BYTE = {"UINT4": 2, "INT4": 2, "FLOAT4E2M1": 2, "UINT2": 4, "INT2": 4}


@dataclass(frozen=True, eq=False, slots=True)
class TensorData:
    """A tensor with its contents. `array` has `type.storage` and `type.stored_shape(shape)`."""

    type: ElementType
    shape: tuple[int, ...]
    array: Array


@dataclass(frozen=True, slots=True)
class ValueInfo:
    """What ONNX Runtime declares about a value. The type can be trusted; the shape can be wrong."""

    type: ElementType | None  # None for sequences, maps, optionals, sparse tensors and unknown types
    shape: DeclaredShape | None  # None when the rank is unknown


@dataclass(frozen=True, eq=False)
class SourceNode:
    """One ONNX node. An absent optional input or output has the empty name."""

    id: int
    name: str
    domain: str
    op_type: str
    version: int  # the opset in which this operator last changed
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # int, float, str, lists of them, TensorData or SourceGraph; None for a kind that cannot be read
    attributes: Mapping[str, Any] = field(default_factory=dict)
    implicit_inputs: tuple[str, ...] = ()  # outer values that its subgraphs read

    @property
    def label(self) -> str:
        """The node's name, or for an unnamed node that of its first output."""
        return self.name or next((name for name in self.outputs if name), "")

    @property
    def bodies(self) -> list[SourceGraph]:
        return [value for value in self.attributes.values() if isinstance(value, SourceGraph)]

    def reads(self) -> Iterator[str]:
        return (name for name in (*self.inputs, *self.implicit_inputs) if name)

    def walk(self) -> Iterator[SourceNode]:
        """This node, and those in its bodies at any depth."""
        yield self
        for body in self.bodies:
            for node in body.nodes:
                yield from node.walk()

    def map_bodies(self, change: Callable[[SourceGraph], SourceGraph]) -> SourceNode:
        bodies = {name: change(value) for name, value in self.attributes.items() if isinstance(value, SourceGraph)}
        return replace(self, attributes={**self.attributes, **bodies}) if bodies else self


@dataclass(frozen=True, eq=False)
class SourceGraph:
    """A graph, a subgraph or a partition."""

    nodes: tuple[SourceNode, ...]  # in topological order
    inputs: tuple[str, ...]  # with initializers that a feed can override, without constants
    outputs: tuple[str, ...]
    values: Mapping[str, ValueInfo]  # every name that a node, `inputs` or `outputs` mentions
    constants: Mapping[str, TensorData]  # with those of outer graphs that it reads
    opsets: Mapping[str, int]

    def all_constants(self) -> Iterator[tuple[str, TensorData]]:
        """With those of its nodes' bodies, so a name may repeat."""
        yield from self.constants.items()
        for body in (body for node in self.nodes for body in node.bodies):
            yield from body.all_constants()

    def used_opsets(self) -> dict[str, int]:
        """ONNX Runtime lists every domain that the process happens to have registered."""
        domains = {"", *(node.domain for node in self.nodes)}
        domains.update(domain for node in self.nodes for body in node.bodies for domain in body.used_opsets())
        return {domain: self.opsets[domain] for domain in sorted(domains) if domain in self.opsets}
