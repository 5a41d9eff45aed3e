"""Works out why a model's outputs differ from the CPU provider's."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ortkiln.agreement.comparison import Comparison, Tolerance, compare
from ortkiln.agreement.divergence import Divergence, find_divergence
from ortkiln.agreement.quantization import find_quantizers, nudged_outputs, split_into_stages
from ortkiln.agreement.submodels import Submodel, Workspace
from ortkiln.agreement.trials import Trials
from ortkiln.engines.engines import Engines
from ortkiln.errors import Error
from ortkiln.models.model import Model
from ortkiln.models.values import Values

# Two draws of the same noise differ, and one flipped step in a small model may meet none in the nudged run.
_NOISE_MARGIN, _NOISE_FLOOR = 3, 2e-2
_OWN_MARGIN = 2
_MOST_NOISE = 0.25  # Past that, outputs have too little in common to be called the same.


@dataclass(frozen=True)
class Diagnosis:
    only_rounding: bool = False
    divergence: Divergence | None = None
    note: str | None = None


def diagnose(
    model: Model,
    feeds: Values,
    actual: Values,
    expected: Values,
    results: Sequence[Comparison],
    engines: Engines,
    tolerance: Tolerance,
    *,
    locate: bool,
) -> Diagnosis:
    with tempfile.TemporaryDirectory(prefix="ortkiln-") as folder:
        workspace = Workspace(Path(folder))
        whole = workspace.admit(model, feeds)
        # Excerpts are compiled once and never again, so keep them out of the user's cache.
        trials = Trials(replace(engines, options={**engines.options, "cache_dir": folder}), workspace, tolerance)
        if find_quantizers(whole):
            return _diagnose_quantized(whole, expected, results, trials, locate)
        if actual and (note := _blame_conditioning(whole, expected, results, trials)):
            return Diagnosis(only_rounding=True, note=note)
        rulings = {ruling.name: ruling for ruling in trials.rulings(whole, actual, expected)} if actual else {}
        excused = {name for name, ruling in rulings.items() if ruling.we_are_right}
        differing = sorted((result for result in results if result.problem), key=lambda result: -result.error)
        if not (wrong := next((result for result in differing if result.name not in excused), None)):
            return Diagnosis(only_rounding=True, note=f"{rulings[differing[0].name]} So ortkiln is the more exact.")
        notes = [str(rulings[wrong.name])] if rulings else []
        divergence = find_divergence(whole, trials, wrong if actual else replace(wrong, name="")) if locate else None
        if locate and not divergence:
            notes.append("The search for the wrong node did not meet the fault again.")
        return Diagnosis(divergence=divergence, note=" ".join(notes) or None)


def _blame_conditioning(whole: Submodel, expected: Values, results: Sequence[Comparison], trials: Trials) -> str | None:
    """A note, if the CPU provider cannot agree with itself either, and differs about as much."""
    try:
        plain = replace(trials, engines=replace(trials.engines, optimizes=False)).reference(whole)
    except Error:
        return None
    pairs = [(r, compare(r.name, plain[r.name], expected[r.name], trials.tolerance)) for r in results if r.problem]
    if not all(math.isfinite(own.error) for _, own in pairs):  # A NaN or another shape says nothing about noise.
        return None
    if not all(own.problem and ours.error <= min(_OWN_MARGIN * own.error, _MOST_NOISE) for ours, own in pairs):
        return None
    ours, own = max(pairs, key=lambda pair: pair[0].error)
    return (
        f"The model amplifies rounding errors. {ours.name!r} is off by {ours.error:.1e}, and turning its optimizations "
        f"off moves the CPU provider's own result by {own.error:.1e}."
    )


def _diagnose_quantized(
    whole: Submodel, expected: Values, results: Sequence[Comparison], trials: Trials, locate: bool
) -> Diagnosis:
    trials.engines.progress("Comparing the stages between quantizers")
    stages, stage_trials = split_into_stages(whole, trials)
    if wrong := stage_trials.mismatch(stages):
        return Diagnosis(divergence=find_divergence(stages, stage_trials, wrong) if locate else None)

    nudged = nudged_outputs(whole, trials)
    noise = {name: compare(name, nudged[name], value, trials.tolerance).error for name, value in expected.items()}
    excess = [r for r in results if r.problem and r.error > _NOISE_MARGIN * noise[r.name] + _NOISE_FLOOR]
    worst = max(excess or results, key=lambda result: result.error)
    note = (
        f"The model rounds its activations (quantizers: {len(find_quantizers(whole))}), where the last bit of a float "
        "can flip a whole step. Given the CPU provider's values at each quantizer, every stage agrees. "
        f"End to end, {worst.name!r} is off by {worst.error:.2g}; rounding error alone moves the CPU provider's own "
        f"result by {noise[worst.name]:.2g}"
    )
    if excess:
        return Diagnosis(note=f"{note}. That is too little to explain it, so the fault spans a quantizer.")
    return Diagnosis(only_rounding=True, note=f"{note}.")
