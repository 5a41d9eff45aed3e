from collections.abc import Callable

import onnx
import pytest

from ortkiln.session.engines import Engines
from ortkiln.session.model import load_model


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
