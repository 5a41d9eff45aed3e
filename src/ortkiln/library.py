"""Finds the plugin library."""

from importlib.util import find_spec

from ortkiln.errors import BackendUnavailable


def get_library_path() -> str:
    """The path of the plugin library, for `register_execution_provider_library`."""
    spec = find_spec("ortkiln._shim")
    if spec is None or spec.origin is None:
        raise BackendUnavailable("ortkiln's plugin library is not built; install the package, or run ./dev_me.py")
    return spec.origin
