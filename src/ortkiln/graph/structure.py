"""What tells graphs and constants apart, for the keys of caches."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ortkiln.artifacts.archive import digest
from ortkiln.graph import ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Block, Tensor
from ortkiln.graph.evaluate import constant_value, in_order
from ortkiln.graph.folding import SMALL


def describe_structure(g: Graph) -> str:
    """Everything about a graph but its names and the values of its constants of more than one element."""
    numbers: dict[Tensor, int] = {}
    lines = [repr(g.input_symbols)]

    def number(tensor: Tensor) -> int:
        if tensor not in numbers:
            attrs: object = tensor.attrs
            if isinstance(attrs, (ops.BranchFlow, ops.LoopFlow)):
                attrs = vars(attrs) | {"bodies": [block(body) for body in attrs.bodies]}
            value = tensor.content.tolist() if tensor.op is ops.DIMS and tensor.content is not None else None
            if tensor.is_literal:
                value = constant_value(tensor).tobytes()
            operands = [number(arg) for arg in tensor.args]
            lines.append(f"{tensor} {tensor.is_constant} {operands} {attrs} {tensor.epilogue.steps} {value}")
            numbers[tensor] = len(numbers)
        return numbers[tensor]

    def block(body: Block) -> list[list[int]]:
        return [[number(tensor) for tensor in part] for part in (body.parameters, body.nodes, body.results)]

    lines.append(repr(block(g.main)))
    return "\n".join(lines)


def constant_keys(constants: Sequence[Tensor]) -> list[Hashable]:
    """Keys that are equal, also across graphs, for constant expressions that do the same to the same memory.

    A key may hold an address, so it has a meaning only as long as its expression is alive.
    """
    keys: dict[Tensor, str] = {}
    for tensor in in_order(constants):
        how: object = tensor.op, [keys[arg] for arg in tensor.args], tensor.attrs
        if (array := tensor.content) is not None:
            how = array.tobytes() if array.size <= SMALL else (array.ctypes.data, array.strides)
        keys[tensor] = digest([repr((how, tensor.shape, tensor.dtype)).encode()]).hex()
    return [keys[tensor] for tensor in constants]
