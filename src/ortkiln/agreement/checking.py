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
        from ortkiln.models.inputs import complete_inputs  # imports onnx, which `explain` should not pay for

        engines = replace(engines, config=_EXACT_ARITHMETIC)
        self.model, self._reference = model, engines.reference(model)
        self.feeds = complete_inputs(model.proto, inputs, {**engines.common.dims, **dims})
        self.engines = replace(engines, sample_inputs=self.feeds)
        self._expected = run_reference(self._reference, self.feeds)

    def check(self, ours: SessionRunner, *, locate: bool = True) -> CheckReport:
        """To `locate` a fault costs a compilation for each halving of the model."""
        from ortkiln.agreement.diagnosis import diagnose

        model, feeds, expected = self.model, self.feeds, self._expected
        tolerance = model_tolerance(model.proto, self.engines.rounding(ours.backend))
        try:
            actual = ours.run(feeds)
            results = tuple(compare(name, actual[name], value, tolerance) for name, value in expected.items())
        except InputError as error:
            results = tuple(Comparison(name, math.inf, f"it fails: {error}") for name in expected)
        if not any(result.problem for result in results):
            return CheckReport(True, results, ours.plan, ours.backend)

        repeated = self._reference.run(feeds)
        if any(compare(name, repeated[name], value, tolerance).problem for name, value in expected.items()):
            raise RandomOutputs("the model is random on these inputs: two runs on the CPU provider disagree")
        found = diagnose(model, feeds, expected, results, self.engines.only(ours.backend), tolerance, locate=locate)
        return CheckReport(found.only_rounding, results, ours.plan, ours.backend, found.divergence, found.note)


def describe_mismatch(report: CheckReport) -> str:
    wrong = next(output for output in report.outputs if output.problem)
    return f"its output {wrong.name!r} differs from the CPU provider's: {wrong.problem}"


def run_reference(reference: SessionRunner, feeds: Values) -> Values:
    try:
        return reference.run(feeds)
    except InputError as error:
        raise InputError(f"the CPU provider rejects the inputs ({describe_shapes(feeds)}): {error}") from error


def describe_shapes(feeds: Values, limit: int = 4) -> str:
    shapes = [f"{name} {list(getattr(value, 'shape', ()))}" for name, value in feeds.items()]
    return ", ".join(shapes[:limit]) + (f" and {len(shapes) - limit} more" if len(shapes) > limit else "")
