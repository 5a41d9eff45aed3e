"""What a back end tells the tracer of itself."""

from __future__ import annotations

from typing import Protocol

from ortkiln.graph.core import DType, Tensor


class Limits(Protocol):
    """What a back end cannot do. A node that needs any of it is declined."""

    def holds(self, dtype: DType) -> bool:
        """Whether its device has this type."""

    def refusal(self, node: Tensor) -> str | None:
        """Why it cannot run this core or fused operator, if it cannot. Constant expressions are never asked."""
