"""The record of what an output was made from."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ortkiln.artifacts.files import write_atomically
from ortkiln.build.contents import text_digest
from ortkiln.build.steps import STATE, folded


@dataclass(frozen=True)
class Stamp:
    key: str = ""  # a digest of the action, its arguments and the contents of its inputs
    side_inputs: list[tuple[int, str, str | None]] = field(default_factory=list)
    written: dict[str, str | None] = field(default_factory=dict)  # by the last success, beside the output
    refusal: str | None = None


def stamp_path(root: Path, name: str) -> Path:
    return root / STATE / "stamps" / f"{text_digest(folded(name))}.json"


def read_stamp(root: Path, name: str) -> Stamp:
    """An empty one if it is missing or damaged."""
    try:
        return Stamp(**json.loads(stamp_path(root, name).read_bytes()))
    except (OSError, ValueError, TypeError):
        return Stamp()


def write_stamp(root: Path, name: str, stamp: Stamp) -> None:
    write_atomically(stamp_path(root, name), [json.dumps(asdict(stamp)).encode()])
