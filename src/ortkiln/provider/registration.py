"""Makes the provider known to ONNX Runtime."""

import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from ortkiln.errors import BackendUnavailable
from ortkiln.forks import registering
from ortkiln.library import get_library_path

_EP_NAME = "IREE"
# `enable()` registers the library under this name, since the program may yet register it as IREE.
TAKEOVER_NAME = "ortkiln"
TAKEOVER_ENTRY = "ortkiln.takeover"  # That provider claims nodes only in sessions that have this entry.
MLX_NAME = "MLXExecutionProvider"
INSTALL_MLX = "pip install 'ortkiln[mlx]'"
_NAMES = {"iree": _EP_NAME, "mlx": MLX_NAME, MLX_NAME.lower(): MLX_NAME}
_ONE_RUNTIME = "ortkiln serves one ONNX Runtime in a process"  # The library keeps one table of its functions.
_serves_genai = False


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
    name = _NAMES.get(str(provider).strip().lower())
    if name is None:
        raise BackendUnavailable(f"unknown provider {provider!r}; choose 'iree' or 'mlx'")
    if name == MLX_NAME and not has_mlx():
        raise BackendUnavailable(f"MLX is not installed; get it with: {INSTALL_MLX}")
    register_as(name)


def register_as(name: str) -> None:
    """The provider takes the name under which its library is registered."""
    import onnxruntime as ort

    with registering:
        if _serves_genai:
            raise BackendUnavailable(f"{_ONE_RUNTIME}, and onnxruntime-genai's came first")
        if not any(device.ep_name == name for device in ort.get_ep_devices()):
            ort.register_execution_provider_library(name, get_library_path())


def genai_config(folder: str | os.PathLike[str], **options: object) -> Any:
    """The configuration of a model of onnxruntime-genai, with ortkiln as its provider: pass it to `Model`."""
    import onnxruntime_genai

    config = onnxruntime_genai.Config(os.fspath(folder))
    add_to_genai(config, options)
    return config


def add_to_genai(config: Any, options: Mapping[str, object]) -> None:
    global _serves_genai
    import onnxruntime_genai

    from ortkiln.declarations import as_text
    from ortkiln.options import parse_options

    parse_options(options)
    with registering:
        if not _serves_genai:
            if "ortkiln.provider.hooks" in sys.modules:  # which the library imports when it is registered
                raise BackendUnavailable(f"{_ONE_RUNTIME}, and onnxruntime-genai has a copy of its own")
            onnxruntime_genai.register_execution_provider_library(_EP_NAME, get_library_path())
            _serves_genai = True
    config.clear_providers()
    config.append_provider(_EP_NAME)
    for name, value in options.items():
        config.set_provider_option(_EP_NAME, name, as_text(value))
