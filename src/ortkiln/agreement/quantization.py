"""Compares models that round their activations, in which the last bit of a float can flip a whole step.

Flips breed flips, so two correct engines end far apart. Such a model is judged in stages, each starting from the CPU
provider's values, and end to end against how far rounding error moves the CPU provider's own outputs.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx

from ortkiln.agreement.comparison import TOLERANCES, Tolerance
from ortkiln.agreement.submodels import Submodel, computed_values, extract, reads, untyped
from ortkiln.agreement.trials import Trials
from ortkiln.models.values import Values

# One step of an integer. For a float, twice the noise of 8-bit activations.
_ONE_ROUNDING = Tolerance(floats=2e-2, steps=1)
# These only round, so equal inputs give equal results, and their readers can stay attached and fused.
_PURE = {"QuantizeLinear", "DynamicQuantizeLinear"}
_INT8_ACCURACY = 4


def find_quantizers(whole: Submodel) -> list[onnx.NodeProto]:
    computed = computed_values(whole)
    return [node for node in whole.proto.graph.node if _rounds(node) and node.input[0] in computed]


def split_into_stages(whole: Submodel, trials: Trials) -> tuple[Submodel, Trials]:
    """The model cut at its quantizers, and trials that allow for one rounding after each.

    A value at a cut becomes an output, and its readers get the CPU provider's value from a new input.
    """
    quantizers = find_quantizers(whole)
    cuts = {node.input[0] for node in quantizers} | {n.output[0] for n in quantizers if n.op_type not in _PURE}
    inputs, values = trials.as_inputs(whole, cuts - set(whole.feeds))
    for value in inputs:
        value.name = _fed(value.name)
    graph = whole.proto.graph
    nodes = [_reading(node, {name: _fed(name) for name in values}) for node in graph.node]
    outputs = untyped(dict.fromkeys([*values, *(value.name for value in graph.output)]))
    feeds = whole.feeds | {_fed(name): value for name, value in values.items()}

    rounded = {name for node in quantizers for name in node.output}
    for node in nodes:
        if reads(node) & rounded:
            rounded.update(node.output)
    allowance = replace(_ONE_ROUNDING, floats=max(_ONE_ROUNDING.floats, trials.tolerance.floats))
    stages = extract(whole.proto, nodes, [*graph.input, *inputs], outputs, feeds)
    return stages, replace(trials, exceptions=dict.fromkeys(rounded, allowance))


def nudged_outputs(whole: Submodel, trials: Trials) -> Values:
    """The CPU provider's outputs when each quantizer's input is off by as much as float32's tolerance accepts."""
    graph = whole.proto.graph
    inputs = {node.input[0] for node in find_quantizers(whole)}
    _, values = trials.as_inputs(whole, inputs - set(whole.feeds))
    rng = np.random.default_rng(0)
    factors = {
        name: (1 + TOLERANCES["float32"] * rng.uniform(-1, 1, value.shape)).astype(value.dtype)
        for name, value in (whole.feeds | values).items()
        if name in inputs and value.dtype.kind == "f"
    }
    nudged = {name: f"{name} (nudged)" for name in factors}
    nodes = [onnx.helper.make_node("Mul", [name, _fed(name)], [nudged[name]]) for name in factors]
    nodes += [_reading(node, nudged) for node in graph.node]  # ONNX Runtime sorts them.
    declared = [
        onnx.helper.make_tensor_value_info(_fed(name), onnx.helper.np_dtype_to_tensor_dtype(factor.dtype), factor.shape)
        for name, factor in factors.items()
    ]
    feeds = whole.feeds | {_fed(name): np.asarray(factor) for name, factor in factors.items()}
    return trials.reference(extract(whole.proto, nodes, [*graph.input, *declared], graph.output, feeds))


def _rounds(node: onnx.NodeProto) -> bool:
    if node.op_type == "MatMulNBits":
        return any(a.name == "accuracy_level" and a.i == _INT8_ACCURACY for a in node.attribute)
    return node.op_type.startswith(("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm"))


def _fed(name: str) -> str:
    return f"{name} (fed)"


def _reading(node: onnx.NodeProto, replacements: dict[str, str]) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = [replacements.get(name, name) for name in node.input]
    return copy
