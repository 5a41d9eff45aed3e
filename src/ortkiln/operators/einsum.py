"""Einsum, as a chain of contractions."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators.rule import Family

lowers = Family()

_ELLIPSIS = "..."
_SUBSCRIPTS = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    """A tensor with a label for each axis. The axes of an ellipsis are numbered from its end: -1, -2..."""

    tensor: Tensor
    labels: list[str]

    def arranged(self, g: Graph, labels: Sequence[str]) -> Tensor:
        return g.transpose(self.tensor, [self.labels.index(label) for label in labels])


@lowers("Einsum", versions=(12, 28))
def einsum(g: Graph, *operands: Tensor, equation: str) -> Tensor:
    inputs, output = _parse(equation.replace(" ", ""), [x.rank for x in operands])
    terms = [_diagonal(g, _Term(x, labels)) for x, labels in zip(operands, inputs, strict=True)]
    sizes: dict[str, Dim] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            [sizes[label]] = g.broadcast_shapes([sizes.get(label, 1)], [size])
    result, *rest = (_Term(g.broadcast(x, [sizes[label] for label in labels]), labels) for x, labels in terms)
    while rest:
        # A partner that shares labels avoids a large outer product.
        shared = [len(set(term.labels) & set(result.labels)) for term in rest]
        partner = rest.pop(shared.index(max(shared)))
        result = _multiply(g, result, partner, {*output, *(label for term in rest for label in term.labels)})
    return _summed(g, result, output).arranged(g, output)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and of the result."""
    left, arrow, right = equation.partition("->")
    parts = left.split(",")
    require(all(re.fullmatch(_SUBSCRIPTS, part) for part in [*parts, right]), f"equation {equation!r} is malformed")
    require(len(parts) == len(ranks), f"equation {equation!r} names {len(parts)} operands, not {len(ranks)}")
    spans = [max(rank - len(part.replace(_ELLIPSIS, "")), 0) for part, rank in zip(parts, ranks, strict=True)]
    inputs = [_labels(part, span) for part, span in zip(parts, spans, strict=True)]
    require([len(labels) for labels in inputs] == list(ranks), f"equation {equation!r} does not fit ranks {ranks}")
    if not arrow:
        right = _ELLIPSIS + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    require(_ELLIPSIS in right or not any(spans), f"the result of {equation!r} lacks the operands' ellipsis")
    output = _labels(right, max(spans))
    known = {label for labels in inputs for label in labels}
    require(len(known & set(output)) == len(output), f"the result of {equation!r} has a repeated or an unknown label")
    return inputs, output


def _labels(subscripts: str, span: int) -> list[str]:
    before, ellipsis, after = subscripts.partition(_ELLIPSIS)
    return [*before, *(map(str, range(-span, 0)) if ellipsis else ()), *after]


def _diagonal(g: Graph, term: _Term) -> _Term:
    """Leaves one axis for a label that repeats."""
    x, distinct = term.tensor, list(dict.fromkeys(term.labels))
    if len(distinct) == x.rank:
        return term
    sizes: dict[str, Dim] = {}
    for label, size in zip(term.labels, x.shape, strict=True):
        sizes[label] = g.same_size(sizes.get(label, size), size, "it takes the diagonal of axes of sizes {} and {}")
    indices = [g.iota(sizes[label], distinct.index(label), len(distinct)) for label in term.labels]
    return _Term(g.gather(x, indices), distinct)


def _summed(g: Graph, term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return _Term(
        g.reduce(ops.ADD, term.tensor, axes, keepdims=False), [label for label in term.labels if label in kept]
    )


def _multiply(g: Graph, a: _Term, b: _Term, kept: Collection[str]) -> _Term:
    """Their product, summed over the labels that are not kept."""
    if a.tensor.is_constant:  # only the second operand is packed at load
        a, b = b, a
    a, b = _summed(g, a, {*kept, *b.labels}), _summed(g, b, {*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.arranged(g, batch + rows + depth), b.arranged(g, batch + depth + columns)
    shared, widths = right.shape[: len(batch + depth)], right.shape[len(batch + depth) :]
    if depth:
        product = g.contract(
            left, g.reshape(right, (*shared, dims.product(widths))), batch=len(batch), depth=len(depth)
        )
        product = g.reshape(product, product.shape[:-1] + widths)
    else:
        product = g.reshape(left, left.shape + (1,) * len(columns)) * g.reshape(
            right, shared + (1,) * len(rows) + widths
        )
    return _Term(product, batch + rows + columns)
