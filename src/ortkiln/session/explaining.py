"""Tells where a model's nodes run."""

from __future__ import annotations

from ortkiln.planner.report import Plan
from ortkiln.session.backends.names import BackendLike
from ortkiln.session.engines import DEFAULT_BACKEND, Engines, select_engines
from ortkiln.session.model import Model, ModelLike, load_model
from ortkiln.session.runner import Runner


def explain(model: ModelLike, backend: BackendLike = DEFAULT_BACKEND, **options: object) -> Plan:
    """Compiles a model, and returns what runs where, which fusions fired and why nodes were declined."""
    engines = select_engines(backend, options)
    return explain_model(load_model(model), engines).plan


def explain_model(model: Model, engines: Engines) -> Runner:
    model.require_dims(engines.dims)
    return engines.ours(model, quiet=True)
