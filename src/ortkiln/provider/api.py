"""Calls into ONNX Runtime's C API. Import this only after ONNX Runtime has loaded the shim."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from ortkiln.background import in_foreground
from ortkiln.errors import Error
from ortkiln.native import Pointer, ffi, shim

Function: TypeAlias = Callable[..., Pointer]  # a C function that returns an OrtStatus

api = shim.kiln_api
if not api:  # Tools such as pydoc import every module.
    raise ImportError(f"{__name__} needs ortkiln.register() first")
ep_api = ffi.cast("OrtEpApi*", api.GetEpApi())
_LOG_FILE = "ortkiln\0".encode("utf-16-le" if os.name == "nt" else "ascii")  # a path, which is wide on Windows


class ApiError(Error):
    """A call into ONNX Runtime failed."""


def check(status: Pointer) -> None:
    if status:
        message = decode(api.GetErrorMessage(status))
        api.ReleaseStatus(status)
        raise ApiError(message)


def decode(text: Pointer) -> str:
    """A C string as text. Models can hold any bytes, which `surrogateescape` keeps apart."""
    return str(ffi.string(text), "utf-8", "surrogateescape") if text else ""


def decode_path(path: Pointer) -> str:
    return os.fsdecode(ffi.string(ffi.cast("wchar_t*" if os.name == "nt" else "char*", path))) if path else ""


def encode(message: str) -> bytes:
    """A message as valid UTF-8, without which ONNX Runtime's Python API cannot raise it."""
    return message.encode("utf-8", "backslashreplace")


def get(c_type: str, function: Function, *arguments: object) -> Any:
    """The result of a function that writes it through its last parameter."""
    result = ffi.new(c_type + "*")
    check(function(*arguments, result))
    return result[0]


def get_text(function: Function, subject: Pointer) -> str:
    return decode(get("const char*", function, subject))


def get_list(count_function: Function, function: Function, subject: Pointer) -> list[Pointer]:
    """The objects that one function counts and another lists."""
    count = get("size_t", count_function, subject)
    if not count:
        return []
    items = ffi.new("void*[]", count)
    check(function(subject, items, count))
    return list(items)


def read_pairs(pairs: Pointer) -> dict[str, str]:
    keys, values, count = ffi.new("const char***"), ffi.new("const char***"), ffi.new("size_t*")
    api.GetKeyValuePairs(pairs, keys, values, count)
    return {decode(keys[0][i]): decode(values[0][i]) for i in range(count[0])}


@contextmanager
def make_pairs(contents: Mapping[str, str]) -> Iterator[Pointer]:
    pairs = ffi.new("void**")
    api.CreateKeyValuePairs(pairs)
    try:
        for key, value in contents.items():
            api.AddKeyValuePair(pairs[0], encode(key), encode(value))
        yield pairs[0]
    finally:
        api.ReleaseKeyValuePairs(pairs[0])


def log_warning(logger: Pointer, message: str) -> None:
    """The logger is freed with its session, which tells us only afterwards."""
    level = shim.ORT_LOGGING_LEVEL_WARNING
    in_foreground(lambda: check(api.Logger_LogMessage(logger, level, encode(message), _LOG_FILE, 0, b"IREE")))


def ort_release() -> tuple[int, int]:
    major, minor, *_ = decode(shim.kiln_ort_version).split(".")
    return int(major), int(minor)
