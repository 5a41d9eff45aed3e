"""How much work a program does."""

from __future__ import annotations

from bisect import bisect_right

from ortkiln.backends.iree.lower.schedule import Schedule
from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim

# One thread does this many operations in about the time that it takes to wake the workers and to be woken by them.
_SERIAL_OPERATIONS = 2**21
_ELEMENT_OPERATIONS = 8  # what an element of any kernel costs, in a product's operations
_MOST_SERIAL_KERNELS = 128


def products(node: Tensor) -> tuple[Dim, Dim]:
    """The length of a node's sums of products, and its multiplications and additions."""
    if node.op == "attention":
        query, key, value = node.args[:3]
        keys = key.shape[-2]
        return keys, 2 * dims.product(query.shape[:-1]) * keys * (query.shape[-1] + value.shape[-1])
    if node.op == "block_dense":
        depth = node.args[1].shape[1] * (32 // node.attrs["bits"])  # the weights are packed in words
        return depth, 2 * node.size * depth
    if "depth" in node.attrs:
        left = node.args[0]
        depth = dims.product(left.shape[left.rank - node.attrs["depth"] :])
        return depth, 2 * node.size * depth
    return 0, 0


def serial_up_to(g: Graph, schedule: Schedule) -> int:
    """While no input symbol exceeds this, the caller's thread is done sooner than the workers. It may be -1."""
    nodes = [node for node in g.main.walk() if node in schedule.stored and not node.is_constant and node.op != "input"]
    if len(nodes) > _MOST_SERIAL_KERNELS or any(node.op in ("loop", "extern") for node in nodes):
        return -1
    elements = (node.args[0].size if node.op in ("reduce", "verify") else node.size for node in nodes)
    work = dims.total(elements) * _ELEMENT_OPERATIONS + dims.total(products(node)[1] for node in nodes)
    if not g.is_early(work):
        return -1
    evaluate, count = dims.evaluator(g.input_symbols, [work]), len(g.input_symbols)
    return bisect_right(range(_SERIAL_OPERATIONS), _SERIAL_OPERATIONS, key=lambda n: evaluate(*[n] * count)[0]) - 1
