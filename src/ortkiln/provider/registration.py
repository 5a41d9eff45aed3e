"""Makes the provider known to ONNX Runtime."""

import threading
from importlib.util import find_spec

from ortkiln.errors import BackendUnavailable

_EP_NAME = "IREE"
_lock = threading.Lock()


def get_ep_name() -> str:
    """The provider's name, for `register_execution_provider_library` and `providers=[...]`."""
    return _EP_NAME


def get_ep_names() -> list[str]:
    """The names of all providers in the plugin library."""
    return [_EP_NAME]


def get_library_path() -> str:
    """The path of the plugin library, for `register_execution_provider_library`."""
    spec = find_spec("ortkiln._shim")
    if spec is None or spec.origin is None:
        raise BackendUnavailable("ortkiln's plugin library is not built; install the package, or run ./dev_me.py")
    return spec.origin


def register(provider: str = "iree") -> None:
    """Registers the provider with ONNX Runtime, unless it is registered already."""
    import onnxruntime as ort

    if provider.lower() != _EP_NAME.lower():
        raise BackendUnavailable(f"unknown provider {provider!r}; the only one is 'iree'")
    with _lock:
        if not any(device.ep_name == _EP_NAME for device in ort.get_ep_devices()):
            ort.register_execution_provider_library(_EP_NAME, get_library_path())
