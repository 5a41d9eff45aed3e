"""The sizes that a profiled program records beside each dispatch's times. `profiler.py` reads them."""

from __future__ import annotations

from collections.abc import Container

from ortkiln.backends.timeline import MODELLED_THREADS
from ortkiln.graph import cost, dims
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim
from ortkiln.steps.records import THREADS, Dispatch
from ortkiln.targets import Dot

_UNSHARED_GRAIN = 4096  # bytes, for a kernel that never divides its work and so states none


def notes_for(step: Dispatch, node: Tensor, stored: Container[Tensor], *, is_last: bool) -> list[Dim]:
    """How the dispatch divides, and after a node's last one, what the node has done."""
    reads, groups = cost.reads(node, stored), dims.product(step.grid)
    moved = dims.total(reads.values()) + node.size * node.dtype.itemsize
    work = dims.ceil_div(moved, _UNSHARED_GRAIN) if (groups, step.work) == (1, 1) else step.work
    division = [work, *(dims.substitute(groups, {THREADS: threads}) for threads in MODELLED_THREADS)]
    if not is_last:
        return division
    weights = dims.total(length for tensor, length in reads.items() if tensor.is_constant)
    dot = list(Dot).index(getattr(node.attrs, "dot", Dot.FLOAT))
    return [*division, dot, moved, weights, *cost.products(node), *node.shape]
