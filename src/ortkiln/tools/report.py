"""Gathers what the other tools find about a model, for one page."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ortkiln.agreement.samples import Sample, find_sample
from ortkiln.backends.timeline import Timeline
from ortkiln.engines.engines import Engines
from ortkiln.models.model import Model, nested_graphs
from ortkiln.plans import Plan
from ortkiln.tools.bench import Measurement, measure
from ortkiln.tools.fastest import resolve_fastest
from ortkiln.tools.profile import Profile, profile_session


@dataclass(frozen=True)
class Survey:
    backend: str
    threads: int
    sample: Sample
    plan: Plan
    node_order: tuple[str, ...]  # the labels of the model's nodes, as in its file
    measurement: Measurement
    profile: Profile


def survey_model(model: Model, given: Mapping[str, Any], dims: Mapping[str, int], engines: Engines) -> Survey:
    reference = engines.reference(model)
    sample = find_sample(model, given, dims, engines, reference)
    engines = resolve_fastest(replace(engines, sample_inputs=sample.feeds), model)
    ours = engines.ours(model, quiet=True)
    measurement = measure(model, reference, ours, sample, engines.rounding(ours.backend))
    timeline: Timeline = []
    recording = engines.only(ours.backend).ours(model, quiet=True, timeline=timeline)
    profile = profile_session(recording, timeline, model, sample.feeds, engines)
    nodes = (node for graph in nested_graphs(model.proto.graph) for node in graph.node)
    order = tuple(node.name or next(filter(None, node.output), "") for node in nodes)
    return Survey(ours.backend, engines.threads, sample, ours.plan, order, measurement, profile)
