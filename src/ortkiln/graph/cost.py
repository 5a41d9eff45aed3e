"""How much work a node does."""

from __future__ import annotations

from ortkiln.graph import dims
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim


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
