"""Finds providers: ours, those built into ONNX Runtime, and plugins."""

from __future__ import annotations

import re
import sys
import threading
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import onnxruntime as ort

from ortkiln.backends.selection import DRIVERS
from ortkiln.engines.names import NAMES, is_library, name_of_provider, refuse_as_custom, short_name
from ortkiln.engines.runner import one_line
from ortkiln.engines.vendors import VENDORS
from ortkiln.errors import BackendUnavailable
from ortkiln.models.paths import expand_user
from ortkiln.provider.registration import TAKEOVER_NAME, register

# Plugins are packaged as the module onnxruntime_ep_NAME. These are not named as their providers are.
_PACKAGES = {"dml": "directml", "nvtensorrtrtx": "nv_tensorrt_rtx"}
_registering = threading.Lock()
_libraries: dict[str, Path] = {}  # those that this module registered, by the name of their provider


@dataclass(frozen=True)
class InstalledProvider:
    name: str
    devices: tuple[ort.OrtEpDevice, ...] = ()  # none if it is built in

    def add_to(self, settings: ort.SessionOptions, options: dict[str, str], device: int = 0) -> None:
        if self.devices and device >= len(self.devices):
            raise BackendUnavailable(f"{self.name} has no device {device}; it has {len(self.devices)}")
        try:
            if self.devices:
                settings.add_provider_for_devices([self.devices[device]], options)
            else:
                settings.add_provider(self.name, options)  # which loads the vendor's libraries
        except Exception as error:  # ONNX Runtime's exceptions share no base.
            # For a library that it cannot load, ONNX Runtime logs the cause and raises only this.
            is_logged = "Provider configuration is not supported" in str(error)
            reason = "a driver or library that it needs is missing, which ONNX Runtime's log names"
            raise BackendUnavailable(
                f"{self.name} does not start: {reason if is_logged else one_line(error)}"
            ) from error


def own_provider(backend: str) -> InstalledProvider:
    register("mlx" if backend == "mlx" else "iree")
    devices = [d for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == DRIVERS[backend]]
    if not devices:
        raise BackendUnavailable(f"this machine has no {DRIVERS[backend]} device; `ortkiln devices` lists those it has")
    return InstalledProvider(devices[0].ep_name, tuple(devices))


def other_provider(backend: str) -> InstalledProvider:
    """For a vendor's back end, the name of any provider, or the path of a plugin library."""
    if is_library(backend):
        path = expand_user(backend)
        # Some plugins name their provider after their registration, and so would pass for another.
        refuse_as_custom(name := re.sub(r"^(lib)?(onnxruntime_(providers|ep)_)?|\..*", "", path.name))
        provider = _load_library(path, name)
        refuse_as_custom(provider.name)
        return provider
    if backend in ("cuda", "tensorrt"):
        _preload_nvidia_libraries()
    wanted = short_name(VENDORS[backend][0] if backend in VENDORS else backend)
    if found := _find_loaded(wanted):
        return found
    if find_spec(module := _plugin_module(wanted)):
        try:
            plugin = import_module(module)
            library, name = plugin.get_library_path(), plugin.get_ep_name()
        except Exception as error:  # It is another project's code.
            raise BackendUnavailable(f"cannot use the plugin {module}: {one_line(error)}") from error
        _load_library(Path(library), name, reuse=False)
        if found := _find_loaded(wanted):
            return found
    here = ", ".join(ort.get_available_providers())
    if backend in VENDORS:
        raise BackendUnavailable(f"{VENDORS[backend][0]} is not installed; this ONNX Runtime has {here}")
    raise BackendUnavailable(
        f"unknown back end {backend!r}; choose from {', '.join(NAMES)}, an installed provider ({here}), "
        "or the path of a plugin library"
    )


@cache
def _preload_nvidia_libraries() -> None:
    """The providers' libraries do not know where pip puts NVIDIA's. A build without CUDA loads nothing."""
    with redirect_stdout(sys.stderr):  # It prints what it misses, which would spoil a command's JSON.
        ort.preload_dlls(msvc=False)


def is_installed(backend: str) -> bool:
    wanted = short_name(VENDORS[backend][0] if backend in VENDORS else backend)
    return bool(_find_loaded(wanted) or find_spec(_plugin_module(wanted)))


def identify(backend: str) -> str:
    """Equal for all the ways to name one back end."""
    return short_name(name_of_provider(other_provider(backend).name if is_library(backend) else backend))


def _plugin_module(wanted: str) -> str:
    package = wanted.partition(".")[0]  # OpenVINOExecutionProvider.AUTO comes with OpenVINOExecutionProvider
    return f"onnxruntime_ep_{_PACKAGES.get(package, package)}"


def _plugin_devices() -> list[ort.OrtEpDevice]:
    """ONNX Runtime 1.24 gives no device a library path, and counts only built-in providers as available."""
    available = ort.get_available_providers()
    devices = [device for device in ort.get_ep_devices() if device.ep_name != TAKEOVER_NAME]
    return [device for device in devices if "library_path" in device.ep_metadata or device.ep_name not in available]


def _of_first_provider(devices: list[ort.OrtEpDevice]) -> InstalledProvider:
    return InstalledProvider(devices[0].ep_name, tuple(d for d in devices if d.ep_name == devices[0].ep_name))


def _find_loaded(wanted: str) -> InstalledProvider | None:
    if devices := [device for device in _plugin_devices() if short_name(device.ep_name) == wanted]:
        return _of_first_provider(devices)
    return next((InstalledProvider(name) for name in ort.get_available_providers() if short_name(name) == wanted), None)


def _load_library(path: Path, name: str, *, reuse: bool = True) -> InstalledProvider:
    """Without `reuse` it needs a provider of this `name`, and not just any from the library."""
    if not path.is_file():
        raise BackendUnavailable(f"cannot load the provider library {path}: no such file")
    path = path.resolve()

    with _registering:
        known = _plugin_devices()
        if devices := [d for d in known if path == _library_of(d) and (reuse or d.ep_name == name)]:
            return _of_first_provider(devices)
        try:
            ort.register_execution_provider_library(name, str(path))
        except Exception as error:
            raise BackendUnavailable(f"cannot load the provider library {path}: {one_line(error)}") from error
        if not (devices := _plugin_devices()[len(known) :]):
            ort.unregister_execution_provider_library(name)
            raise BackendUnavailable(f"the provider library {path} finds no device on this machine")
        _libraries[devices[0].ep_name] = path
        return _of_first_provider(devices)


def _library_of(device: ort.OrtEpDevice) -> Path | None:
    path = device.ep_metadata.get("library_path")
    return Path(path).resolve() if path else _libraries.get(device.ep_name)
