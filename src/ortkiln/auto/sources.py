"""Holds on to the model that a program opened, whatever becomes of its file."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Iterable
from pathlib import Path

from ortkiln.artifacts.archive import digest
from ortkiln.errors import BackendUnavailable, ModelError

_MOST_HASHED = 2**24  # bytes. A larger file is known by its stamp, as reading it would slow each start.
_MOST_DESCRIPTORS = 256  # A program with more open files may need the rest of its limit.


class ModelSource:
    """It can be pickled for a process that inherits its `descriptor`."""

    def __init__(self, model: str | bytes, folder: str | None = None) -> None:
        """`folder` holds the external data of a model that is given as bytes."""
        self.name, self._opened = name_of(model), time.time_ns()
        self.descriptor: int | None = None
        if isinstance(model, bytes):
            self._model: Path | bytes = model
            self.folder, data = Path(folder or "").absolute(), model
        else:
            self._model = path = Path(model).absolute()
            self.folder = path.parent
            if not path.is_file():  # What we read from a pipe would be lost to the program.
                raise BackendUnavailable("its model is not a regular file")
            with path.open("rb") as file:
                self._status = os.fstat(file.fileno())
                is_small = self._status.st_size <= _MOST_HASHED
                data = file.read() if is_small else b""
                if file.fileno() < _MOST_DESCRIPTORS:
                    self.descriptor = os.dup(file.fileno())
                    weakref.finalize(self, os.close, self.descriptor)
        # Two models may have the same graph, and other weights beside it.
        place = str(self.folder) if not data or b"location" in data else ""
        self.identity = [digest([data]).hex() if data else _stamp(self._status), place]

    def read(self, external: Iterable[str] = ()) -> Path | bytes:
        """The model as the program opened it. `external` names the files that it needs in its folder."""
        for path in (self.folder / name for name in external):
            if not path.exists() or max(path.stat().st_ctime_ns, path.lstat().st_ctime_ns) > self._opened:
                raise ModelError(f"{path} has changed since the session was opened")
        if isinstance(self._model, bytes) or stamp_of(self._model) == _stamp(self._status):
            return self._model
        if self.descriptor is not None:  # It still reads a file that was deleted, or replaced by a rename.
            size, now = self._status.st_size, os.fstat(self.descriptor)
            if (now.st_size, now.st_mtime_ns) == (size, self._status.st_mtime_ns):
                return os.pread(self.descriptor, size, 0)
        raise ModelError(f"{self._model} has changed since the session was opened")


def name_of(model: str | bytes) -> str:
    return f"{len(model):,} bytes" if isinstance(model, bytes) else str(Path(model).absolute())


def stamp_of(path: Path) -> str | None:
    """Changes whenever the file does."""
    try:
        return _stamp(path.stat())
    except OSError:
        return None


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
