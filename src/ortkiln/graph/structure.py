"""A graph as text, for cache keys."""

from __future__ import annotations

from dataclasses import replace

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Block, Tensor
from ortkiln.graph.evaluate import constant_value


def describe_structure(g: Graph) -> str:
    """Everything about a graph but its names and the values of its constants of more than one element."""
    numbers: dict[Tensor, int] = {}
    lines = [repr(g.input_symbols)]

    def number(tensor: Tensor) -> int:
        if tensor not in numbers:
            attrs = dict(tensor.attrs)
            if tensor.bodies:
                attrs["flow"] = replace(attrs["flow"], bodies=[block(body) for body in tensor.bodies])
            if tensor.op == "dims":
                attrs["sizes"] = tensor.content.tolist()  # type: ignore[union-attr]
            elif tensor.is_constant and tensor.size == 1:
                attrs["value"] = constant_value(tensor).tobytes()
            lines.append(f"{tensor} {tensor.is_constant} {[number(arg) for arg in tensor.args]} {attrs}")
            numbers[tensor] = len(numbers)
        return numbers[tensor]

    def block(body: Block) -> list[list[int]]:
        return [[number(tensor) for tensor in part] for part in (body.parameters, body.nodes, body.results)]

    lines.append(repr(block(g.main)))
    return "\n".join(lines)
