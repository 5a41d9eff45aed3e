"""The core operator `extern`: a call of a user's precompiled kernel. Its outputs are `result` nodes."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.ops import ExternCall


def call_extern(g: Graph, call: ExternCall, operands: Sequence[Tensor]) -> list[Tensor]:
    owner = g.effect(ops.EXTERN, operands, call)
    return [
        g.node(ops.RESULT, [owner], shape, dtype, ops.ResultAttrs(position=at))
        for at, (shape, dtype) in enumerate(call.outputs)
    ]
