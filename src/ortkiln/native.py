"""The plugin library's functions and constants, as `shim.h`, `format.h` and `loader.h` in `native/` declare them."""

import ctypes
from typing import Any, TypeAlias

from ortkiln._bindings import ffi as ffi
from ortkiln.library import get_library_path

Pointer: TypeAlias = Any  # a cffi pointer

# Sessions call into the library even after it is unregistered. Unlike cffi, ctypes never unloads one.
ctypes.CDLL(get_library_path())
shim = ffi.dlopen(get_library_path())


def address_of(pointer: Pointer) -> int:
    return int(ffi.cast("uintptr_t", pointer))
