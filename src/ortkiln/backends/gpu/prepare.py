"""Fits a graph to the kernels that GPUs have."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.backends.gpu.kernels.scattering import collides_often
from ortkiln.backends.gpu.kernels.sorting import sort_in_runs
from ortkiln.backends.gpu.targets import MOST_READS
from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F16, F32, I32, I64, Tensor
from ortkiln.graph.dims import Shape
from ortkiln.graph.fused import PORTABLE, Formula, extras_of, has_fused_type, softmax
from ortkiln.graph.indexing import beneath_views
from ortkiln.graph.rewriting import Uses, prune, rewrite

# A reduction with few results is shared among more teams, as long as each gets this many terms.
_TERMS_PER_TEAM, _BUSY_TEAMS = 4096, 1024
_MOST_PARTS = 4  # of a concatenation, into which a longer one is split


def prepare(g: Graph, precision: str) -> None:
    """Afterwards every contraction is a `product`, and no node has more operands than a kernel can read."""

    def expand(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        if node.op in PORTABLE and (len(node.args) > MOST_READS or not has_fused_type(node)):
            return PORTABLE[node.op](g, node)
        return _attention(g, node) if node.op == "attention" else None

    def fit(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        if node.is_constant:
            return None
        if node.op in ("contract", "dense"):
            return _product(g, node, precision)
        if node.op == "block_dense":
            return g.node(node.op, node.args, node.shape, node.dtype, **node.attrs, precision=precision)
        if node.op == "concat" and len(node.args) > MOST_READS:
            runs = [node.args[at : at + _MOST_PARTS] for at in range(0, len(node.args), _MOST_PARTS)]
            return _joined(g, [_joined(g, run, node.attrs["axis"]) for run in runs], node.attrs["axis"])
        if node.op == "scatter" and node.attrs["kind"] is None and "update" not in node.attrs and collides_often(node):
            return _scatter_last(g, node)
        if node.op == "argsort":
            return sort_in_runs(g, node)
        return _reduce_in_parts(g, node) if node.op == "reduce" else None

    rewrite(g, expand)
    rewrite(g, fit)
    prune(g)


def _attention(g: Graph, node: Tensor) -> Tensor:
    """Three kernels. The scores and their masks stay float32 at any precision."""
    q, k, v = node.args[:3]
    batch = q.rank - 2

    def dense(operands: Sequence[Tensor], formula: Formula) -> Tensor:
        shape: Shape = (*q.shape[:-1], operands[1].shape[-1])
        return g.node("dense", operands, shape, F32, batch=batch, depth=1, formula=formula)

    keys = g.transpose(k, [*range(batch), batch + 1, batch])
    weights = softmax(g, dense([q, keys, *extras_of(node)], node.attrs["formula"]))
    if node.attrs["zero_nan"]:
        weights = g.where(g.equal(weights, weights), weights, 0)
    return g.transpose(dense([weights, v], Formula()), node.attrs["order"])


def _product(g: Graph, node: Tensor, precision: str) -> Tensor:
    a, b, *extras = node.args
    if a.dtype != F32:
        precision = "exact"
    elif b.is_constant and (precision == "fp16" or _is_widened_half(b)):
        b = g.beneath_views(b, lambda weights: g.cast(weights, F16))  # half the memory, and half the reading
    attrs = {"formula": Formula(), **node.attrs, "precision": precision}
    return g.node("product", [a, b, *extras], node.shape, node.dtype, **attrs)


def _is_widened_half(x: Tensor) -> bool:
    x = beneath_views(x)
    return x.op == "cast" and x.args[0].dtype == F16


def _joined(g: Graph, parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = [*parts[0].shape]
    shape[axis] = dims.total(part.shape[axis] for part in parts)
    return g.node("concat", parts, shape, parts[0].dtype, axis=axis)


def _scatter_last(g: Graph, node: Tensor) -> Tensor:
    """All updates at once put their numbers forward for their places. The greatest wins, as it would in order."""
    x, updates, *indices = node.args
    numbers = g.reshape(g.cast(g.iota(updates.size), I32) + 1, updates.shape)
    winners = g.node("scatter", [g.full(x.shape, 0, I32), numbers, *indices], x.shape, I32, kind="max")
    offered = g.pad(g.reshape(updates, [updates.size]), [1], [0])
    return g.where(winners > 0, g.node("gather", [offered, g.cast(winners, I64)], x.shape, x.dtype), x)


def _reduce_in_parts(g: Graph, node: Tensor) -> Tensor | None:
    terms = dims.product(node.args[0].shape[axis] for axis in node.attrs["axes"])
    if dims.bounds(terms)[1] < 4 * _TERMS_PER_TEAM or dims.estimate(node.size) >= _BUSY_TEAMS:
        return None
    parts = dims.clamp(terms // _TERMS_PER_TEAM, 1, dims.ceil_div(_BUSY_TEAMS, dims.maximum(node.size, 1)))
    totals = g.node("reduce", node.args, (parts, node.size), node.dtype, **node.attrs, parts=parts)
    return g.reshape(g.reduce(node.attrs["kind"], totals, [0]), node.shape)
