"""The disk cache: one archive for each key, of which the least recently used go when it is full."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ortkiln.artifacts.archive import Archive, digest, pack, unpack
from ortkiln.artifacts.files import PARTIAL_PREFIX, write_atomically
from ortkiln.artifacts.sealing import public_name, seal, unseal
from ortkiln.background import checkpoint, is_cancelled
from ortkiln.errors import ArtifactError
from ortkiln.options import Options

# The folder may be one of the user's, so nothing else in it is ever removed.
_ENTRY = re.compile(r"[0-9a-f]{64}\.kiln")
_LEFTOVER = re.compile(rf"[0-9a-f]{{64}}\.lock|{re.escape(PARTIAL_PREFIX)}[0-9a-f]+")
_ABANDONED_AFTER = 3600  # seconds
_PACKAGE = Path(__file__).parents[__name__.count(".") - 1]


def make_key(parts: Mapping[str, str]) -> str:
    """A name for whatever follows from these named parts and from ortkiln's own source. It also unlocks the entry."""
    return hashlib.sha256(ascii([_source_digest(_PACKAGE), *parts.items()]).encode()).hexdigest()


@cache
def _source_digest(package: Path) -> str:
    """Unlike a version number, this also changes with every edit of a checkout."""
    parts: list[bytes] = []
    for folder, folders, names in os.walk(package):  # `pathlib` would take several times as long, at every start
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            with open(path := f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                parts += os.fsencode(path.removeprefix(str(package)).replace(os.sep, "/")), digest([file.read()])
    return digest(parts).hex()


@dataclass(frozen=True)
class Cache:
    """No failure of the disk is an error here: it costs a warning and a compilation."""

    options: Options
    warn: Callable[[str], None]

    def read(self, key: str) -> Archive | None:
        """None if the entry is missing, damaged or not the user's own."""
        if not self.options.cache:
            return None
        try:
            with self._path(key).open("rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    return None
                entry = unseal(unpack(file.read()), key)
        except (OSError, ArtifactError):
            return None
        with suppress(OSError):
            os.utime(self._path(key))
        return entry

    def write(self, key: str, entry: Archive) -> None:
        if not self.options.cache:
            return
        try:
            self._make_folder()
            write_atomically(self._path(key), pack(seal(entry, key)), mode=0o600)
            self._evict()
        except OSError as error:
            problem = f"ortkiln cannot write to its cache in {self.options.cache_dir} ({error.strerror})"
            self.warn(f"{problem}, so the next session will compile again")

    def read_or_make(self, key: str, make: Callable[[], Archive]) -> tuple[Archive, bool]:
        """The entry, and whether it was found. Of several processes that miss it, one makes it and the others wait."""
        if (entry := self.read(key)) is None:
            with self._claim(key):
                checkpoint()
                if (entry := self.read(key)) is None:
                    self.write(key, entry := make())
                    return entry, False
        return entry, True

    def entries(self) -> dict[Path, os.stat_result]:
        return self._files(_ENTRY)

    def clear(self) -> None:
        for path in self.entries() | self._files(_LEFTOVER):
            path.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.options.cache_dir / f"{public_name(key)}.kiln"

    def _make_folder(self) -> None:
        self.options.cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextmanager
    def _claim(self, key: str) -> Iterator[None]:
        """Without the lock, the worst that happens is a second compilation."""
        from filelock import FileLock

        with ExitStack() as stack:
            if self.options.cache:
                path = self._path(key).with_suffix(".lock")
                with suppress(OSError, NotImplementedError):  # a timeout is an OSError too
                    self._make_folder()
                    lock = FileLock(path, timeout=self.options.compile_timeout, mode=0o600).acquire(
                        cancel_check=is_cancelled
                    )
                    stack.callback(_remove, path)
                    stack.enter_context(lock)
            yield

    def _files(self, pattern: re.Pattern[str]) -> dict[Path, os.stat_result]:
        found = {}
        with suppress(FileNotFoundError), os.scandir(self.options.cache_dir) as listing:
            for file in listing:
                if pattern.fullmatch(file.name):
                    with suppress(FileNotFoundError):  # another process has just removed it
                        found[Path(file.path)] = file.stat()
        return found

    def _evict(self) -> None:
        room = self.options.cache_limit
        for path, status in sorted(self.entries().items(), key=lambda item: -item[1].st_mtime_ns):
            # An entry that could never fit must not push the others out.
            room -= status.st_size if status.st_size <= self.options.cache_limit else 0
            if room < 0 or status.st_size > self.options.cache_limit:
                _remove(path)
        for path, status in self._files(_LEFTOVER).items():
            if time.time() - status.st_mtime > _ABANDONED_AFTER:
                _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _is_private(status: os.stat_result) -> bool:
    """Entries are machine code, so one that another user could have written is not run."""
    if os.name == "nt":  # The profile folder's access list does this.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
