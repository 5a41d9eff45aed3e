"""What a session has settled before its graph is planned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ortkiln.backends.interface import Backend
from ortkiln.backends.timeline import Timeline
from ortkiln.options import Options
from ortkiln.progress import Wait


@dataclass(frozen=True)
class Settings:
    options: Options
    driver: str
    backend: Backend
    threads: int
    allow_fallback: bool  # whether ONNX Runtime's CPU provider may run anything
    warn: Callable[[str], None]
    flushes_subnormals: bool = False  # whether the session asks ONNX Runtime to
    timeline: Timeline | None = None  # where programs record their runs, if they are profiled
    exports: bool = False  # whether the session writes a compiled model, which may be for another machine
    progress: Callable[[str], None] = lambda message: None
    wait: Wait | None = None  # if the user is to hear of long compilations
