"""Finds the Fourier transforms whose rounding noise decides a result.

Parts of a spectrum that are 0 in theory, such as the imaginary one at 0 Hz, are noise in the CPU provider's. A sign
test or a phase turns that into a difference of any size, so only that provider can give its answers.
"""

from __future__ import annotations

import enum
from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from typing import TypeAlias

import numpy as np

from ortkiln.graph.source import Array, ElementType, SourceGraph, SourceNode


class _Form(enum.Enum):
    """What a value holds of a spectrum, element by element."""

    SIGNED = enum.auto()
    MAGNITUDE = enum.auto()
    RECIPROCAL = enum.auto()  # of a magnitude


# Forms, each with the id of the outermost node that holds its transform.
_Marks: TypeAlias = frozenset[tuple[_Form, int]]
_NONE: _Marks = frozenset()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TRANSFORMS = _names("DFT STFT")
# These jump at 0 or at whole numbers, or give an angle.
_JUMPS = _names(
    """Sign Greater GreaterOrEqual Less LessOrEqual Equal NonZero ThresholdedRelu Floor Ceil Mod BitCast
    Atan Asin Acos LpNormalization"""
)
# Noise around 0 stays so. Any other operator, such as a product with weights, mixes it with numbers that drown it.
_KEEPS = _names(
    """Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Concat Expand Tile Pad Trilu Compress Resize
    Gather GatherElements GatherND ScatterElements ScatterND ReverseSequence DepthToSpace SpaceToDepth CenterCropPad
    SequenceConstruct SequenceInsert SequenceErase SequenceAt SplitToSequence ConcatFromSequence
    Optional OptionalGetElement Dropout Where Neg Add Sub Sum Mean Mul Min Max Clip Sqrt ReduceSum CumSum
    Relu LeakyRelu PRelu Elu Selu Tanh Softsign Erf Sin Tan Sinh Asinh Atanh"""
)
_KEEPS_SIGNS = _names("ReduceMean ReduceMin ReduceMax")
_PRODUCTS = _names("MatMul Gemm Einsum Conv")
_MAGNITUDES = _names("Abs ReduceL1 ReduceL2 ReduceSumSquare")
_FLOATS = (ElementType.FLOAT, ElementType.DOUBLE, ElementType.FLOAT16, ElementType.BFLOAT16)


def find_phases(graph: SourceGraph, *, is_body: bool = False) -> dict[int, str]:
    """The nodes that are or hold such a transform, with the reason. What reads a body's outputs cannot be seen."""
    if not any(inner.op_type in _TRANSFORMS for node in graph.nodes for inner in node.walk()):
        return {}
    search = _Search()
    outputs = search.visit(graph, {}, None)
    if is_body:
        reason = "its spectrum leaves a body, where its phase, which follows rounding noise, may be taken"
        for marks in outputs:
            search.reasons = dict.fromkeys(_origins(marks, _Form.SIGNED), reason) | search.reasons
    return search.reasons


def _origins(marks: _Marks, form: _Form) -> set[int]:
    return {origin for own, origin in marks if own is form}


def _as(form: _Form, marks: _Marks) -> _Marks:
    return frozenset((form, origin) for _, origin in marks)


def _constants(graph: SourceGraph, names: Sequence[str]) -> list[Array]:
    return [graph.constants[name].array for name in names if name in graph.constants]


def _only_picks(weights: Array) -> bool:
    return bool(2 * np.count_nonzero(weights) <= weights.size and np.isin(weights, (-1, 0, 1)).all())


def _tests_for_zero(graph: SourceGraph, node: SourceNode) -> bool:
    """That tells noise from 0 even in a magnitude."""
    return node.op_type in ("Sign", "NonZero") or any(not array.any() for array in _constants(graph, node.inputs))


