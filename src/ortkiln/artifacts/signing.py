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

from ortkiln.artifacts.archive import Archive, OpenArchive, encode_index
from ortkiln.artifacts.files import write_atomically
from ortkiln.declarations import from_environment
from ortkiln.native import shim
from ortkiln.parsers import parse_path

KEY_VARIABLE = "ORTKILN_KEY_FILE"
_KEY_BYTES = shim.KILN_KEY_BYTES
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
    """Appends the signature as a buffer. It covers all but the contents of the buffers at `skipped`."""
    content, mac = archive.content | {"signature": {"skipped": sorted(skipped)}}, bytes(shim.KILN_DIGEST_BYTES)
    summary = hashlib.sha256(encode_index(Archive(content, [*archive.buffers, mac])))
    for at, buffer in enumerate(archive.buffers):
        if at not in skipped:
            summary.update(buffer)
    try:
        mac = hmac.digest(_read_or_make_key(find_key_file()), summary.digest(), "sha256")
    except OSError as error:
        _unsigned.add(summary.digest())
        warn(
            f"ortkiln cannot sign the compiled model ({error}), so other processes run its code only with "
            f"load_compiled=1. {KEY_VARIABLE} names another place for the key"
        )
    return Archive(content, [*archive.buffers, mac])


def verify(archive: OpenArchive) -> bool:
    """Whether this user signed it."""
    if (summary := archive.copy_signed()) is None:
        return False
    try:
        return summary in _unsigned or bool(shim.kiln_is_signed_with(archive.handle, _read_key(find_key_file())))
    except OSError:
        return False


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
