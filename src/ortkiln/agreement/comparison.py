"""Decides whether our values agree with the CPU provider's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ortkiln.graph.source import Array, ElementType
from ortkiln.models.model import nested_graphs

if TYPE_CHECKING:
    import onnx

# The norm of the difference over the norm of the reference. For scale: turning the CPU provider's optimizations off
# moves deep float32 transformers by 1e-6, and a vocoder by 3e-5.
TOLERANCES = {"float64": 1e-10, "float32": 2e-4, "float16": 1e-2, "bfloat16": 4e-2}
_NARROWER_FLOATS = 6e-2
# A norm hides a few wrong elements, so each is also held to this many tolerances of its own size plus the tensor's
# root mean square. Its own size alone would not do: a sum that cancels keeps the rounding error of its terms.
_ELEMENT_FACTOR = 10
FLOAT_NAMES = {
    ElementType.DOUBLE: "float64",
    ElementType.FLOAT: "float32",
    ElementType.FLOAT16: "float16",
    ElementType.BFLOAT16: "bfloat16",
}
# Attention masks hold the lowest float. Such elements would inflate the scale until anything passed.
_MASK_FILL = 1e30
_QUANTIZED = {f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8)}


@dataclass(frozen=True)
class Tolerance:
    floats: float = 0.0  # the least that floats are allowed, whatever their own type
    steps: int = 0  # how far 8-bit and narrower integers may be off


@dataclass(frozen=True)
class Comparison:
    """One value of ours beside the CPU provider's."""

    name: str
    error: float  # the norm of the difference over the norm of the reference; infinite if they cannot be subtracted
    problem: str | None = None  # None if they agree


def model_tolerance(model: onnx.ModelProto, rounding: str | None = None) -> Tolerance:
    """That of the narrowest float that a model computes in, whose error even a float32 output carries.

    `rounding` names a float type that the back end was told to compute in.
    """
    types: set[int] = set()
    for graph in nested_graphs(model.graph):
        operands = {name for node in graph.node if node.op_type != "Cast" for name in node.input}
        types.update(tensor.data_type for tensor in graph.initializer if tensor.name in operands)
        types.update(value.type.tensor_type.elem_type for value in graph.input if value.name in operands)
        casts = (node for node in graph.node if node.op_type == "Cast" and node.output[0] in operands)
        types.update(attribute.i for node in casts for attribute in node.attribute if attribute.name == "to")
    names = (name for code, name in FLOAT_NAMES.items() if code in types or name == rounding)
    return Tolerance(max((TOLERANCES[name] for name in names), default=0.0))


def compare(name: str, ours: Any, reference: Any, tolerance: Tolerance) -> Comparison:
    results = list(_compare_parts(ours, reference, tolerance))
    error = max((error for error, _ in results), default=0.0)
    return Comparison(name, error, next((problem for _, problem in results if problem), None))


def _compare_parts(ours: Any, reference: Any, tolerance: Tolerance) -> Iterator[tuple[float, str | None]]:
    if type(ours) is not type(reference):
        yield math.inf, f"it is {type(ours).__name__}, not {type(reference).__name__}"
    elif isinstance(reference, list):
        if len(ours) != len(reference):
            yield math.inf, f"it has {len(ours)} items, not {len(reference)}"
        for our_item, item in zip(ours, reference, strict=False):
            yield from _compare_parts(our_item, item, tolerance)
    elif isinstance(reference, dict):
        if ours.keys() != reference.keys():
            yield math.inf, f"its keys are {list(ours)}, not {list(reference)}"
        else:
            yield from _compare_parts([ours[key] for key in reference], list(reference.values()), tolerance)
    elif isinstance(reference, float):  # a map's value, which ONNX Runtime computes as float32
        yield _compare_arrays(np.array(ours, np.float32), np.array(reference, np.float32), tolerance)
    else:
        yield _compare_arrays(np.asarray(ours), np.asarray(reference), tolerance)


def _compare_arrays(ours: Array, reference: Array, tolerance: Tolerance) -> tuple[float, str | None]:
    if ours.dtype != reference.dtype:
        return math.inf, f"its type is {ours.dtype}, not {reference.dtype}"
    if ours.shape != reference.shape:
        return math.inf, f"its shape is {list(ours.shape)}, not {list(reference.shape)}"
    if reference.dtype.kind in "OUS":
        problem = _describe_wrong(np.asarray(ours != reference), ours, reference)
        return (math.inf if problem else 0.0), problem
    with np.errstate(all="ignore"):
        return _compare_numbers(ours, reference, tolerance)


def _compare_numbers(ours: Array, reference: Array, tolerance: Tolerance) -> tuple[float, str | None]:
    actual, expected = ours.astype(np.float64), reference.astype(np.float64)
    same = (ours == reference) | (np.isnan(actual) & np.isnan(expected))
    difference = np.where(same, 0.0, np.abs(actual - expected))
    ordinary = np.abs(expected) < _MASK_FILL
    scale = _root_mean_square(expected[ordinary])
    if "float" in reference.dtype.name:
        limit = max(tolerance.floats, TOLERANCES.get(reference.dtype.name, _NARROWER_FLOATS))
        close = np.isfinite(difference) & (difference <= _ELEMENT_FACTOR * limit * (np.abs(expected) + scale))
    else:
        limit = math.inf
        close = (difference <= tolerance.steps) & (tolerance.steps > 0 and reference.dtype.name in _QUANTIZED)
    wrong = ~(same | close)
    distance = _root_mean_square(difference[ordinary | wrong])
    error = distance / (scale or 1.0) if math.isfinite(distance) else math.inf
    too_far = f"its error is {error:.1e}, above {limit:.0e}" if error > limit else None
    return error, _describe_wrong(wrong, ours, reference) or too_far


def _describe_wrong(wrong: Array, ours: Array, reference: Array) -> str | None:
    if not wrong.any():
        return None
    index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    first = f"at {list(index)} is {ours[index]!s}, not {reference[index]!s}"
    return f"{wrong.sum()} of {wrong.size} elements differ; the first {first}"


def _root_mean_square(values: Array) -> float:
    return math.sqrt(np.mean(np.square(values))) if values.size else 0.0