class _Search:
    def __init__(self) -> None:
        self.reasons: dict[int, str] = {}

    def visit(self, graph: SourceGraph, values: MutableMapping[str, _Marks], holder: int | None) -> list[_Marks]:
        """The marks of the graph's outputs."""
        for node in graph.nodes:
            origin = node.id if holder is None else holder
            operands = [values.get(name, _NONE) for name in node.inputs]
            results = [_NONE] * len(node.outputs)
            if node.op_type in _TRANSFORMS:
                results = [frozenset({(_Form.SIGNED, origin)})]
            elif bodies := node.bodies:
                for body in bodies:
                    given = self._visit_body(node, body, operands, values, origin)
                    results = [a | b for a, b in zip(results, _last(given, len(results)), strict=True)]
            elif any(operands):
                results = [self._follow(graph, node, operands)] * len(results)
            values.update((name, marks) for name, marks in zip(node.outputs, results, strict=False) if name)
        return [values.get(name, _NONE) for name in graph.outputs]

    def _visit_body(
        self,
        node: SourceNode,
        body: SourceGraph,
        operands: Sequence[_Marks],
        outer: MutableMapping[str, _Marks],
        origin: int,
    ) -> list[_Marks]:
        inputs = _last(operands, len(body.inputs))
        first = int(node.op_type == "Loop")  # its counter is not carried
        carried = range(first, len(inputs) - node.attributes.get("num_scan_inputs", 0))
        while True:
            outputs = self.visit(body, ChainMap(dict(zip(body.inputs, inputs, strict=True)), outer), origin)
            before = list(inputs)
            for at, marks in zip(carried, outputs, strict=False):
                inputs[at] |= marks
            if inputs == before:
                return outputs

    def _follow(self, graph: SourceGraph, node: SourceNode, operands: Sequence[_Marks]) -> _Marks:
        """The marks of a node's results."""
        op, first, every = node.op_type, operands[0], _NONE.union(*operands)
        if op in ("Cast", "CastLike"):
            target = graph.values[node.outputs[0]].type
            marks = _as(_Form.SIGNED, first) if target == ElementType.BOOL else first
            return first if target in _FLOATS else self._blame(node, marks)
        if op in _JUMPS:
            return self._blame(node, _as(_Form.SIGNED, every) if _tests_for_zero(graph, node) else every)
        if op in _PRODUCTS and any(map(_only_picks, _constants(graph, node.inputs[:2]))):
            return every
        if op in _MAGNITUDES or (op == "Mul" and node.inputs[0] == node.inputs[1]):
            return _as(_Form.MAGNITUDE, first)
        if op == "Reciprocal":
            return self._invert(node, first)
        if op == "Div":
            inverse = self._invert(node, operands[1])
            return self._multiply(node, first, inverse) if first else inverse
        if op == "Mul":
            return self._multiply(node, first, operands[1]) | self._multiply(node, operands[1], first)
        if op == "Pow" and (exponent := graph.constants.get(node.inputs[1])):
            base = first if (exponent.array % 2).any() else _as(_Form.MAGNITUDE, first)
            return self._invert(node, base) if (exponent.array < 0).any() else base
        if op in _KEEPS_SIGNS:
            return frozenset(mark for mark in first if mark[0] is _Form.SIGNED)
        return every if op in _KEEPS or op == "Pow" else _NONE

    def _invert(self, node: SourceNode, marks: _Marks) -> _Marks:
        self._blame(node, marks)
        return _as(_Form.RECIPROCAL, frozenset(mark for mark in marks if mark[0] is _Form.MAGNITUDE))

    def _multiply(self, node: SourceNode, marks: _Marks, factor: _Marks) -> _Marks:
        """A part over its magnitude is the cosine or the sine of the phase."""
        if _origins(factor, _Form.RECIPROCAL):
            self._blame(node, marks)
        return frozenset(mark for mark in marks if not factor or mark[0] is not _Form.RECIPROCAL)

    def _blame(self, node: SourceNode, marks: _Marks) -> _Marks:
        reason = (
            f"{node.op_type} node {node.label!r} takes the phase or the sign of its spectrum, "
            "which follows the CPU provider's rounding noise"
        )
        for origin in sorted(_origins(marks, _Form.SIGNED)):
            self.reasons.setdefault(origin, reason)
        return _NONE


def _last(marks: Sequence[_Marks], count: int) -> list[_Marks]:
    """A body's inputs and outputs match its holder's from the end."""
    return [*[_NONE] * count, *marks][len(marks) :]
