"""Tells where a model's nodes run."""

from __future__ import annotations

from ortkiln.planner.report import Plan
from ortkiln.session.backends.names import BackendLike
from ortkiln.session.engines import DEFAULT_BACKEND, select_engines
from ortkiln.session.model import ModelLike, load_model


def explain(model: ModelLike, backend: BackendLike = DEFAULT_BACKEND, **options: object) -> Plan:
    """Compiles a model, and returns what runs where, which fusions fired and why nodes were declined."""
    engines = select_engines(backend, options)
    return engines.ours(load_model(model), quiet=True).plan
