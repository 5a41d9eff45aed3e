"""Changes a library's classes in place, which reaches them however they were imported or subclassed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary


def wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original function, and then its arguments."""
    stored, original = vars(owner)[name], getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, wrapped)
    undo.callback(setattr, owner, name, stored)


class MethodCall(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def repeat(self, target: object) -> None:
        getattr(target, self.name)(*self.arguments, **self.keywords)


def record_calls(undo: ExitStack, kind: type, names: Iterable[str]) -> WeakKeyDictionary[Any, list[MethodCall]]:
    """The history of each new instance, from its `__init__` on, for classes that can be neither read nor copied."""
    histories = WeakKeyDictionary[Any, list[MethodCall]]()

    def record(name: str, original: Callable[..., Any], instance: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result = original(instance, *arguments, **keywords)
        history = histories.setdefault(instance, []) if name == "__init__" else histories.get(instance, [])
        history.append(MethodCall(name, arguments, keywords))
        return result

    for name in ("__init__", *names):
        wrap(undo, kind, name, functools.partial(record, name))
    return histories
