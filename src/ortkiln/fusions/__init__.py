"""Finds fused operators in a core graph. As ONNX operators are decomposed first, each pattern has one spelling."""

from __future__ import annotations

from ortkiln.fusions.attention import absorb_transpose, fuse_attention
from ortkiln.fusions.epilogues import fuse_epilogues
from ortkiln.fusions.layout import ViewSinker
from ortkiln.fusions.names import fusion_names
from ortkiln.fusions.quantized import QuantizedFuser
from ortkiln.fusions.rotary import RotaryFuser
from ortkiln.fusions.rows import center_exactly, fuse_rows
from ortkiln.graph.builder import Graph
from ortkiln.graph.rewriting import prune, rewrite

__all__ = ["fuse"]


def fuse(g: Graph, *, rotary: bool = False) -> tuple[str, ...]:
    """Rewrites the graph, and names its fused operators."""
    if rotary:
        rewrite(g, RotaryFuser())
    rewrite(g, QuantizedFuser())
    rewrite(g, fuse_rows)  # Moving the channels last would take an instance normalization off the last axis.
    rewrite(g, ViewSinker())
    rewrite(g, fuse_rows)
    rewrite(g, center_exactly)
    fuse_epilogues(g)
    rewrite(g, fuse_attention)
    rewrite(g, absorb_transpose)
    prune(g)
    return fusion_names(g)
