"""The stages of a trial that compile the model and compare its answers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ortkiln.agreement.checking import Checker
from ortkiln.agreement.comparison import Comparison, Tolerance, compare, model_tolerance
from ortkiln.auto.launching import TrialJob
from ortkiln.auto.recipes import SessionRecipe
from ortkiln.auto.samples import BLANK
from ortkiln.auto.verdicts import SEEDED, Verdict
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.engines.runner import SessionRunner
from ortkiln.errors import BackendUnavailable, InputError
from ortkiln.models.model import RANDOM_OPERATORS, Model, is_random, nested_graphs
from ortkiln.models.values import Values
from ortkiln.plans import FailedCompilation
from ortkiln.provider.request import Request

if TYPE_CHECKING:
    import onnx

_NOISE_MARGIN, _NOISE_FLOOR = 3, 2e-2  # as `check` allows a model that rounds its activations
_MOST_IN_A_SETTING = 4  # elements. So small an input is a setting, such as a speed, and not the model's data.


def compare_answers(job: TrialJob, samples: Sequence[tuple[str, Values]], verdict: Verdict) -> Verdict:
    """Beside the session that the program has. Where they differ, `check` has the last word."""
    is_session = isinstance(job.recipe, SessionRecipe)
    recipe = job.recipe if isinstance(job.recipe, SessionRecipe) else SessionRecipe(job.recipe.source)
    model, engines = Model(recipe.source.read()), select_engines(DEFAULT_BACKEND, job.policy.spelled)
    if _is_seeded(model.proto):
        raise BackendUnavailable(SEEDED)
    ours, theirs = _open_ours(recipe, job.options), SessionRunner(recipe.open(None))
    tolerance = model_tolerance(model.proto, engines.rounding(DEFAULT_BACKEND))

    def differences(actual: Values, expected: Values) -> list[Comparison]:
        return [compare(name, actual[name], value, tolerance) for name, value in expected.items()]

    for feeds, is_real in _with_noisy_twins(samples):
        if verdict.problem:
            break
        if not is_session:  # Only the prompt is given.
            feeds = Checker(model, feeds, {}, engines).feeds
        try:
            expected = theirs.run(feeds)
        except InputError:
            if not is_real:
                continue
            # Those of `run_async` are copied before it is known whether they are valid.
            return verdict._replace(problem="the CPU provider refuses the inputs of its trial", is_passing=True)
        results = differences(ours.run(feeds), expected)
        repeats = differences(theirs.run(feeds), expected)
        if any(result.problem for result in repeats):
            if not is_random(model.proto):
                raise BackendUnavailable("its answers change from run to run, so it may keep a state")
            verdict = verdict._replace(is_random=True)
            if steady := [result for result, repeat in zip(results, repeats, strict=True) if not repeat.error]:
                verdict = _record(verdict, steady, is_wrong=any(result.problem for result in steady))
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


def _with_noisy_twins(samples: Sequence[tuple[str, Values]]) -> Iterator[tuple[Values, bool]]:
    """Inputs, and whether they are the program's. A warm-up may be all that is tried, and zeros hide most faults."""
    rng = np.random.default_rng(0)
    for size, feeds in samples:
        yield feeds, True
        noise = {
            name: (rng.random(value.shape) * (256 if value.dtype == np.uint8 else 1)).astype(value.dtype)
            for name, value in feeds.items()
            if size.endswith(BLANK) and _is_signal(value)
        }
        if noise:
            yield feeds | noise, False


def _is_signal(value: Any) -> bool:
    """Other integers may be sizes or indices."""
    is_large = isinstance(value, np.ndarray) and value.size > _MOST_IN_A_SETTING
    return is_large and (value.dtype.kind == "f" or value.dtype == np.uint8)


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
