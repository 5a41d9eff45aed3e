from collections.abc import Callable

import numpy as np
import onnx
import pytest

from helpers import normal, parse
from ortkiln.engines.engines import Engines
from ortkiln.models.model import load_model


@pytest.fixture
def sabotage(monkeypatch):
    """Stands in a back end with a known fault: the CPU provider, on a copy of each model that `edit` has changed."""

    def install(edit: Callable[[onnx.GraphProto], None]) -> None:
        def ours(engines, model, **_):
            proto = model.with_weights()
            edit(proto.graph)
            return engines.reference(load_model(proto))

        monkeypatch.setattr(Engines, "ours", ours)

    return install


@pytest.fixture
def dense():
    """Doubles its input."""
    return parse("g (float[batch, 4] x) => (float[batch, 4] y) { y = MatMul(x, w) }", w=2 * np.eye(4, dtype="f4"))


@pytest.fixture
def mixed():
    """`dense`, beside a node that only the CPU provider runs."""
    return parse(
        """g (float[batch, 4] x, string[1] s) => (float[batch, 4] y, string[1] t) {
            y = MatMul(x, w)
            t = StringConcat(s, s)
        }""",
        w=2 * np.eye(4, dtype="f4"),
    )


@pytest.fixture
def x(rng):
    return normal(rng, 3, 4)
