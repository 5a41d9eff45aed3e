"""The core operator `extern`: a call of a user's precompiled kernel. Its outputs are `result` nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import DType, Tensor
from ortkiln.graph.dims import Dim, Shape


@dataclass(frozen=True)
class ExternCall:
    """The kernel's parameters are the node's operands, then the outputs, then the constants."""

    name: str  # an identifier of C
    code: bytes = field(repr=False)  # the object file that defines it
    digest: bytes  # stands for `code` in the keys of caches
    outputs: tuple[tuple[Shape, DType], ...]
    constants: tuple[Dim, ...]  # within int32
    workgroup_count: tuple[Dim, ...]  # three, from 0 and within int32, as is their product
    workgroup_size: tuple[int, ...]


def call_extern(g: Graph, call: ExternCall, operands: Sequence[Tensor]) -> list[Tensor]:
    owner = g.effect("extern", operands, call=call)
    return [g.node("result", [owner], shape, dtype, position=at) for at, (shape, dtype) in enumerate(call.outputs)]
