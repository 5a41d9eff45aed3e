"""What a lowering rule is. One function both claims a node and lowers it, so the two cannot disagree."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from ortkiln.forks import cached_property
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Declined, Tensor, require
from ortkiln.graph.source import ElementType, SourceGraph, SourceNode

MICROSOFT = "com.microsoft"

Results: TypeAlias = Tensor | Sequence[Tensor | None]
Function = TypeVar("Function", bound=Callable[..., Results])


@dataclass(frozen=True)
class Node:
    """What a rule may need to know besides its operands and attributes. It asks with a keyword `node`."""

    source: SourceNode
    input_types: tuple[ElementType | None, ...]  # those of the CPU provider's kernel; None where absent
    output_types: tuple[ElementType | None, ...]
    trace: Callable[[SourceGraph, Sequence[Tensor]], list[Tensor]]  # lowers a subgraph into the current block

    @property
    def version(self) -> int:
        return self.source.version

    def wants(self, output: int) -> bool:
        return output < len(self.source.outputs) and bool(self.source.outputs[output])


@dataclass(frozen=True)
class Rule:
    op_type: str
    domain: str
    versions: tuple[int, ...]  # the opsets in which the operator changed; an unlisted one is declined
    function: Callable[..., Results]

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def lower(self, g: Graph, operands: Sequence[Tensor | None], node: Node) -> Sequence[Tensor | None]:
        keywords: dict[str, Any] = dict(node.source.attributes)
        for name, value in keywords.items():
            require(value is not None, f"attribute {name!r} is of a kind that cannot be read")
            require(name != "node", "it has an unknown attribute 'node'")
        if "node" in self._signature.parameters:
            keywords["node"] = node
        operands = list(operands)
        while operands and operands[-1] is None:
            operands.pop()
        try:
            self._signature.bind(g, *operands, **keywords)
        except TypeError as error:
            raise Declined(f"its inputs or attributes are not supported: {error}") from None
        results = self.function(g, *operands, **keywords)
        return [results] if isinstance(results, Tensor) else results


class Family(list[Rule]):
    """The rules of one module. The module names it `lowers`, by which `registry.py` finds it."""

    def __call__(self, op_type: str, versions: Sequence[int], domain: str = "") -> Callable[[Function], Function]:
        """Makes a function the rule of an operator.

        After the graph, its positional parameters are the ONNX inputs, None where absent, and its keywords are the
        attributes. It raises `Declined` for what it cannot do exactly as ONNX Runtime's CPU provider does.
        """

        def register(function: Function) -> Function:
            self.append(Rule(op_type, domain, tuple(versions), function))
            return function

        return register
