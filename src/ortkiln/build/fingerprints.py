"""A digest of Python values and functions that is the same in every process, and changes when their meaning may."""

from __future__ import annotations

import copyreg
import site
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ortkiln.artifacts.archive import digest
from ortkiln.build.contents import text_digest
from ortkiln.build.steps import Step

_PLAIN = (type(None), bool, int, float, complex, str, range)


def fingerprint(value: object) -> str:
    """A user's function counts by its code and by the globals that it names. An installed one counts by its version."""
    return text_digest(_Describer().describe(value))


class _Describer:
    def __init__(self) -> None:
        self._open: list[int] = []  # the values being described, which a cycle leads back to

    def describe(self, value: Any) -> object:
        if type(value) in _PLAIN or isinstance(value, PurePath):
            return repr(value)
        if id(value) in self._open:
            return self._open.index(id(value))
        self._open.append(id(value))
        try:
            return type(value).__name__, self._parts(value)
        finally:
            self._open.pop()

    def _parts(self, value: Any) -> object:
        if isinstance(value, bytes | bytearray):
            return digest([memoryview(value)])
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, digest([value.tobytes()])
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(ascii(self.describe(item)) for item in value)
        if isinstance(value, dict):
            return self.describe(list(value.items()))
        if isinstance(value, Step):
            return value.name
        if isinstance(value, CodeType):  # without its file and its line numbers
            names = value.co_names, value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return self.describe((value.co_code, value.co_consts, value.co_exceptiontable, names))
        if isinstance(value, ModuleType):
            return value.__name__, _version(value.__name__)
        if isinstance(value, FunctionType | type):
            # A library's decorator gives its wrapper the user's module, so a function's own globals tell whose it is.
            module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__
            if version := _version(module):
                return module, value.__qualname__, version, self.describe(vars(value).get("__wrapped__"))
            return self.describe(_function_parts(value) if isinstance(value, FunctionType) else _class_parts(value))
        return self.describe(_state(value))


def _function_parts(function: FunctionType) -> object:
    names, scopes, named = list(_names(function.__code__)), [function.__globals__], []
    for scope in scopes:  # It grows by the user's own modules, whose attributes the code names in the same way.
        for value in (scope[name] for name in names if name in scope):
            named.append(value)
            is_own_module = isinstance(value, ModuleType) and not _version(value.__name__)
            if is_own_module and not any(vars(value) is seen for seen in scopes):
                scopes.append(vars(value))
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != type(cell)()]
    return function.__code__, function.__defaults__, function.__kwdefaults__, cells, named


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _class_parts(kind: type) -> object:
    members = {
        name: getattr(member, "__func__", getattr(member, "fget", member))
        for name, member in vars(kind).items()
        if callable(member) or not name.startswith(("__", "_abc_"))
    }
    return kind.__qualname__, kind.__bases__, members


def _state(value: Any) -> object:
    """What pickle would save. A lock, an open file and their like count by their type alone."""
    if hasattr(value, "__wrapped__"):  # such as a cached function, which pickle saves by its name
        return value.__wrapped__
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except TypeError:
        return None
    return reduced if isinstance(reduced, str) else [list(p) if isinstance(p, Iterator) else p for p in reduced]


@cache
def _version(module: str | None) -> str | None:
    """None unless the module is Python's, ortkiln or of an installed package."""
    name = (module or "").partition(".")[0]
    if name in sys.stdlib_module_names:
        return sys.version
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    folders = (*site.getsitepackages(), site.getusersitepackages())
    if name == "ortkiln" or (file and name != "__main__" and any(map(Path(file).is_relative_to, folders))):
        return str(getattr(sys.modules.get(name), "__version__", "installed"))
    return None
