"""Lists of targets, for a compiled model that serves several kinds of machine."""

from __future__ import annotations

import re

from ortkiln.targets import TARGETS, Target, find_target

# The servers and laptops of the last ten years.
_FLEET = ("x86-64-v4-vnni", "x86-64-v4", "x86-64-v3-vnni", "x86-64-v3", "aarch64-dot")


def split_list(text: str) -> list[str]:
    """Commas or spaces separate the names. There is always one, if need be empty."""
    return [name for name in re.split(r"[,\s]+", text.lower()) if name] or [""]


def find_targets(text: str) -> list[Target]:
    """Those that a value of `target_cpu` names, with the best of each architecture first."""
    names = (each for name in split_list(text) for each in (_FLEET if name == "fleet" else [name]))
    ranks = {target.name: rank for rank, target in enumerate(TARGETS)}
    return sorted(set(map(find_target, names)), key=lambda target: ranks.get(target.name, 0))
