"""The sizes that a profiled program records beside each dispatch's times. `profiler.py` reads them."""

from __future__ import annotations

from collections.abc import Container

from ortkiln.backends.cpu.prepare import KERNELS
from ortkiln.backends.timeline import MODELLED_THREADS
from ortkiln.graph import cost, dims
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim
from ortkiln.steps.records import THREADS, Dispatch
from ortkiln.targets import Dot

_UNSHARED_GRAIN = 4096  # bytes, for a kernel that never divides its work and so states none


def notes_for(step: Dispatch, node: Tensor, stored: Container[Tensor], *, is_last: bool) -> list[Dim]:
    """How the dispatch divides, and after a node's last one, what the node has done."""
    reads, (depth, operations) = cost.reads(node, stored), cost.products(node)
    weights = dims.total(length for tensor, length in reads.items() if tensor.is_constant)
    activations = dims.total(reads.values()) - weights + node.size * node.dtype.itemsize
    if count_rounds := KERNELS[node.op].rounds if node.op in KERNELS else None:
        rounds = dims.maximum(count_rounds(node), 1)
        operations, activations = operations // rounds, activations // rounds
    groups = dims.product(step.grid)
    work = dims.ceil_div(activations + weights, _UNSHARED_GRAIN) if (groups, step.work) == (1, 1) else step.work
    division = [work, *(dims.substitute(groups, {THREADS: threads}) for threads in MODELLED_THREADS)]
    dot = list(Dot).index(getattr(node.attrs, "dot", Dot.FLOAT))
    return [*division, dot, activations + weights, weights, depth, operations, *node.shape] if is_last else division
