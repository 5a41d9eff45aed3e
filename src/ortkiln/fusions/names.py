"""Names the fused operators of a graph, for reports."""

from __future__ import annotations

from collections.abc import Iterator

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import ELEMENTWISE, Tensor
from ortkiln.graph.fused import MAIN_OPERANDS, extras_of


def fusion_names(g: Graph) -> tuple[str, ...]:
    return tuple(_name(node) for node in g.main.walk() if node.op in MAIN_OPERANDS)


def kernel_kind(node: Tensor) -> str:
    """Any node's name in a profile."""
    if node.op in MAIN_OPERANDS:
        return _name(node)
    return "Elementwise" if node.op in ELEMENTWISE else node.op.title().replace("_", "")


def _name(node: Tensor) -> str:
    if node.op == "normalize":
        return "LayerNorm" if node.attrs["center"] else "RmsNorm"
    if node.op == "block_dense":
        return "+".join([f"Int{node.attrs['bits']}Dense", *dict.fromkeys(_epilogue(node))])
    if node.op != "dense":
        return node.op.capitalize()
    kind = ("" if node.args[0].dtype in ("float32", "uint16") else "Int8") + (
        "Conv" if node.attrs["depth"] > 1 else "Dense"
    )
    return "+".join([kind, *dict.fromkeys(_epilogue(node))])


def _epilogue(node: Tensor) -> Iterator[str]:
    extras = dict(enumerate(extras_of(node), 1))
    for op, _, operands in node.attrs["formula"].steps:
        tensors = [extras[position] for position in operands if position in extras and extras[position].size != 1]
        if op == "add" and tensors:
            yield "Residual" if tensors[0].size == node.size and not tensors[0].is_constant else "Bias"
        else:
            yield "Activation"
