"""Turns a session's configuration into the planner's settings."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from ortkiln.errors import OptionError
from ortkiln.options import MAX_THREADS, parse_options
from ortkiln.planner.plan import Settings
from ortkiln.planner.report import current_observer
from ortkiln.provider.api import Pointer, api, get, log_warning, read_pairs
from ortkiln.provider.cores import usable_cores
from ortkiln.targets import Dot, find_target

# ONNX Runtime stores provider options as session entries under this prefix.
_PREFIX = "ep.iree."


def read_settings(driver: str, session_options: Pointer, logger: Pointer) -> Settings:
    entries = _read_entries(session_options)
    if entries.get("ep.context_enable") == "1":
        raise OptionError("ortkiln cannot write EPContext models; unset 'ep.context_enable' and rely on its disk cache")
    options = parse_options({key[len(_PREFIX) :]: entries[key] for key in entries if key.lower().startswith(_PREFIX)})
    isa = find_target(options.target_cpu).isa
    if options.precision == "bf16" and not (isa and Dot.BFLOAT16 in isa.dots):
        log_warning(logger, "ortkiln finds no bf16 instructions in this processor, so precision stays exact")
    observer = current_observer()
    return Settings(
        options=options,
        driver=driver,
        threads=options.threads or min(_intra_op_threads(entries) or usable_cores(), MAX_THREADS),
        allow_fallback=entries.get("session.disable_cpu_ep_fallback") != "1",
        warn=partial(log_warning, logger),
        timeline=observer.timeline if observer else None,
    )


def _read_entries(session_options: Pointer) -> dict[str, str]:
    pairs = get("void*", api.GetSessionOptionsConfigEntries, session_options)
    try:
        return read_pairs(pairs)
    finally:
        api.ReleaseKeyValuePairs(pairs)


def _intra_op_threads(entries: Mapping[str, str]) -> int:
    # The C API has no getter for `SessionOptions.intra_op_num_threads`; only its form as an entry can be read.
    text = entries.get("session.intra_op_num_threads", "")
    return int(text) if text.isdecimal() else 0
