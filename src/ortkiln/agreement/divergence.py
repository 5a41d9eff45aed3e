"""Finds the node at which a wrong output goes wrong.

Making every intermediate an output would stop fusion, and hide the faults of fused kernels. The first value to differ
may also be harmless. So we bisect over where to hand the model over: we run the nodes before a cut, the CPU provider
runs the rest on our values, and the model's own outputs tell whether the harm is done. Then we confirm the node in
isolation, on the CPU provider's values, adding the nodes before it until the fault shows.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ortkiln.agreement.bodies import is_playable, play
from ortkiln.agreement.comparison import Comparison
from ortkiln.agreement.submodels import Submodel, ancestors, body_model, computed_values, extract, reads, untyped
from ortkiln.agreement.trials import Trials, failure
from ortkiln.errors import CompileError, Error, InputError
from ortkiln.models.input_files import write_archive
from ortkiln.models.values import Values

_OVERLAP = 32  # nodes that are compiled again before those not yet cleared, so that fusions across that cut still fire
_HARM = 0.25  # of the whole error. Less is not the cause that matters.
_MOST_PASSED_OVER = 4


@dataclass(frozen=True)
class Divergence:
    """The node with which the model goes wrong."""

    node: str
    op_type: str
    problem: str
    context: tuple[str, ...]  # other nodes that the reproducer needs; none if the node is wrong on its own
    _reproducer: Submodel = field(repr=False, compare=False)
    within: tuple[str, ...] = ()  # the If and Loop nodes whose bodies hold it, from the outside in
    is_amplified: bool = False  # whether its own result is within tolerance, and later nodes make that matter

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self._reproducer.proto, folder / "model.onnx")
        write_archive(folder / "inputs.npz", self._reproducer.feeds)


def find_divergence(whole: Submodel, trials: Trials, wrong: Comparison) -> Divergence | None:
    """The cause of the `wrong` output. None if the fault does not show again."""
    search, found = _Bisection(whole, trials, wrong), None
    start = 0
    for _ in range(_MOST_PASSED_OVER + 1):
        if not (located := search.locate(start)):
            break
        start, harm = located
        culprit = search.steps[start - 1]
        if not (isolated := search.isolate(culprit)):
            if found:  # Where every rounding matters, each further round would only name the next node.
                break
            problem = f"its own result is within tolerance, but later nodes amplify the difference: {_spelled(harm)}"
            found = replace(search.blame(culprit, search.part, problem), is_amplified=True)
        elif not trials.is_excused(isolated[0]):
            inner = _look_inside(culprit, whole, trials) if is_playable(culprit) else None
            return inner or search.blame(culprit, isolated[0], _spelled(isolated[1]))
    return found


class _Bisection:
    def __init__(self, whole: Submodel, trials: Trials, wrong: Comparison) -> None:
        self._whole, self._trials, self._graph = whole, trials, whole.proto.graph
        self._outputs = [wrong.name] if wrong.name else [value.name for value in self._graph.output]
        self._least_harm = _HARM * min(wrong.error, 1) if np.isfinite(wrong.error) else 0
        self._computed = computed_values(whole)
        self.part = self._excerpt(self._outputs, {}, [])
        self.steps = self._steps(self.part.proto.graph.node)

    def locate(self, start: int) -> tuple[int, Comparison] | None:
        """How many steps do the harm, when the CPU provider runs the first `start`."""
        if start == len(self.steps) or (start and not self._harm(start, len(self.steps))):
            return None
        # Leaving the cleared nodes to the CPU provider compiles each node about once, but hides errors that add up.
        return self._bisect(start, _OVERLAP) or self._bisect(start, len(self.steps))

    def isolate(self, culprit: onnx.NodeProto) -> tuple[Submodel, Comparison] | None:
        """The culprit with the nearest 0, 1, 3, 7... of its ancestors, as soon as that shows a fault."""
        outputs = [name for name in culprit.output if name]
        lineage = self._steps(ancestors(self._graph.node, outputs))[-2 * _OVERLAP :]
        for power in range((len(lineage) - 1).bit_length() + 1):
            window = lineage[-(2**power) :]
            self._trials.engines.progress(f"Confirming the fault on {len(window)} of {len(lineage)} nodes")
            part = self._excerpt(outputs, *self._entering(window))
            if mismatch := self._trials.mismatch(part):
                return part, mismatch
        return None

    def blame(self, culprit: onnx.NodeProto, reproducer: Submodel, problem: str) -> Divergence:
        context = tuple(_label(node) for node in self._steps(reproducer.proto.graph.node) if node != culprit)
        return Divergence(_label(culprit), culprit.op_type, problem, context, self._trials.workspace.detach(reproducer))

    def _bisect(self, start: int, overlap: int) -> tuple[int, Comparison] | None:
        good, bad, harm = start, len(self.steps), None
        while bad - good > 1:
            self._trials.engines.progress(f"Searching {bad - good} nodes for the one that does the harm")
            middle = (good + bad) // 2
            if found := self._harm(max(start, good - overlap), middle):
                bad, harm = middle, found
            else:
                good, harm = middle, harm if middle - overlap <= start else None
        harm = harm or self._harm(max(start, good - overlap), bad)
        return (bad, harm) if harm else None

    def _harm(self, start: int, stop: int) -> Comparison | None:
        """What is wrong with the model's outputs, if we run only these steps."""
        trials, ours, rest = self._trials, self.steps[start:stop], self.steps[stop:]
        live = set(self._outputs).union(*map(reads, rest))
        part = self._excerpt([name for node in ours for name in node.output if name in live], *self._entering(ours))
        expected = trials.reference(part)
        try:
            actual = trials.ours(part)
            if rest and all(np.shape(actual[name]) == np.shape(expected[name]) for name in _tensors(expected)):
                known, inputs = self._entering(rest)
                tail = self._excerpt(self._outputs, known | _tensors(expected), inputs)
                handed = replace(tail, feeds={name: actual.get(name, value) for name, value in tail.feeds.items()})
                final = {name: value for name, value in expected.items() if name in self._outputs}
                actual, expected = actual | trials.reference(handed), final | trials.reference(tail)
        except (CompileError, InputError) as error:
            return failure(error)
        mismatch = trials.worst(actual, expected)
        return mismatch if mismatch and mismatch.error >= self._least_harm else None

    def _entering(self, nodes: Sequence[onnx.NodeProto]) -> tuple[Values, list[onnx.ValueInfoProto]]:
        """The CPU provider's values for the tensors that `nodes` take from earlier ones."""
        made = {name for node in nodes for name in node.output}
        taken = set[str]().union(*map(reads, nodes)) & self._computed - made - set(self._whole.feeds)
        inputs, values = self._trials.as_inputs(self._whole, taken)
        return values, inputs

    def _excerpt(self, outputs: Sequence[str], known: Values, inputs: Iterable[onnx.ValueInfoProto]) -> Submodel:
        nodes, feeds = ancestors(self._graph.node, outputs, known), self._whole.feeds | known
        made = {name for node in nodes for name in node.output}
        wanted = untyped(name for name in outputs if name in made or name not in known)
        return extract(self._whole.proto, nodes, [*self._graph.input, *inputs], wanted, feeds)

    def _steps(self, nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """Nodes on constants alone are no candidates: ONNX Runtime folds them, or they belong to their readers."""
        return [node for node in nodes if self._computed.intersection(node.output)]


class _WrongBody(Exception):
    def __init__(self, part: Submodel, wrong: Comparison) -> None:
        self.part, self.wrong = part, wrong


def _look_inside(holder: onnx.NodeProto, whole: Submodel, trials: Trials) -> Divergence | None:
    """Plays the node on the CPU provider, up to the first run of a body that is wrong by itself."""
    inputs, values = trials.as_inputs(whole, reads(holder) - set(whole.feeds))
    values, computed = whole.feeds | values, computed_values(whole)
    outer = [value for value in (*whole.proto.graph.input, *inputs) if value.name in computed]

    open_both = cache(lambda model: (trials.engines.ours(model, quiet=True), trials.engines.reference(model)))

    def run_body(body: onnx.GraphProto, own: Values) -> list[Any]:
        part = body_model(whole, body, outer, values, own)
        actual, expected = (runner.run(part.feeds) for runner in open_both(trials.workspace.model(part)))
        if wrong := trials.worst(actual, expected):
            raise _WrongBody(part, wrong)
        return [expected[value.name] for value in body.output]

    with suppress(Error, KeyError):  # A body that carries a sequence cannot be fed.
        try:
            play(holder, values, run_body)
        except _WrongBody as body:
            if inner := find_divergence(body.part, trials, body.wrong):
                return replace(inner, within=(_label(holder), *inner.within))
    return None


def _tensors(values: Values) -> Values:
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _spelled(mismatch: Comparison) -> str:
    return f"{mismatch.name!r}: {mismatch.problem}" if mismatch.name else str(mismatch.problem)


def _label(node: onnx.NodeProto) -> str:
    return node.name or next(name for name in node.output if name)
