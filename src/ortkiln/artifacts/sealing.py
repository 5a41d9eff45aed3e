"""Encrypts cache entries under their keys.

An entry holds whatever was worked out from a model's weights while it was planned: folded, padded or repacked copies,
and literals in code. Its key follows from the same values and is stored nowhere, so an entry tells nothing about them
to someone who lacks the model.
"""

from __future__ import annotations

import hashlib
import secrets

import numpy as np

from ortkiln.artifacts.archive import Archive, pack, unpack
from ortkiln.errors import ArtifactError

_BLOCK = 2**22  # bytes of the key stream that are made at a time


def public_name(key: str) -> str:
    """Names an entry without giving its key away."""
    return hashlib.sha256(key.encode()).hexdigest()


def seal(entry: Archive, key: str) -> Archive:
    nonce = secrets.token_hex(16)
    return Archive(nonce, [_apply_stream(bytearray().join(pack(entry)), key, nonce)])


def unseal(sealed: Archive, key: str) -> Archive:
    """Raises `ArtifactError` unless it was sealed under this key."""
    if not isinstance(sealed.content, str) or len(sealed.buffers) != 1:
        raise ArtifactError("it is no entry of the cache")
    return unpack(_apply_stream(bytearray(sealed.buffers[0]), key, sealed.content))


def _apply_stream(data: bytearray, key: str, nonce: str) -> memoryview:
    """SHAKE128 as a stream cipher, which is its own inverse."""
    array = np.frombuffer(data, np.uint8)
    for start in range(0, len(array), _BLOCK):
        block = array[start : start + _BLOCK]
        block ^= np.frombuffer(hashlib.shake_128(ascii((key, nonce, start)).encode()).digest(len(block)), np.uint8)
    return memoryview(data).toreadonly()
