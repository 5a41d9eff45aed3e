"""The cost model: how much work a node does. The figures for each operator are in its declaration."""

from __future__ import annotations

from collections.abc import Container, Iterable

from ortkiln.graph import dims, ops
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim

# In elementwise results, what entering a partition costs through Python and a device's queue.
WORTHWHILE_WORK = 100_000
_DEAREST = 100


def products(node: Tensor) -> tuple[Dim, Dim]:
    """The length of a node's sums of products, and its multiplications and additions."""
    return node.op.products(node) if node.op.products else (0, 0)


def reads(node: Tensor, stored: Container[Tensor]) -> dict[Tensor, Dim]:
    """The bytes that a node's kernels must read of each stored tensor, if they read no element twice."""
    counts: dict[Tensor, Dim] = {}
    pending = [(node, node.size)]
    while pending:
        reader, wanted = pending.pop()
        for arg in reader.args:
            if arg not in counts and not arg.is_literal:
                # A slice or a gather reads only as many elements as it gives.
                is_sparse = reader.op.is_fusible and reader.op is not ops.FOLD
                counts[arg] = dims.minimum(arg.size, wanted) if is_sparse else arg.size
                pending += [] if arg in stored else [(arg, counts[arg])]
    return {tensor: count * tensor.dtype.itemsize for tensor, count in counts.items() if tensor in stored}


def work(nodes: Iterable[Tensor]) -> int:
    """In elementwise results. Products, control flow and a user's kernels are always worth a partition."""
    return sum(
        WORTHWHILE_WORK + sum(dims.estimate(each.size) for each in (node, *node.args))
        if node.op.products or node.op is ops.EXTERN or node.bodies
        else dims.estimate(node.size)
        for node in nodes
        if not node.op.is_view and not node.is_constant
    )


def element_costs(nodes: Iterable[Tensor]) -> dict[Tensor, int]:
    """What an element would cost, in simple operations, if nothing that can be fused were stored."""
    costs: dict[Tensor, int] = {}
    for node in nodes:
        inherited = sum(costs.get(arg, 0) for arg in node.args if not arg.is_constant)
        pads_whole_vectors = node.op is ops.PAD and node.shape[-1:] == node.args[0].shape[-1:]
        own = 2 if pads_whole_vectors else node.op.cost
        costs[node] = min(own + inherited, _DEAREST) if node.op.is_fusible else 0
    return costs
