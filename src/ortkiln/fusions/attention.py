"""`softmax(epilogue(q @ k^T)) @ v` -> `attention`, which never stores the scores."""

from __future__ import annotations

from functools import reduce
from typing import TypeGuard

from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.epilogue import Epilogue
from ortkiln.graph.fused import finish
from ortkiln.graph.indexing import beneath_views, keeps_order
from ortkiln.graph.rewriting import Uses

_MAX_HEAD = 256  # the kernel keeps a block of queries and of results in scratch memory
_GREATEST_FACTOR = 256  # that is moved or inverted, which must not bring an overflow


def fuse_attention(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    if not _is_matrix_product(node):
        return None
    weights, values = _only_for(node.args[0], uses), node.args[1]
    zeroed = _without_nan(weights, uses) if uses[weights] == 1 else None
    softmax = weights if zeroed is None else zeroed
    if softmax.op is not fused.SOFTMAX or (zeroed is None and uses[softmax] != 1):
        return None
    [scores] = softmax.args
    if not _is_matrix_product(scores) or uses[scores] != 1 or scores.dtype != F32:
        return None
    queries, keys = scores.args[:2]
    heads = (queries.shape[-1], values.shape[-1])
    if not all(isinstance(size, int) and 0 < size <= _MAX_HEAD for size in heads):
        return None
    # Exporters may merge and split the batch axes on the way, or spell the same sizes differently.
    batch, last = scores.shape[:-2], scores.rank - 1
    if same_axes := scores.rank == node.rank and _only_respelled(node.args[0]):
        values = g.respell(values, (*batch, scores.shape[-1], heads[1]))
    elif scores.shape[-2:] == node.args[0].shape[-2:] and dims.product(batch) == dims.product(node.shape[:-2]):
        values = g.reshape(values, (*batch, *values.shape[-2:]))
    else:
        return None
    queries, keys = _scale_queries_only(g, queries, keys)
    epilogue, extras = _without_division(g, scores)
    operands = [queries, g.transpose(keys, [*range(last - 1), last, last - 1]), values, *extras]
    attrs = fused.AttentionAttrs(zero_nan=zeroed is not None, order=tuple(range(last + 1)))
    g.origin = softmax.origin
    result = g.node(fused.ATTENTION, operands, (*scores.shape[:-1], heads[1]), F32, attrs, epilogue)
    result = g.respell(result, node.shape) if same_axes else g.reshape(result, node.shape)
    return finish(g, node, result)


def _scale_queries_only(g: Graph, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """PyTorch scales both by the root of the factor. That would copy a whole cache of keys for each new token."""
    scaled = beneath_views(keys)
    if scaled.op is ops.MUL:
        plain, factor = scaled.args
        if plain.shape == scaled.shape and _is_moderate(number := scalar_value(factor)):
            return queries * number, g.beneath_views(keys, lambda _: plain)
    return queries, keys


def _without_division(g: Graph, scores: Tensor) -> tuple[Epilogue, list[Tensor]]:
    """Multiplies by the reciprocal of a first, constant divisor, as the CPU provider does."""
    steps, extras = scores.epilogue.steps, list(scores.extras)
    if steps and steps[0][0] is ops.DIV and steps[0][2] == (0, 1):
        is_shared = any(1 in operands for _, _, operands in steps[1:])
        if not is_shared and _is_moderate(number := scalar_value(extras[0])):
            return Epilogue(((ops.MUL, F32, (0, 1)), *steps[1:])), [g.constant(1 / number, F32), *extras[1:]]
    return scores.epilogue, extras


def _is_moderate(factor: float | None) -> TypeGuard[float]:
    return factor is not None and 1 / _GREATEST_FACTOR <= factor <= _GREATEST_FACTOR


def absorb_transpose(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
    """The kernel can write whole rows in any order, which saves the copy that puts the heads side by side."""
    if node.op is not ops.TRANSPOSE or node.get(ops.TransposeAttrs).perm[-1] != node.rank - 1:
        return None
    [view], types = node.args, []
    while view.op is ops.CAST and uses[view] == 1:  # as in a float16 model
        types.append(view.dtype)
        [view] = view.args
    source = view.args[0] if view.op is ops.RESHAPE and uses[view] == 1 else view
    if source.op is not fused.ATTENTION or uses[source] != 1:
        return None
    perm = node.get(ops.TransposeAttrs).perm
    if source is not view:  # it may merge the groups of heads that share their keys
        runs = _merged_axes(source.shape, view.shape)
        if runs is None:
            return None
        perm = tuple(axis for merged in perm for axis in runs[merged])
    order = tuple(source.get(fused.AttentionAttrs).order[axis] for axis in perm)
    shape = [source.shape[axis] for axis in perm]
    g.origin = source.origin
    attrs = source.get(fused.AttentionAttrs)._replace(order=order)
    result = g.reshape(g.node(fused.ATTENTION, source.args, shape, F32, attrs, source.epilogue), node.shape)
    return reduce(g.cast, reversed(types), result)


def _merged_axes(source: dims.Shape, target: dims.Shape) -> list[list[int]] | None:
    """The axes of `source` that make up each of `target`, if the two differ only in that a pair is merged."""
    for at in range(len(source) - 2):
        if (*source[:at], source[at] * source[at + 1], *source[at + 2 :]) == target:
            return [[axis, axis + 1] if axis == at else [axis] for axis in range(len(source)) if axis != at + 1]
    return None


def _is_matrix_product(node: Tensor) -> bool:
    floats = node.op is fused.DENSE and node.args[0].dtype == F32
    return floats and node.get(ops.ContractAttrs).depth == 1 and node.get(ops.ContractAttrs).batch == node.rank - 2


def _only_for(x: Tensor, uses: Uses) -> Tensor:
    """Beneath the reshapes that nothing else uses."""
    while keeps_order(x) and uses[x] == 1:
        x = x.args[0]
    return x


def _only_respelled(x: Tensor) -> bool:
    while keeps_order(x):
        if x.op is ops.RESHAPE:
            return False
        x = x.args[0]
    return True


def _without_nan(node: Tensor, uses: Uses) -> Tensor | None:
    """`p` of `where(p == p, p, 0)`, if nothing else uses it."""
    if node.op is not ops.SELECT:
        return None
    test, kept, zero = node.args
    if test.op is ops.NOT and uses[test] == 1:
        test, kept, zero = test.args[0], zero, kept
    matches = test.op is ops.EQUAL and test.args == (kept, kept) and scalar_value(zero) == 0
    return kept if matches and uses[test] == 1 and uses[kept] == 3 else None
