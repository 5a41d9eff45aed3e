"""Signs archives with the user's private key, so that stored code runs only for the user whose ortkiln wrote it.

docs/reference/format.md specifies the signature.
"""

from __future__ import annotations

import hashlib
import hmac
import os
import secrets
import stat
from collections.abc import Callable, Set
from contextlib import suppress
from pathlib import Path

from ortkiln.artifacts.archive import Archive, encode_index
from ortkiln.artifacts.files import write_atomically
from ortkiln.declarations import from_environment
from ortkiln.pages import release_pages
from ortkiln.parsers import parse_path

KEY_VARIABLE = "ORTKILN_KEY_FILE"
_KEY_BYTES = 32
_LOCK_TIMEOUT = 30  # seconds
# The digests of archives that this process wrote without a key. It must be able to run them, if only to check them.
_unsigned: set[bytes] = set()


def find_key_file() -> Path:
    """It is not in the cache, which may be deleted."""
    if path := from_environment([KEY_VARIABLE], parse_path):
        return path
    from platformdirs import user_state_path

    # Without a home, the path would be relative, and whatever was unpacked in the working folder could supply a key.
    with suppress(RuntimeError):
        if (folder := user_state_path("ortkiln")).is_absolute():
            return folder / "signing.key"
    raise FileNotFoundError("this user has no home folder")


def sign(archive: Archive, skipped: Set[int], warn: Callable[[str], None]) -> Archive:
    """Adds the key `signature` to its content. That covers all but the contents of the buffers at `skipped`."""
    signature: dict[str, object] = {"skipped": sorted(skipped)}
    summary = _summarize(archive, skipped)
    try:
        signature["mac"] = _mac(_read_or_make_key(find_key_file()), summary)
    except OSError as error:
        _unsigned.add(summary)
        warn(
            f"ortkiln cannot sign the compiled model ({error}), so other processes run its code only with "
            f"load_compiled=1. {KEY_VARIABLE} names another place for the key"
        )
    return Archive(archive.content | {"signature": signature}, archive.buffers)


def verify(archive: Archive) -> Archive | None:
    """The archive, if this user signed it. What is signed is copied first, since a mapped file can change later."""
    match archive.content:
        case {"signature": {"skipped": list(positions)} as signature} if all(type(at) is int for at in positions):
            skipped = set(positions)
        case _:
            return None
    buffers = [buffer if at in skipped else bytes(buffer) for at, buffer in enumerate(archive.buffers)]
    release_pages(archive.buffers)
    summary = _summarize(copy := Archive(archive.content, buffers), skipped)
    if summary in _unsigned:
        return copy
    try:
        expected = _mac(_read_key(find_key_file()), summary)
    except OSError:
        return None
    mac = signature.get("mac")
    return copy if isinstance(mac, str) and mac.isascii() and hmac.compare_digest(mac, expected) else None


def _summarize(archive: Archive, skipped: Set[int]) -> bytes:
    """The index holds every buffer's length, so no bytes can move from one buffer to the next."""
    content = archive.content | {"signature": {"skipped": sorted(skipped)}}
    state = hashlib.sha256(encode_index(Archive(content, archive.buffers)))
    for at, buffer in enumerate(archive.buffers):
        if at not in skipped:
            state.update(buffer)
    return state.digest()


def _mac(key: bytes, summary: bytes) -> str:
    return hmac.digest(key, summary, "sha256").hex()


def _read_key(path: Path) -> bytes:
    with path.open("rb") as file:
        status, key = os.fstat(file.fileno()), file.read(_KEY_BYTES + 1)
    # On Windows, the profile folder's access list keeps it private.
    if os.name != "nt" and (status.st_uid != os.geteuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)):
        raise PermissionError(f"the key {path} is not private to this user")
    if len(key) != _KEY_BYTES:
        raise OSError(f"{path} is no key of {_KEY_BYTES} bytes")
    return key


def _read_or_make_key(path: Path) -> bytes:
    """Of several processes that find no key, one makes it. A key is never replaced."""
    if not os.path.lexists(path):
        from filelock import FileLock

        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(f"{path}.lock", timeout=_LOCK_TIMEOUT, mode=0o600):
            if not os.path.lexists(path):
                write_atomically(path, [secrets.token_bytes(_KEY_BYTES)], mode=0o600)
    return _read_key(path)
