"""How far a correct implementation of one operator may lie from the CPU provider's result, element by element.

An operator that is not named here has one right answer. So has a sum of zeros, and a sum of whole numbers that fit.
"""

from dataclasses import dataclass

import numpy as np
from onnx import helper

F64 = np.float64
BOUNDS = {}

# Ours are within 5 ulp, and the CPU provider's about as close.
FUNCTION_ULPS = 6
# Of the greatest result at the same pixel. A tile whose error could be larger is summed directly.
WINOGRAD_ULPS = 100
EXP_UNDERFLOW = -87  # below this argument exp() leaves the normal float32 numbers


@dataclass
class Step:
    """One run of a node on the CPU provider."""

    node: object
    operands: list
    y: np.ndarray
    rerun: object  # gives the node's first result for other operands

    @property
    def x(self):
        return self.operands[0].astype(F64)

    @property
    def limits(self):
        """Of the type in which the arithmetic is done."""
        return np.finfo(np.promote_types(self.y.dtype, np.float32))

    @property
    def size(self):
        return np.abs(self.y.astype(F64))

    def attribute(self, name, default=None):
        return next((helper.get_attribute_value(a) for a in self.node.attribute if a.name == name), default)

    def ulps(self, count, size):
        return count * (float(self.limits.eps) * size + float(self.limits.smallest_subnormal) * (size > 0))


def bound(*op_types):
    """Registers a function of a `Step`. It gives the bound, and may give the true result before it."""
    return lambda function: BOUNDS.update(dict.fromkeys(op_types, function)) or function


def sum_ulps(terms):
    """Independent errors grow as the root of the count. Those of equal terms have one sign, and grow faster."""
    return 1 + terms**0.5 / 2 + terms / 32


def is_whole(x):
    return bool(np.all(x == np.rint(x)))


def finite_size(x):
    return np.abs(np.nan_to_num(x, posinf=0, neginf=0))


