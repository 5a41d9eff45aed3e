"""The extension module behind `iree.runtime`, plain or with Tracy. That package imports ml_dtypes, which is slow."""

from __future__ import annotations

import importlib
import os
from types import ModuleType
from typing import Any

from ortkiln.backends.iree.tracing import IREE_VARIABLE, RUNTIME_VARIABLE, chosen_runtime
from ortkiln.errors import BackendUnavailable


def _import_libraries() -> ModuleType:
    """A process can hold only one variant, so IREE's own switch chooses it, for `iree.runtime` too."""
    if variant := chosen_runtime():
        os.environ[IREE_VARIABLE] = variant
    try:
        libraries = importlib.import_module("iree._runtime.libs")
    except ImportError as error:
        raise BackendUnavailable(f"IREE's runtime cannot be loaded: {error}") from error
    if variant and libraries.name != variant:
        raise BackendUnavailable(
            f"{RUNTIME_VARIABLE} is {variant!r}, but this process has loaded IREE's {libraries.name!r} runtime "
            f"already; set {IREE_VARIABLE}={variant} too"
        )
    return libraries


_PACKAGE = _import_libraries().__name__
iree: Any = importlib.import_module(f"{_PACKAGE}._runtime")
RUNTIME = f"IREE {importlib.import_module(f'{_PACKAGE}.version').VERSION}"  # as a back end's identity has it
iree.disable_leak_checker()  # or sessions that are alive at exit print a long report
