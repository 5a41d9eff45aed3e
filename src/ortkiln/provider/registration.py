"""Makes the provider known to ONNX Runtime."""

from importlib.util import find_spec

from ortkiln.errors import BackendUnavailable
from ortkiln.forks import registering
from ortkiln.library import get_library_path

_EP_NAME = "IREE"
MLX_NAME = "MLXExecutionProvider"
INSTALL_MLX = "pip install 'ortkiln[mlx]'"
_NAMES = {"iree": _EP_NAME, "mlx": MLX_NAME, MLX_NAME.lower(): MLX_NAME}


def get_ep_name() -> str:
    """The provider's name, for `register_execution_provider_library` and `providers=[...]`."""
    return _EP_NAME


def get_ep_names() -> list[str]:
    """The names of all providers in the plugin library."""
    return [_EP_NAME]


def is_mlx(name: str) -> bool:
    return name.lower() == MLX_NAME.lower()


def has_mlx() -> bool:
    try:
        return find_spec("mlx.core") is not None
    except ImportError:
        return False


def register(provider: str = "iree") -> None:
    """Registers "iree" or "mlx" with ONNX Runtime, unless it is registered already.

    The first is the provider `IREE`, and the second `MLXExecutionProvider`.
    """
    import onnxruntime as ort

    name = _NAMES.get(str(provider).strip().lower())
    if name is None:
        raise BackendUnavailable(f"unknown provider {provider!r}; choose 'iree' or 'mlx'")
    if name == MLX_NAME and not has_mlx():
        raise BackendUnavailable(f"MLX is not installed; get it with: {INSTALL_MLX}")
    with registering:
        if not any(device.ep_name == name for device in ort.get_ep_devices()):
            ort.register_execution_provider_library(name, get_library_path())
