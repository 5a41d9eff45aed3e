"""Groups elementwise operators into `formula` nodes, which `mx.compile` makes into kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ortkiln.backends.mlx.lower import mlx_ops
from ortkiln.graph import ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.epilogue import Epilogue
from ortkiln.graph.rewriting import Uses, prune, rewrite

_MOST_STEPS = 32


def gather_formulas(g: Graph) -> None:
    uses = prune(g)
    groups: dict[Tensor, list[Tensor]] = {}  # by their result, which comes first
    for block in g.main.blocks():
        readers: dict[Tensor, list[Tensor]] = defaultdict(list)  # for each use in a group, that group's result
        for node in filter(_is_step, reversed(block.nodes)):
            last = next(iter(readers[node]), node)
            is_private = readers[node].count(last) == uses[node] and node.shape == last.shape
            result = last if is_private and len(groups[last]) < _MOST_STEPS else node
            groups.setdefault(result, []).append(node)
            for arg in node.args:
                readers[arg].append(result)

    def replace(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        if node in groups:
            return _formula(g, groups[node][::-1])
        return node if _is_step(node) else None  # A step is not kept: only the rest of its group used it.

    rewrite(g, replace)


def _is_step(node: Tensor) -> bool:
    return node.op.is_elementwise and node.op is not ops.BITCAST and not node.is_constant  # to MLX, a bitcast is a view


def _formula(g: Graph, steps: Sequence[Tensor]) -> Tensor:
    operands = list(dict.fromkeys(arg for step in steps for arg in step.args if arg not in steps))
    return g.node(mlx_ops.FORMULA, operands, steps[-1].shape, steps[-1].dtype, epilogue=Epilogue.of(operands, steps))
