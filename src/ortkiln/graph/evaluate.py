"""Works out nodes by their operators' meanings in NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ortkiln.background import checkpoint
from ortkiln.graph import ops
from ortkiln.graph.core import DType, Tensor
from ortkiln.graph.op import Op, keywords
from ortkiln.graph.source import Array


def evaluate(op: Op, args: Sequence[Array], attrs: Any, shape: Sequence[Any], dtype: DType) -> Array:
    """One operator, with static sizes. The result may be a view of an operand."""
    assert op.meaning, f"{op} has no meaning in NumPy"
    with np.errstate(all="ignore"):
        if op is ops.CAST or op is ops.BITCAST:
            result = op.meaning(*args, dtype)
        else:
            result = op.meaning(*args) if op.is_elementwise else op.meaning(tuple(shape), *args, **keywords(attrs))
        return np.asarray(result).astype(dtype, copy=False)


def constant_value(tensor: Tensor) -> Array:
    """The value of a tensor whose `is_constant` is set."""
    checkpoint()
    values: dict[Tensor, Array] = {}
    for node in in_order([tensor]):
        args, known = [values[arg] for arg in node.args], node.content
        values[node] = known if known is not None else evaluate(node.op, args, node.attrs, node.shape, node.dtype)
    return values[tensor]


def in_order(constants: Iterable[Tensor]) -> list[Tensor]:
    """These constant expressions and their operands, each once and after its own operands."""
    done: dict[Tensor, None] = {}
    pending = list(constants)[::-1]
    while pending:
        if missing := [arg for arg in pending[-1].args if arg not in done]:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)
