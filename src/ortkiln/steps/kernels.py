"""The record that declares a back end's kernel, and the passes that fit a graph to a back end's table of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.indexing import beneath_views, underlying
from ortkiln.graph.op import Op
from ortkiln.graph.rewriting import Uses, rewrite

Tuning = TypeVar("Tuning")  # what a back end knows of the target and the options
Builder = TypeVar("Builder")  # its kernel builder


@dataclass(frozen=True)
class KernelSpec(Generic[Tuning, Builder]):
    """How a back end runs an operator. `expand` and `pack` build a replacement for a node, or return None."""

    op: Op
    # Each writes one kernel, and they run in order. They ask the builder for their results and their scratch memory.
    generators: Sequence[Callable[[Builder, Tensor], None]] = ()
    # Of a fused operator. Other nodes take their portable form.
    accepts: Callable[[Tensor, Tuning], bool] = lambda node, tuning: True
    # The back end's own form in other operators, which are packed in their turn. None asks for the portable form.
    expand: Callable[[Graph, Tensor], Tensor | None] | None = None
    # Brings the operands into the types and the layout that the generators need. None keeps the node.
    pack: Callable[[Graph, Tensor, Tuning], Tensor | None] | None = None
    # What the kernels read by address, so that it must be in memory.
    stores: Callable[[Tensor], Iterable[Tensor]] = lambda node: ()
    # Whether they read elements of the operand at a position several times.
    rereads: Callable[[Tensor, int], bool] = lambda node, position: False
    # How often its one kernel is called, each time after the last call has ended. It reads the count from `ROUND`.
    rounds: Callable[[Tensor], Dim] | None = None


Kernels: TypeAlias = Mapping[Op, KernelSpec[Tuning, Builder]]


def by_operator(*specs: KernelSpec[Tuning, Builder]) -> Kernels[Tuning, Builder]:
    return {spec.op: spec for spec in specs}


def expand_fused(g: Graph, kernels: Kernels[Tuning, Any], tuning: Tuning) -> None:
    """Spells out the fused operators that no kernel accepts."""

    def expand(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        if node.op.portable is None:
            return None
        spec = kernels.get(node.op)
        if spec is not None and spec.accepts(node, tuning):
            if spec.expand is None:
                return None
            if (own := spec.expand(g, node)) is not None:
                return own
        return node.op.portable(g, node)

    rewrite(g, expand)


def pack_operands(g: Graph, kernels: Kernels[Tuning, Any], tuning: Tuning) -> None:
    """Constant expressions stay as they are: NumPy works them out."""

    def pack(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        spec = kernels.get(node.op)
        return spec.pack(g, node, tuning) if spec and spec.pack and not node.is_constant else None

    rewrite(g, pack)


def read_with_strides(*operands: Tensor) -> Iterator[Tensor]:
    """For `stores`: these operands may be any views of stored tensors."""
    return (source for source in map(beneath_views, operands) if not source.is_literal)


def read_in_order(*operands: Tensor) -> Iterator[Tensor]:
    """For `stores`: these operands must lie in memory as they stand."""
    return (source for source in map(underlying, operands) if not source.is_literal)


def broadcasts_extra(node: Tensor, position: int) -> bool:
    """For `rereads`."""
    return node.args[position] in node.extras and node.args[position].size != node.size
