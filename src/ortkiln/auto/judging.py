"""The stages of a trial that compile the model and compare its answers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ortkiln.agreement.checking import Checker
from ortkiln.agreement.comparison import Comparison, Tolerance, compare, model_tolerance
from ortkiln.auto.launching import TrialJob
from ortkiln.auto.recipes import SessionRecipe
from ortkiln.auto.verdicts import Verdict
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.engines.runner import SessionRunner
from ortkiln.errors import BackendUnavailable
from ortkiln.models.model import RANDOM_OPERATORS, Model, is_random, nested_graphs
from ortkiln.models.values import Values
from ortkiln.plans import FailedCompilation
from ortkiln.provider.request import Request

if TYPE_CHECKING:
    import onnx

_NOISE_MARGIN, _NOISE_FLOOR = 3, 2e-2  # as `check` allows a model that rounds its activations


def compare_answers(job: TrialJob, samples: Sequence[Values], verdict: Verdict) -> Verdict:
    """Beside the session that the program has. Where they differ, `check` has the last word."""
    is_session = isinstance(job.recipe, SessionRecipe)
    recipe = job.recipe if isinstance(job.recipe, SessionRecipe) else SessionRecipe(job.recipe.source)
    model, engines = Model(recipe.source.read()), select_engines(DEFAULT_BACKEND, job.policy.spelled)
    if _is_seeded(model.proto):
        raise BackendUnavailable("a switch would restart its seeded random numbers")
    ours, theirs = _open_ours(recipe, job.options), SessionRunner(recipe.open(None))
    tolerance = model_tolerance(model.proto, engines.rounding(DEFAULT_BACKEND))

    def differences(actual: Values, expected: Values) -> list[Comparison]:
        return [compare(name, actual[name], value, tolerance) for name, value in expected.items()]

    for feeds in samples:
        if not is_session:  # Only the prompt is given.
            feeds = Checker(model, feeds, {}, engines).feeds
        expected = theirs.run(feeds)
        results = differences(ours.run(feeds), expected)
        if any(result.problem for result in differences(theirs.run(feeds), expected)):
            if not is_random(model.proto):
                raise BackendUnavailable("its answers change from run to run, so it may keep a state")
            verdict = verdict._replace(is_random=True)
            continue
        is_wrong = any(each.problem for each in results) and not Checker(model, feeds, {}, engines).check(
            ours, locate=False
        )
        verdict = _record(verdict, results, is_wrong)
    return verdict


def compare_generation(job: TrialJob, samples: Sequence[Values], verdict: Verdict) -> Verdict:
    """onnxruntime-genai updates the caches in place. That must not move the logits more than the graph's own noise."""
    ours, theirs = job.recipe.open(job.options), job.recipe.open(None)
    limit = _NOISE_MARGIN * (verdict.error or 0) + _NOISE_FLOOR
    for feeds in samples:
        actual, expected = (job.recipe.bind(side, feeds)() for side in (ours, theirs))
        result = compare("logits", actual, expected, Tolerance(limit))
        verdict = _record(verdict, [result], is_wrong=bool(result.problem))
    return verdict


def _open_ours(recipe: SessionRecipe, options: Mapping[str, str]) -> SessionRunner:
    settings: Any = recipe.settings()
    with Request().attach(settings) as report:
        session = recipe.open(options, settings=settings)
    if failure := next((each for each in report.plan.declined if isinstance(each, FailedCompilation)), None):
        raise BackendUnavailable(failure.reason)  # Each start would wait for the compiler to try again.
    if not report.plan.partitions:
        reasons = [decline.reason for decline in report.plan.declined]
        raise BackendUnavailable(f"ortkiln takes no node: {max(reasons, key=reasons.count, default='it has none')}")
    return SessionRunner(session, report.plan, DEFAULT_BACKEND)


def _record(verdict: Verdict, results: Sequence[Comparison], is_wrong: bool) -> Verdict:
    """Without the comparisons' own words, which quote values."""
    verdict = verdict._replace(error=max([verdict.error or 0.0, *(result.error for result in results)]))
    if not is_wrong:
        return verdict
    name = next(result.name for result in results if result.problem)
    error = verdict.error if math.isfinite(verdict.error or 0) else None
    return verdict._replace(problem=f"its output {name!r} differs on ortkiln", error=error)


def _is_seeded(model: onnx.ModelProto) -> bool:
    nodes = (node for graph in nested_graphs(model.graph) for node in graph.node if node.op_type in RANDOM_OPERATORS)
    return any(attribute.name == "seed" for node in nodes for attribute in node.attribute) and is_random(model)
