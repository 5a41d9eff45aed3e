"""Activation functions."""

from __future__ import annotations

import math

from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor, require
from ortkiln.operators import common
from ortkiln.operators.rule import MICROSOFT, Family

lowers = Family()


@lowers("Relu", versions=(6, 13, 14))
def relu(g: Graph, x: Tensor) -> Tensor:
    return g.where(x < 0, 0, x)


@lowers("Sigmoid", versions=(6, 13))
def sigmoid(g: Graph, x: Tensor) -> Tensor:
    return common.sigmoid(g, x)


@lowers("Gelu", versions=(20,))
@lowers("Gelu", versions=(1,), domain=MICROSOFT)
def gelu(g: Graph, x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    if approximate == "none":
        return x * 0.5 * (g.apply("erf", x * math.sqrt(0.5)) + 1)
    slope = math.sqrt(2 / math.pi)
    return x * 0.5 * (g.apply("tanh", x * (x * x * (0.044715 * slope) + slope)) + 1)
