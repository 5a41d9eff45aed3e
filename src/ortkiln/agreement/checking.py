"""Judges a session's outputs by the CPU provider's."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ortkiln.agreement.comparison import Comparison, compare, model_tolerance
from ortkiln.engines.engines import Engines
from ortkiln.engines.runner import SessionRunner
from ortkiln.errors import Error, InputError
from ortkiln.models.model import Model
from ortkiln.models.paths import expand_user
from ortkiln.models.values import Values
from ortkiln.plans import Plan

if TYPE_CHECKING:
    from ortkiln.agreement.divergence import Divergence
    from ortkiln.agreement.samples import InputSummary

# By default the CPU provider lets 8-bit products saturate on some processors, and rounds the activations of a float
# MatMul with 4-bit weights. The model asks for neither.
_EXACT_ARITHMETIC = {"session.x64quantprecision": "1", "session.qdq_matmulnbits_accuracy_level": "1"}


class RandomOutputs(InputError):
    """Nothing can be compared with the CPU provider's outputs, since they change from run to run."""


@dataclass(frozen=True)
class CheckReport:
    """How our outputs compare with the CPU provider's. It is true if they agree."""

    ok: bool
    outputs: tuple[Comparison, ...]
    plan: Plan
    backend: str
    divergence: Divergence | None = None
    note: str | None = None
    inputs: tuple[InputSummary, ...] = ()
    is_vacuous: bool = False  # whether the outputs ignore the generated inputs, so that agreeing proves nothing

    def __bool__(self) -> bool:
        return self.ok

    def save_reproducer(self, folder: str | os.PathLike[str]) -> None:
        """Writes the few nodes that show the fault to `model.onnx`, and their inputs to `inputs.npz`."""
        if self.divergence is None:
            raise Error("there is no reproducer, since no node was found to diverge")
        self.divergence.save(expand_user(folder))


class Checker:
    """Holds the CPU provider's outputs for one set of inputs, and judges other sessions by them."""

    def __init__(self, model: Model, inputs: Mapping[str, Any], dims: Mapping[str, int], engines: Engines) -> None:
        from ortkiln.agreement.samples import find_sample  # imports onnx, which `explain` should not pay for

        engines = replace(engines, config=_EXACT_ARITHMETIC)
        self.model, self._reference = model, engines.reference(model)
        self._sample = find_sample(model, inputs, dims, engines, self._reference)
        self.feeds = self._sample.feeds
        self.engines = replace(engines, sample_inputs=self.feeds)

    def check(self, ours: SessionRunner, *, locate: bool = True) -> CheckReport:
        """To `locate` a fault costs a compilation for each halving of the model."""
        from ortkiln.agreement.diagnosis import diagnose

        model, feeds, expected = self.model, self.feeds, self._sample.expected
        tolerance = model_tolerance(model.proto, self.engines.rounding(ours.backend))
        try:
            actual: Values = ours.run(feeds)
            results = tuple(compare(name, actual[name], value, tolerance) for name, value in expected.items())
        except InputError as error:
            actual, results = {}, tuple(Comparison(name, math.inf, f"it fails: {error}") for name in expected)
        report = CheckReport(True, results, ours.plan, ours.backend, inputs=self._sample.summarize())
        if not any(result.problem for result in results):
            vacuity = self._sample.vacuity
            return replace(report, ok=False, note=vacuity, is_vacuous=True) if vacuity else report

        self._reference.run(feeds)  # Every session's first run draws the same random numbers.
        repeated = self._reference.run(feeds)
        if any(compare(name, repeated[name], value, tolerance).problem for name, value in expected.items()):
            raise RandomOutputs("the model is random on these inputs: two runs on the CPU provider disagree")
        engines = self.engines.only(ours.backend)
        found = diagnose(model, feeds, actual, expected, results, engines, tolerance, locate=locate)
        return replace(report, ok=found.only_rounding, divergence=found.divergence, note=found.note)


def describe_mismatch(report: CheckReport) -> str:
    wrong = next(output for output in report.outputs if output.problem)
    return f"its output {wrong.name!r} differs from the CPU provider's: {wrong.problem}"
