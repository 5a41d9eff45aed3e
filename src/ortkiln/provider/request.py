"""What a caller asks of the provider while one session is created, and the report that it gets back.

ONNX Runtime passes only strings to a provider, so a session entry carries a token that stands for the request.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ortkiln.backends.timeline import Timeline
from ortkiln.errors import Error
from ortkiln.graph.source import SourceGraph
from ortkiln.plans import Plan

if TYPE_CHECKING:
    import onnxruntime as ort

_ENTRY = "ortkiln.request"
_pending: dict[str, Request] = {}  # by token


@dataclass
class SessionReport:
    """As far as the creation of the session got."""

    plan: Plan = field(default_factory=Plan)
    graphs: list[SourceGraph] = field(default_factory=list)  # the main graph of each offer, if they were asked for
    error: Error | None = None  # what the provider raised, of which ONNX Runtime passes on only the text

    @contextmanager
    def recording_error(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.error = error
            raise


@dataclass(frozen=True)
class Request:
    progress: Callable[[str], None] = lambda message: None
    timeline: Timeline | None = None  # if given, the session is profiled
    driver: str | None = None  # if given, a compiled model is made for this driver, whose device may be absent
    only_graphs: bool = False  # whether to collect the offered graphs, and claim nothing
    archives: Mapping[str, memoryview] = field(default_factory=dict)  # taken out of EPContext nodes, by their `notes`
    report: SessionReport = field(default_factory=SessionReport)

    @contextmanager
    def attach(self, options: ort.SessionOptions) -> Iterator[SessionReport]:
        """Applies to the session that is made of `options` inside the block."""
        options.add_session_config_entry(_ENTRY, token := os.urandom(8).hex())
        _pending[token] = self
        try:
            yield self.report
        finally:
            del _pending[token]


def find_request(entries: Mapping[str, str]) -> Request:
    """That of a session with these entries. Most sessions have none, and get a default whose report nobody reads."""
    return _pending.get(entries.get(_ENTRY, "")) or Request()
