"""Activation functions, and the gated and biased forms that transformer optimizers emit.

Comparisons are arranged so that a NaN comes out as it does from the CPU provider.
"""

from __future__ import annotations

import math

from ortkiln.graph import ops, storage
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, Tensor, require
from ortkiln.operators import common
from ortkiln.operators.elementwise import clamp
from ortkiln.operators.rule import MICROSOFT, Family, Node

lowers = Family()

_MISH_IS_LINEAR = 20  # from here on, tanh(softplus(x)) rounds to 1


@lowers("Relu", versions=(6, 13, 14))
def relu(g: Graph, x: Tensor) -> Tensor:
    return g.where(x < 0, 0, x) if x.dtype.kind == "f" else g.maximum(x, 0)


@lowers("LeakyRelu", versions=(6, 16))
def leaky_relu(g: Graph, x: Tensor, *, alpha: float) -> Tensor:
    return g.where(x < 0, x * alpha, x)


@lowers("PRelu", versions=(7, 9, 16))
def parametric_relu(g: Graph, x: Tensor, slope: Tensor) -> Tensor:
    return g.where(x < 0, x * slope, x)


@lowers("ThresholdedRelu", versions=(1, 10, 22))
def thresholded_relu(g: Graph, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return g.where(x > alpha, x, 0)


@lowers("Elu", versions=(6, 22))
def elu(g: Graph, x: Tensor, *, alpha: float) -> Tensor:
    return g.where(x < 0, g.apply(ops.EXPM1, x) * alpha, x)


@lowers("Selu", versions=(6, 22))
def selu(g: Graph, x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return elu(g, x, alpha=alpha) * gamma


@lowers("Celu", versions=(12, 28))
def celu(g: Graph, x: Tensor, *, alpha: float) -> Tensor:
    require(alpha != 0 and math.isfinite(alpha), f"alpha is {alpha}; it must be finite and not 0")
    return g.where(x < 0, g.apply(ops.EXPM1, x / alpha) * alpha, x)


@lowers("Sigmoid", versions=(6, 13))
def sigmoid(g: Graph, x: Tensor) -> Tensor:
    return common.sigmoid(g, x)


@lowers("HardSigmoid", versions=(6, 22))
def hard_sigmoid(g: Graph, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return clamp(g, x * alpha + beta, 0, 1)


@lowers("HardSwish", versions=(14, 22))
def hard_swish(g: Graph, x: Tensor) -> Tensor:
    return x * hard_sigmoid(g, x, alpha=1 / 6, beta=0.5)


@lowers("Swish", versions=(24,))
@lowers("QuickGelu", versions=(1,), domain=MICROSOFT)
def swish(g: Graph, x: Tensor, *, alpha: float) -> Tensor:
    return x * common.sigmoid(g, x * alpha)


@lowers("Softplus", versions=(1, 22))
def softplus(g: Graph, x: Tensor) -> Tensor:
    return relu(g, x) + g.apply(ops.LOG1P, g.apply(ops.EXP, -abs(x)))


@lowers("Softsign", versions=(1, 22))
def softsign(g: Graph, x: Tensor) -> Tensor:
    return x / (abs(x) + 1)


@lowers("Mish", versions=(18, 22))
def mish(g: Graph, x: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`, which is rational in `exp(x)`."""
    grown = g.apply(ops.EXP, g.where(x > _MISH_IS_LINEAR, _MISH_IS_LINEAR, x))
    numerator = grown * (grown + 2)
    return x * (numerator / (numerator + 2))


@lowers("Shrink", versions=(9,))
def shrink(g: Graph, x: Tensor, *, bias: float, lambd: float) -> Tensor:
    real = g.cast(x, F32)  # the CPU provider takes every type through float32
    return g.cast(g.where(real < -lambd, real + bias, g.where(real > lambd, real - bias, 0)), x.dtype)


@lowers("Gelu", versions=(20,))
@lowers("Gelu", versions=(1,), domain=MICROSOFT)
def gelu(g: Graph, x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    if approximate == "none":
        return x * 0.5 * (g.apply(ops.ERF, x * math.sqrt(0.5)) + 1)
    slope = math.sqrt(2 / math.pi)
    return x * 0.5 * (g.apply(ops.TANH, x * (x * x * (0.044715 * slope) + slope)) + 1)


# Operators that ONNX dropped in opset 10, and that the CPU provider still runs.


@lowers("Affine", versions=(1,))
def affine(g: Graph, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return x * alpha + beta


@lowers("Scale", versions=(1,))
def scaled(g: Graph, x: Tensor, *, scale: float) -> Tensor:
    return x * scale


@lowers("ScaledTanh", versions=(1,))
def scaled_tanh(g: Graph, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return g.apply(ops.TANH, x * beta) * alpha


@lowers("ParametricSoftplus", versions=(1,))
def parametric_softplus(g: Graph, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return softplus(g, x * beta) * alpha


def _biased(g: Graph, x: Tensor, bias: Tensor | None) -> Tensor:
    """The bias has one value for each position on the last axis, and does not broadcast."""
    require(x.rank > 0, "its input is a scalar; it must have an axis")
    return x if bias is None else x + g.with_shape(bias, x.shape[-1:])


def _halves(g: Graph, x: Tensor) -> tuple[Tensor, Tensor]:
    require(x.rank > 0, "its input is a scalar; it must have an axis")
    half = x.shape[-1] // 2
    g.same_size(x.shape[-1], 2 * half, "its last axis has size {}; it must be even, like {}")
    return g.slice(x, x.rank - 1, 0, half), g.slice(x, x.rank - 1, half, half)


def _rounded(g: Graph, x: Tensor, node: Node) -> Tensor:
    """To the precision of the node's declared type."""
    element = node.input_types[0]
    assert element is not None
    return storage.rounded(g, x, element)


@lowers("BiasGelu", versions=(1,), domain=MICROSOFT)
def bias_gelu(g: Graph, x: Tensor, bias: Tensor) -> Tensor:
    return gelu(g, _biased(g, x, bias))


@lowers("FastGelu", versions=(1,), domain=MICROSOFT)
def fast_gelu(g: Graph, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(g, _biased(g, x, bias), approximate="tanh")


@lowers("BiasAdd", versions=(1,), domain=MICROSOFT)
def bias_add(g: Graph, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return _biased(g, x, bias) + g.with_shape(skip, x.shape)


@lowers("BiasSplitGelu", versions=(1,), domain=MICROSOFT)
def bias_split_gelu(g: Graph, x: Tensor, bias: Tensor) -> Tensor:
    value, gate = _halves(g, _biased(g, x, bias))
    return value * gelu(g, gate)


@lowers("SwiGLU", versions=(28,))
def swiglu(g: Graph, gate: Tensor, value: Tensor, *, alpha: float) -> Tensor:
    return swish(g, gate, alpha=alpha) * value


@lowers("SwiGLU", versions=(1,), domain=MICROSOFT)
def clamped_swiglu(
    g: Graph,
    gate: Tensor,
    value: Tensor | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    limit: float = 0.0,
    round_activation: int = 0,
    node: Node,
) -> Tensor:
    gate, value = _halves(g, gate) if value is None else (gate, g.with_shape(value, gate.shape))
    if limit > 0:
        gate, value = g.where(gate > limit, limit, gate), clamp(g, value, -limit, limit)
    activated = swish(g, gate, alpha=activation_alpha)
    return (_rounded(g, activated, node) if round_activation else activated) * (value + activation_beta)


@lowers("ScaledSiLU", versions=(1,), domain=MICROSOFT)
def scaled_silu(g: Graph, x: Tensor, scale: Tensor | None = None, *, alpha: float = 1.0, node: Node) -> Tensor:
    x = _rounded(g, x * (alpha if scale is None else g.cast(g.with_shape(scale, ()), x.dtype)), node)
    return x * _rounded(g, common.sigmoid(g, x), node)


@lowers("GatedAdd", versions=(1,), domain=MICROSOFT)
def gated_add(g: Graph, x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None, *, node: Node) -> Tensor:
    require(gate_weight is None, "it has a gate_weight; only a gate that is given directly is supported")
    require(x.rank > 0, "its input is a scalar; it must have an axis")
    return x + _rounded(g, g.with_shape(y, x.shape) * g.with_shape(gate, (*x.shape[:-1], 1)), node)
