"""Checks a model's outputs against the CPU provider's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ortkiln.agreement.checking import Checker, CheckReport
from ortkiln.engines.engines import DEFAULT_BACKEND, Engines, select_engines
from ortkiln.engines.names import BackendLike
from ortkiln.models.model import Model, ModelLike, load_model
from ortkiln.models.values import named_inputs
from ortkiln.tools.fastest import resolve_fastest


def check(
    model: ModelLike, inputs: Mapping[str, Any] | None = None, backend: BackendLike = DEFAULT_BACKEND, **options: object
) -> CheckReport:
    """Compares a model's outputs with the CPU provider's, and on a mismatch finds the first node that diverges.

    Inputs that are not given are generated from a fixed seed.
    """
    engines = select_engines(backend, options)
    return check_model(load_model(model), named_inputs(inputs), {}, engines)


def check_model(model: Model, inputs: Mapping[str, Any], dims: Mapping[str, int], engines: Engines) -> CheckReport:
    model.require_dims(engines.common.dims)
    checker = Checker(model, inputs, dims, engines)
    return checker.check(resolve_fastest(checker.engines, model).ours(model))
