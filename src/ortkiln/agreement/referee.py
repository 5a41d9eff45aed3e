"""Asks float64 who is right, where we differ from the CPU provider.

Nothing runs every model in float64, so this goes node by node. It takes ONNX Runtime's float64 kernel, or else ONNX's
NumPy reference, or else the node as it is. That last choice favours the CPU provider, so it never excuses a fault.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from ortkiln.agreement.bodies import is_playable, play
from ortkiln.agreement.comparison import FLOAT_NAMES, Tolerance, compare
from ortkiln.agreement.submodels import declare, reads, topological, untyped
from ortkiln.engines.engines import Engines
from ortkiln.errors import Error
from ortkiln.models.model import RANDOM_OPERATORS, Model
from ortkiln.models.values import Values

# ONNX's reference for these is vectorized. For pooling and resizing it loops in Python, and would take hours.
_IN_NUMPY = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sinh", "Tan", "Erf"),
    *("Celu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Selu", "Softplus", "Softsign"),
    *("Conv", "GlobalAveragePool", "InstanceNormalization"),
}
# Models take the phase of a transform's rounding noise, so there the CPU provider's noise is the answer.
_AS_THEY_ARE = {"DFT", "STFT", "BitCast", *RANDOM_OPERATORS}
_MOST_SESSIONS = 256
_SLACK = 10  # tolerances. Further off, being closer than the CPU provider is no proof of being right.


@dataclass(frozen=True)
class Ruling:
    """The errors of both sides against float64, for one output."""

    name: str
    our_error: float
    their_error: float
    we_are_right: bool  # within tolerance of it, or near it and closer than the CPU provider

    def __str__(self) -> str:
        return (
            f"Against float64, {self.name!r} is off by {self.our_error:.1e} on ortkiln, "
            f"and by {self.their_error:.1e} on the CPU provider."
        )


def referee(
    model: onnx.ModelProto, feeds: Values, ours: Values, theirs: Values, engines: Engines, tolerance: Tolerance
) -> list[Ruling]:
    """Rules on each output of `ours`, or on none if the model cannot be evaluated. It must hold its weights."""
    engines.progress("Asking float64 which result is right")
    try:
        outputs = _Evaluator(model, engines).run(model.graph, feeds)
    except Error:
        return []
    exact = dict(zip((value.name for value in model.graph.output), outputs, strict=True))
    rulings = []
    for name in ours:
        truth = _rounded_like(exact[name], theirs[name])
        we, they = (compare(name, side[name], truth, tolerance) for side in (ours, theirs))
        # Element by element too, or the CPU provider's small errors everywhere would cover a gross one of ours.
        is_near = not compare(name, ours[name], truth, Tolerance(_SLACK * tolerance.floats, steps=1)).problem
        is_closer = bool(they.problem) and is_near and we.error <= min(they.error, _SLACK * tolerance.floats)
        rulings.append(Ruling(name, we.error, they.error, is_closer or not we.problem))
    return rulings


class _Wide(np.ndarray):
    """A float64 array that stands for one of the narrower type `declared`."""

    declared: np.dtype[Any]

    def __array_finalize__(self, source: Any) -> None:
        self.declared = getattr(source, "declared", self.dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        return _standing_for(result, np.asarray(result, self.declared)) if function is np.stack else result


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in FLOAT_NAMES.values()


def _widened(value: Any) -> Any:
    return np.asarray(value, np.float64) if _is_float(value) else value


def _narrowed(value: Any) -> Any:
    return np.asarray(value).astype(value.declared) if isinstance(value, _Wide) else value


def _rounded_like(value: Any, like: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(like.dtype) if _is_float(value) and _is_float(like) else value


def _standing_for(wide: Any, narrow: Any) -> Any:
    """The wide result, if it has the form of the narrow one."""
    if not isinstance(narrow, np.ndarray) or np.shape(wide) != narrow.shape:
        return narrow
    if not _is_float(narrow):
        return np.asarray(wide, narrow.dtype)
    result = np.asarray(wide, np.float64).view(_Wide)
    result.declared = narrow.dtype
    return result


class _Evaluator:
    def __init__(self, model: onnx.ModelProto, engines: Engines) -> None:
        self._model, single = model, replace(engines, threads=1)  # since each session would have its own pool
        self._open = lru_cache(_MOST_SESSIONS)(lambda source: single.reference(Model(source)))  # for nodes in loops

    def run(self, graph: onnx.GraphProto, known: Values) -> list[Any]:
        values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer} | known
        nodes, outputs = topological(graph.node), [value.name for value in graph.output]
        last_reader = {name: node for node in nodes for name in reads(node) - set(outputs)}
        for node in nodes:
            if missing := reads(node) - values.keys():
                raise Error(f"{missing} are sparse")
            operands = {
                name: values.pop(name) if last_reader.get(name) is node else values[name] for name in reads(node)
            }
            with np.errstate(all="ignore"):
                values.update(self._evaluate(node, operands))
        return [values[name] for name in outputs]

    def _evaluate(self, node: onnx.NodeProto, operands: Values) -> Values:
        if is_playable(node) and (played := play(node, operands, lambda body, own: self.run(body, operands | own))):
            return dict(zip(node.output, played, strict=False))
        narrow = self._run(node, {name: _narrowed(value) for name, value in operands.items()})
        if node.op_type in _AS_THEY_ARE or not any(map(_is_float, operands.values())):
            return narrow
        wide_node, wide_operands = _widen_cast(node), {name: _widened(value) for name, value in operands.items()}
        try:
            wide = self._run(wide_node, wide_operands)
        except Error:
            wide = self._run_in_numpy(wide_node, wide_operands) or narrow
        return {name: _standing_for(wide[name], value) for name, value in narrow.items()}

    def _run(self, node: onnx.NodeProto, operands: Values) -> Values:
        inputs = [declare(name, operands[name]) for name in sorted(operands)]
        return self._open(self._alone(node, inputs).SerializeToString()).run(operands)

    def _run_in_numpy(self, node: onnx.NodeProto, operands: Values) -> Values | None:
        if node.op_type in _IN_NUMPY and node.domain in ("", "ai.onnx"):
            with suppress(Exception):  # The reference raises anything, for what it lacks.
                alone = self._alone(node, untyped(operands))
                results = ReferenceEvaluator(alone).run(None, operands)
                return dict(zip((value.name for value in alone.graph.output), results, strict=True))
        return None

    def _alone(self, node: onnx.NodeProto, inputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        graph = onnx.helper.make_graph([node], "node", inputs, untyped(filter(None, node.output)))
        model = self._model
        return onnx.helper.make_model(
            graph, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
        )


def _widen_cast(node: onnx.NodeProto) -> onnx.NodeProto:
    """A cast to float16 is the model's own wish to round, and stays."""
    if node.op_type != "Cast" or not any(a.name == "to" and a.i == onnx.TensorProto.FLOAT for a in node.attribute):
        return node
    return onnx.helper.make_node("Cast", node.input, node.output, to=onnx.TensorProto.DOUBLE)
