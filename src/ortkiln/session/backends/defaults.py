"""The back ends that are tried when the caller names none."""

from __future__ import annotations


def default_backends() -> tuple[str, ...]:
    return ("iree-cpu", "cpu")
