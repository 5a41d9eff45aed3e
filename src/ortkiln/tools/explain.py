"""Tells where a model's nodes run."""

from __future__ import annotations

from ortkiln.engines.engines import DEFAULT_BACKEND, Engines, select_engines
from ortkiln.engines.names import BackendLike
from ortkiln.engines.runner import SessionRunner
from ortkiln.models.model import Model, ModelLike, load_model
from ortkiln.plans import Plan
from ortkiln.tools.fastest import resolve_fastest


def explain(model: ModelLike, backend: BackendLike = DEFAULT_BACKEND, **options: object) -> Plan:
    """Compiles a model, and returns what runs where, which fusions fired and why nodes were declined."""
    engines = select_engines(backend, options)
    return explain_model(load_model(model), engines).plan


def explain_model(model: Model, engines: Engines) -> SessionRunner:
    model.require_dims(engines.common.dims)
    return resolve_fastest(engines, model).ours(model, quiet=True)
