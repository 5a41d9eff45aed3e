"""Measures a model's speed and error beside the CPU provider."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ortkiln.agreement.comparison import compare, model_tolerance
from ortkiln.engines.runner import SessionRunner
from ortkiln.engines.timing import ROUNDS, Timing, time_side_by_side
from ortkiln.models.model import Model

if TYPE_CHECKING:
    from ortkiln.agreement.samples import Sample


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    error: float  # the largest over the outputs
    agrees: bool  # within tolerance, with no allowance for quantization


def measure(
    model: Model, reference: SessionRunner, ours: SessionRunner, sample: Sample, rounding: str | None
) -> Measurement:
    feeds, expected, actual = sample.feeds, sample.expected, ours.run(sample.feeds)
    tolerance = model_tolerance(model.proto, rounding)
    results = [compare(name, actual[name], value, tolerance) for name, value in expected.items()]
    return Measurement(
        time_side_by_side(reference.bind(feeds), ours.bind(feeds), ROUNDS),
        max(result.error for result in results),
        not any(result.problem for result in results),
    )
