"""Adds the executor's kernels to ONNX Runtime's own traces."""

from __future__ import annotations

import ast
import os
import re
import threading
from functools import cache
from urllib.parse import quote

from ortkiln.backends.cpu.profiler import KernelName, Recording
from ortkiln.native import Pointer, ffi, shim
from ortkiln.provider.api import check, ep_api, get

_MOST_BYTES = 2**25  # That is a million kernels, which is also ONNX Runtime's limit for its own events.
# Some releases of ONNX Runtime escape these in JSON and some do not, so they are written as in a URL.
_UNSAFE = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')


class ProfiledRuns:
    """The runs that one of ONNX Runtime's profilers has seen."""

    def __init__(self) -> None:
        self._runs: list[tuple[int, Recording]] = []
        self._bytes = 0

    def add(self, recording: Recording) -> None:
        """For the thread that has run it."""
        if recording.records and self._bytes < _MOST_BYTES:
            self._bytes += len(recording.records)
            self._runs.append((threading.get_native_id(), recording))

    def write(self, origin: int, container: Pointer) -> None:
        """`origin` is when the trace began, on the executor's clock."""
        category, process, describe = shim.OrtProfilingEventCategory_KERNEL, os.getpid(), cache(_describe)
        keys = [ffi.new("char[]", key) for key in (b"op_name", b"kind")]
        events = []
        try:
            for thread, recording in self._runs:
                for record in recording.decode():
                    name, *values = describe(record.name)
                    start, end = (record.start - origin) // 1000, (record.end - origin) // 1000
                    fields = category, process, thread, name, start, end - start, keys, values, len(keys)
                    events.append(get("void*", ep_api.CreateProfilingEvent, *fields))
            if events:  # All at once, since each call moves the earlier ones.
                check(ep_api.ProfilingEventsContainer_AddEvents(container, events, len(events)))
        finally:
            for event in events:
                ep_api.ReleaseProfilingEvent(event)


def _describe(name: KernelName) -> list[Pointer]:
    """The node's name, its operator and the kernel's kind."""
    operator, _, label = name.origin.partition(" node ")
    texts = ast.literal_eval(label) if label else name.kind, operator, name.kind
    safe = (_UNSAFE.sub(lambda found: quote(found[0], errors="surrogateescape"), text) for text in texts)
    return [ffi.new("char[]", text.encode()) for text in safe]