def terms_of(step):
    """How many terms the longest sum of a linear operator has."""
    name, (x, *others) = step.node.op_type, step.operands
    if name in ("Conv", "ConvTranspose"):
        return others[0].size // others[0].shape[name != "Conv"]
    if name in ("MatMul", "Einsum", "MatMulNBits"):
        return x.shape[-1]
    if name == "Gemm":
        return x.shape[1 - step.attribute("transA", 0)]
    if name == "CumSum":
        return x.shape[int(others[0])]
    if name == "AveragePool":
        return np.prod(step.attribute("kernel_shape"))
    return 4 if name == "Resize" else max(x.size // step.y.size, 1)


@bound("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "ReduceSum", "ReduceL1", "CumSum")
@bound("ReduceMean", "AveragePool", "GlobalAveragePool", "Resize")
def linear(step):
    """A sum's error follows the sum of its terms' sizes, which the node itself gives for its operands' sizes."""
    if step.node.op_type == "Resize" and step.attribute("mode", b"nearest") == b"nearest":
        return 0
    operands = [finite_size(x) if x is not None and x.dtype.kind == "f" else x for x in step.operands]
    if step.attribute("beta", 1) < 0:
        operands[2:] = [-bias for bias in operands[2:]]
    size = step.rerun(operands).astype(F64)
    error = step.ulps(sum_ulps(terms_of(step)), size)
    if step.node.op_type == "Conv" and operands[1].shape[1] >= 16 and operands[1].shape[2:] == (3, 3):
        error += step.ulps(WINOGRAD_ULPS, finite_size(step.size).max(1, keepdims=True))
    if all(is_whole(x) for x in operands if x is not None):
        # A mean is a sum that is then divided, which is exact where the quotient is whole.
        error = np.where((size < 0.5 / step.limits.eps / terms_of(step)) & (step.y == np.rint(step.y)), 0, error)
    return error


@bound("MatMulNBits")
def block_product(step):
    """No step is further than twice as far from its zero point as step 0 is from the default one."""
    a, steps, scales = step.operands[:3]
    size = 2 * np.abs(step.rerun([finite_size(a), np.zeros_like(steps), np.abs(scales)]).astype(F64))
    return step.ulps(sum_ulps(terms_of(step)), size)


@bound("ReduceL2")
def length(step):
    terms = terms_of(step)
    underflow = terms * float(step.limits.smallest_subnormal) / np.where(step.size > 0, step.size, np.inf)
    return step.ulps(sum_ulps(terms), step.size) + underflow


@bound("Exp", "Log", "Pow", "Erf", "Atan", "Softsign")
def function(step):
    return step.ulps(FUNCTION_ULPS, step.size)


@bound("Tanh")
def tanh(step):
    """The CPU provider's is a quotient whose terms are both near 1/200, so a tiny numerator loses digits."""
    return function(step) + 200 * float(step.limits.smallest_subnormal) * (step.x != 0)


@bound("Sigmoid", "Softplus", "Elu", "Selu", "HardSigmoid")
def function_with_a_one(step):
    """Left of zero the CPU provider adds or subtracts about 1, and keeps that number's error."""
    return step.ulps(FUNCTION_ULPS, step.size) + step.ulps(1, step.x < 0)


@bound("Sin", "Cos")
def periodic(step):
    return step.ulps(FUNCTION_ULPS, step.size) + step.ulps(1, np.abs(step.x) > 1)


@bound("Gelu", "Mish", "HardSwish")
def gated(step):
    """The operand times such a function."""
    return step.ulps(FUNCTION_ULPS, step.size) + step.ulps(1, finite_size(step.x))


@bound("Loop", "Scan")
def iteration(step):
    """The bodies that the recipes make: a few rounds of a sum and a Tanh or a Sigmoid."""
    # Each round ends in the result's type.
    return step.ulps(4 * FUNCTION_ULPS, step.size + 1) + float(np.finfo(step.y.dtype).eps) * (step.size + 1)


@bound("ReduceLogSumExp")
def log_sum(step):
    return step.ulps(FUNCTION_ULPS + sum_ulps(terms_of(step)), step.size + 1)


@bound("Softmax", "LogSoftmax")
def softmax(step):
    axis = step.attribute("axis", -1)
    ulps = FUNCTION_ULPS + sum_ulps(step.x.shape[axis])
    exponent = step.x - step.x.max(axis, keepdims=True)
    if step.node.op_type == "LogSoftmax":
        # In float64 the CPU provider takes a sum that is NaN for a tiny one.
        return exponent - np.log(np.exp(exponent).sum(axis, keepdims=True)), step.ulps(ulps, step.size + 1)
    # The CPU provider's exp() stops short of the subnormal numbers, and a running softmax underflows in two steps.
    underflows = (exponent < EXP_UNDERFLOW + np.log(step.x.shape[axis])) & (exponent > 2.5 * EXP_UNDERFLOW)
    return step.ulps(ulps + finite_size(exponent), step.size) + underflows * float(step.limits.smallest_normal)


@bound("LayerNormalization", "InstanceNormalization", "RMSNormalization")
def normalization(step):
    """The mean's error is divided by the deviation. A constant row's mean has none."""
    x, name = step.x, step.node.op_type
    scale, bias = [*(operand.astype(F64) for operand in step.operands[1:]), 0][:2]
    if name == "InstanceNormalization":
        axes = tuple(range(2, x.ndim))
        scale, bias = (parameter.reshape(-1, *[1] * len(axes)) for parameter in (scale, bias))
    else:
        axes = tuple(range(step.attribute("axis", -1) % x.ndim, x.ndim))
    first = x[(..., *[slice(1)] * len(axes))]
    centered = x if name == "RMSNormalization" else (x - first) - (x - first).mean(axes, keepdims=True)
    gain = scale / np.sqrt((centered**2).mean(axes, keepdims=True) + step.attribute("epsilon", 1e-5))
    has_mean = name != "RMSNormalization" and (x != first).any(axes, keepdims=True)
    size = (np.abs(centered) + has_mean * np.abs(x).mean(axes, keepdims=True)) * np.abs(gain)
    error = step.ulps(2 + sum_ulps(x.size // first.size), size) + step.ulps(size > 0, np.abs(bias))
    return centered * gain + bias, error + step.ulps(np.abs(gain) * (size > 0), float(step.limits.smallest_normal))


@bound("BatchNormalization")
def batch_normalization(step):
    x, scale, bias, mean, variance = step.operands
    return step.ulps(3, step.rerun([finite_size(x), np.abs(scale), np.abs(bias), -np.abs(mean), variance]).astype(F64))


@bound("Div")
def quotient(step):
    """For a quotient by a row's statistic, which a fused kernel turns into a product with a reciprocal."""
    return step.ulps(2, step.size)
