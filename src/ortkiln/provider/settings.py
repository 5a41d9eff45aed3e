"""Turns a session's configuration into the planner's settings."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from ortkiln.backends.selection import open_backend
from ortkiln.options import MAX_THREADS, parse_options
from ortkiln.planner.report import current_observer
from ortkiln.planner.settings import Settings
from ortkiln.provider.api import Pointer, api, get, log_warning, read_pairs
from ortkiln.provider.cores import usable_cores

# ONNX Runtime stores provider options as session entries under this prefix.
_PREFIX = "ep.iree."


def read_settings(driver: str, entries: Mapping[str, str], logger: Pointer) -> Settings:
    options = parse_options({key[len(_PREFIX) :]: entries[key] for key in entries if key.lower().startswith(_PREFIX)})
    threads = options.threads or min(_intra_op_threads(entries) or usable_cores(), MAX_THREADS)
    warn = partial(log_warning, logger)
    observer = current_observer()
    exports = entries.get("ep.context_enable") == "1"
    if exports and observer and observer.driver:
        driver = observer.driver
    return Settings(
        options=options,
        driver=driver,
        backend=open_backend(driver, options, threads, warn),
        threads=threads,
        allow_fallback=entries.get("session.disable_cpu_ep_fallback") != "1",
        warn=warn,
        timeline=observer.timeline if observer else None,
        exports=exports,
    )


def read_entries(session_options: Pointer) -> dict[str, str]:
    pairs = get("void*", api.GetSessionOptionsConfigEntries, session_options)
    try:
        return read_pairs(pairs)
    finally:
        api.ReleaseKeyValuePairs(pairs)


def _intra_op_threads(entries: Mapping[str, str]) -> int:
    # The C API has no getter for `SessionOptions.intra_op_num_threads`; only its form as an entry can be read.
    text = entries.get("session.intra_op_num_threads", "")
    return int(text) if text.isdecimal() else 0
