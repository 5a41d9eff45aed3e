from types import SimpleNamespace

import pytest

import ortkiln


@pytest.fixture
def provider_module():
    """`ortkiln.provider.provider`, which can be imported only once ONNX Runtime has loaded the shim."""
    ortkiln.register()
    from ortkiln.provider import provider

    return provider


@pytest.fixture
def offers(provider_module, monkeypatch):
    """The calls of the planner, which is replaced by one that claims nothing."""
    calls = []

    def record(graph, settings, taken, nested):
        calls.append(SimpleNamespace(graph=graph, settings=settings, taken=taken, nested=nested))
        return SimpleNamespace(partitions=[], declined=[])

    monkeypatch.setattr(provider_module, "find_plan", record)
    return calls
