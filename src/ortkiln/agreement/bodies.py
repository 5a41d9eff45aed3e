"""Plays If and Loop nodes, with a callback for their bodies, so that a search can look inside."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx

from ortkiln.models.values import Values

# From a body and the values of its own inputs to its outputs.
RunBody: TypeAlias = Callable[[onnx.GraphProto, Values], list[Any]]


def is_playable(node: onnx.NodeProto) -> bool:
    return node.op_type in ("If", "Loop") and node.domain in ("", "ai.onnx")


def play(node: onnx.NodeProto, values: Values, run_body: RunBody) -> list[Any] | None:
    """The node's outputs, or None for a loop without trips, whose stacked results only ONNX Runtime can shape."""
    bodies = {attribute.name: attribute.g for attribute in node.attribute}
    if node.op_type == "If":
        return run_body(bodies["then_branch" if values[node.input[0]].item() else "else_branch"], {})

    body, (trips, condition, *carried) = bodies["body"], (values.get(name) for name in node.input)
    stacks = []
    for index in itertools.count() if trips is None else range(trips.item()):
        if condition is not None and not condition.item():
            break
        counter, go_on = (_shaped(np.array(x), kind) for x, kind in zip((index, True), body.input, strict=False))
        feeds = dict(zip((value.name for value in body.input), (counter, go_on, *carried), strict=True))
        condition, *results = run_body(body, feeds)
        carried, stacked = results[: len(carried)], results[len(carried) :]
        stacks.append(stacked)
    return [*carried, *map(np.stack, zip(*stacks, strict=True))] if stacks else None


def _shaped(scalar: np.ndarray, declared: onnx.ValueInfoProto) -> np.ndarray:
    return scalar.reshape([1] * len(declared.type.tensor_type.shape.dim))
