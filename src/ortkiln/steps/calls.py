"""What a back end says about the kernels that compute a node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim
from ortkiln.steps.records import Check

# A kernel's buffer: a stored tensor that it reads, one of the node's results by its position, or the status.
BufferKey: TypeAlias = Tensor | int | Literal["status"]
RESULT: BufferKey = 0
STATUS: BufferKey = "status"


class KernelCall(NamedTuple):
    kernel: str
    grid: tuple[Dim, Dim, Dim]
    sizes: Sequence[Dim]
    buffers: Sequence[BufferKey]
    table: Sequence[Dim] = ()  # further sizes, which it takes in a last buffer
    work: Dim = 1  # as in `Dispatch`
    limits: Sequence[Check] = ()  # of the device
