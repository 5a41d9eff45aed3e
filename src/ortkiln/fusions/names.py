"""Names the fused operators of a graph, for reports."""

from __future__ import annotations

from collections.abc import Iterator

from ortkiln.graph import fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.op import OpKind
from ortkiln.graph.recurrence import RecurrenceAttrs


def fusion_names(g: Graph) -> tuple[str, ...]:
    return tuple(_name(node) for node in g.main.walk() if node.op.kind is OpKind.FUSED)


def kernel_kind(node: Tensor) -> str:
    """Any node's name in a profile."""
    if node.op.kind is OpKind.FUSED:
        return _name(node)
    return "Elementwise" if node.op.is_elementwise else node.op.name.title().replace("_", "")


def _name(node: Tensor) -> str:
    if isinstance(node.attrs, fused.NormalizeAttrs):
        return "LayerNorm" if node.attrs.center else "RmsNorm"
    if isinstance(node.attrs, RecurrenceAttrs):
        return ("Int8" if "scales" in node.attrs.operands else "") + node.attrs.cell.kind.capitalize()
    if node.op is fused.GROUP_NORMALIZE:
        return "GroupNorm"
    if node.op is fused.BLOCK_DENSE:
        return "+".join([f"Int{node.get(fused.BlockDenseAttrs).bits}Dense", *dict.fromkeys(_epilogue(node))])
    if node.op.name in ("integer_depthwise", "byte_depthwise"):
        return "+".join(["Int8Depthwise", *dict.fromkeys(_epilogue(node))])
    if node.op.attrs is not ops.ContractAttrs:
        return node.op.name.capitalize()
    kind = ("" if node.args[0].dtype in ("float32", "uint16") else "Int8") + (
        "Conv" if node.get(ops.ContractAttrs).depth > 1 else "Dense"
    )
    return "+".join([kind, *dict.fromkeys(_epilogue(node))])


def _epilogue(node: Tensor) -> Iterator[str]:
    extras = dict(enumerate(node.extras, 1))
    for op, _, operands in node.epilogue.steps:
        tensors = [extras[position] for position in operands if position in extras and extras[position].size != 1]
        if op is ops.ADD and tensors:
            yield "Residual" if tensors[0].size == node.size and not tensors[0].is_constant else "Bias"
        else:
            yield "Activation"
