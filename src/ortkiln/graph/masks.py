"""The masks of `attention`, which are the extras of its epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ortkiln.graph import ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, DType, Tensor
from ortkiln.graph.epilogue import Epilogue
from ortkiln.graph.indexing import underlying
from ortkiln.graph.op import Op


def with_masks_inlined(g: Graph, node: Tensor, is_cheap: Callable[[Tensor], bool]) -> Tensor:
    """Moves masks that are worked out from rows and columns into the epilogue. Stored, they grow with their product.

    `is_cheap` chooses them. In one that it accepts, every matrix must be an elementwise step.
    """
    extras: list[Tensor] = []
    steps: list[Tensor] = []

    def add_step(op: Op, dtype: DType, args: Sequence[Tensor]) -> Tensor:
        steps.append(g.leaf(op, (), dtype))
        steps[-1].args = tuple(args)
        return steps[-1]

    def inline(x: Tensor, mask: Tensor) -> Tensor:
        if is_matrix(x):
            return add_step(x.op, x.dtype, [inline(arg, mask) for arg in x.args])
        whole = underlying(mask).shape
        sizes = (own for own, size in zip((1,) * (len(whole) - x.rank) + x.shape, whole, strict=True) if size != 1)
        extras.append(g.reshape(x, [1 if size == 1 else next(sizes) for size in mask.shape]))
        return extras[-1]

    def operand(extra: Tensor) -> Tensor:
        source = underlying(extra)
        has_same_axes = [size for size in source.shape if size != 1] == [size for size in extra.shape if size != 1]
        if has_same_axes and is_matrix(source) and is_cheap(source):
            return inline(source, extra)
        extras.append(extra)
        return extra

    scores = g.leaf(ops.INPUT, (), F32)
    node.epilogue.run(scores, list(map(operand, node.extras)), add_step)
    return g.node(
        node.op, [*node.args[:3], *extras], node.shape, F32, node.attrs, Epilogue.of([scores, *extras], steps)
    )


def is_matrix(x: Tensor) -> bool:
    return x.rank > 1 and 1 not in x.shape[-2:]
