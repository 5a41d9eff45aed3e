import pytest

import helpers


@pytest.fixture(autouse=True)
def mx(monkeypatch):
    """MLX, which `our_session` then uses."""
    core = pytest.importorskip("mlx.core", reason="MLX is not installed: pip install 'ortkiln[mlx]'")
    monkeypatch.setitem(helpers.our_session.__kwdefaults__, "driver", "mlx")
    return core


@pytest.fixture
def pretend(mx, monkeypatch):
    """Changes what the back end believes of its device, so that a CPU runs what a GPU would be given."""
    from ortkiln.backends.mlx import backend

    device = backend.MlxDevice(mx.Device(mx.cpu), is_gpu=False, compiles=False)
    return lambda **traits: monkeypatch.setattr(backend, "default_device", lambda: device._replace(**traits))


@pytest.fixture
def spy(monkeypatch):
    """Gives the list that gains the positional arguments of each call of a function."""

    def watch(module, name):
        calls, function = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **named: calls.append(args) or function(*args, **named))
        return calls

    return watch
