"""Acts when a module is imported, without importing it."""

import sys

TYPE_CHECKING = False  # Importing `typing` would slow every Python's start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class AfterImport:
    """Calls `action` once the top-level module `name` is imported, or at once if it is already."""

    def __init__(self, name: str, action: "Callable[[], None]") -> None:
        self._name, self._action = name, action
        if sys.modules.get(name):
            action()
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        # A new list, since another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "Any":
        if name != self._name or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                spec.loader = spec.loader and _NotifyingLoader(spec.loader, self._finish)
                return spec
        return None

    def _finish(self) -> None:
        if self in sys.meta_path:
            self.cancel()
            self._action()


class _NotifyingLoader:
    def __init__(self, loader: "Any", notify: "Callable[[], None]") -> None:
        self._loader, self._notify = loader, notify

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._notify()
