"""Turns a session's configuration into the planner's settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from ortkiln.backends.gpu.discovery import find_gpu
from ortkiln.backends.selection import open_backend
from ortkiln.cores import usable_cores
from ortkiln.errors import OptionError
from ortkiln.native import Pointer
from ortkiln.options import MAX_THREADS, parse_options
from ortkiln.progress import Wait
from ortkiln.provider.api import api, get, log_warning, read_pairs
from ortkiln.provider.ranking import OfferedDevice
from ortkiln.provider.registration import is_mlx
from ortkiln.provider.request import Request
from ortkiln.variants.settings import Settings

# ONNX Runtime stores provider options as session entries under this prefix.
OPTION_PREFIX = "ep.iree."


def read_settings(device: OfferedDevice, entries: Mapping[str, str], request: Request, logger: Pointer) -> Settings:
    options = parse_options(
        {key[len(OPTION_PREFIX) :]: entries[key] for key in entries if key.lower().startswith(OPTION_PREFIX)}
    )
    threads = 1 if device.driver == "local-sync" else options.threads or _default_threads(entries)
    warn = cache(partial(log_warning, logger))  # Each message is given once.
    exports = entries.get("ep.context_enable") == "1"
    flushes = entries.get("session.set_denormal_as_zero") == "1"
    driver = device.driver
    if device.gpu:
        options = replace(options, device_id=device.gpu.index) if options.device_id is None else options
        find_gpu(driver, options.device_id or 0)
    elif exports and request.driver:
        driver = request.driver
    elif options.device_id:
        raise OptionError(f"option 'device_id' is {options.device_id}, but the driver {driver!r} has only the device 0")
    return Settings(
        options=options,
        driver=driver,
        # A compiled model's code also serves sessions that do not ask for flushing.
        backend=open_backend(driver, options, threads, warn, flush_subnormals=flushes and not exports),
        threads=threads,
        allow_fallback=entries.get("session.disable_cpu_ep_fallback") != "1",
        warn=warn,
        flushes_subnormals=flushes,
        timeline=request.timeline,
        exports=exports,
        progress=request.progress,
        wait=Wait(warn) if options.progress else None,
    )


def read_entries(session_options: Pointer, name: str) -> dict[str, str]:
    """A session's entries, with the options that the user gave the provider `name` under the prefix of IREE's."""
    pairs = get("void*", api.GetSessionOptionsConfigEntries, session_options)
    try:
        entries = read_pairs(pairs)
    finally:
        api.ReleaseKeyValuePairs(pairs)
    prefix = f"ep.{name.lower()}."
    own = {OPTION_PREFIX + key[len(prefix) :]: entries[key] for key in entries if key.lower().startswith(prefix)}
    if is_mlx(name):
        entries = {key: value for key, value in entries.items() if not key.lower().startswith(OPTION_PREFIX)}
    return entries | own


def _default_threads(entries: Mapping[str, str]) -> int:
    """Our share of ONNX Runtime's pool, whose size we are not told, and which by default ignores CPU quotas."""
    text = entries.get("session.intra_op_num_threads", "")
    # One for each worker. They may lie outside the caller's own mask, from which the usable cores are counted.
    affinities = entries.get("session.intra_op_thread_affinities")
    pinned = affinities.count(";") + 2 if affinities else 0
    return min((int(text) if text.isdecimal() else 0) or pinned or usable_cores(), MAX_THREADS)
