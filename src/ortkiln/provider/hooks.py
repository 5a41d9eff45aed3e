"""What the shim calls. The shim imports this module when ONNX Runtime loads it."""

from __future__ import annotations

import gc
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from ortkiln.errors import Error, RefusedRun
from ortkiln.native import Pointer, address_of, ffi, shim
from ortkiln.provider import devices, memory
from ortkiln.provider.api import api, decode, encode
from ortkiln.provider.interrupts import raise_in
from ortkiln.provider.registration import TAKEOVER_ENTRY, TAKEOVER_NAME

if TYPE_CHECKING:
    from ortkiln.provider.kernel import PartitionKernel
    from ortkiln.provider.provider import Provider
    from ortkiln.provider.traces import ProfiledRuns

_WORTH_COLLECTING = 2**26  # bytes

# All by the address of a struct in the shim. A provider owns its kernels.
_providers: dict[int, Provider] = {}
_homes: dict[int, memory.Home] = {}  # of each provider's tensors
_kernels: WeakValueDictionary[int, PartitionKernel] = WeakValueDictionary()
_traces: dict[int, ProfiledRuns] = {}


def list_factories(registration_name: Pointer, factories: Pointer, count: Pointer) -> None:
    found = devices.find_factories(decode(registration_name))[: count[0]]
    factories[0 : len(found)], count[0] = found, len(found)


def list_devices(factory: Pointer, name: Pointer, result: Pointer, count: Pointer) -> None:
    found = devices.create_devices(factory, decode(name), count[0])
    result[0 : len(found)], count[0] = found, len(found)


def create_provider(provider: int, name: Pointer, hardware: Pointer, session_options: Pointer, logger: Pointer) -> None:
    # These import the planner, which a process that only registers the provider does not need.
    from ortkiln.provider.contexts import Contexts
    from ortkiln.provider.provider import Provider
    from ortkiln.provider.request import find_request
    from ortkiln.provider.settings import read_entries, read_settings

    entries = read_entries(session_options, decode(name))
    request = find_request(entries)
    with request.report.recording_error():
        settings = read_settings(devices.read_device(hardware), entries, request, logger)
    _providers[provider] = Provider(decode(name), settings, Contexts(entries, request.archives), request)
    _homes[provider] = memory.find_home(settings)
    # A device policy may pick the takeover's device for a session that no trial has judged.
    _providers[provider].is_idle = decode(name) == TAKEOVER_NAME and TAKEOVER_ENTRY not in entries


def claim(provider: int, graph: Pointer, support: Pointer, layout_asked: bool) -> None:
    _providers[provider].claim(graph, support, layout_asked)


def compile(provider: int, graph: Pointer, fused_node: Pointer, result: Pointer) -> None:
    with _providers[provider].report.recording_error():
        kernel = _providers[provider].compile(graph, fused_node)
    result[0] = kernel.create_node(provider)
    _kernels[address_of(result[0])] = kernel


def export_contexts(provider: int, graph: Pointer, fused_nodes: Pointer, count: int, contexts: Pointer) -> None:
    with _providers[provider].report.recording_error():
        nodes = _providers[provider].export(graph, ffi.unpack(fused_nodes, count))
    for index, node in enumerate(nodes):
        contexts[index] = node


def describe_code(provider: int, text: Pointer) -> None:
    text[0] = _providers[provider].compatibility or text[0]


def judge_code(hardware: Pointer, text: Pointer, verdict: Pointer) -> None:
    from ortkiln.provider.compatibility import judge_compatibility

    verdict[0] = judge_compatibility(decode(text), devices.read_device(hardware))


def finish(provider: int) -> None:
    _providers[provider].finish()


def compute(kernel: int, call: Pointer) -> None:
    _kernels[kernel].compute(call)


def handle_signals(is_deaf: Pointer) -> None:
    """A long loop calls this only so that Python can run its signal handlers."""
    is_deaf[0] = threading.current_thread() is not threading.main_thread()


def report_profile(profiler: int, program: int, start: int, end: int, records: Pointer, words: int) -> None:
    from ortkiln.backends.cpu.executor import find_program
    from ortkiln.provider.traces import ProfiledRuns

    recording = find_program(program).record(start, end, ffi.buffer(records, 8 * words)[:] if words else b"")
    if profiler:
        _traces.setdefault(profiler, ProfiledRuns()).add(recording)


def end_trace(profiler: int, origin: int, events: Pointer) -> None:
    if (trace := _traces.pop(profiler, None)) and events:
        trace.write(origin, events)


def release_provider(provider: int) -> None:
    if provider in _providers:
        _providers[provider].close()
    weight_bytes = _providers.pop(provider).weight_bytes if provider in _providers else 0
    if weight_bytes >= _WORTH_COLLECTING:  # Traced graphs are cycles, and hold their weights until a full collection.
        gc.collect()
    _homes.pop(provider, None)


def find_allocator(provider: int, memory_info: Pointer, result: Pointer) -> None:
    # With `device_id`, a session's tensors live on another GPU than the one that ONNX Runtime knows it by.
    result[0] = memory.find_allocator(memory_info, _homes[provider] if provider else devices.home_of(memory_info))


def allocate(allocator: int, size: int, address: Pointer) -> None:
    address[0] = address[0] or memory.allocate(allocator, size)


def _to_status(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> Pointer:
    if not isinstance(error, Exception):  # Ctrl-C, or a signal handler that exits
        if caller := sys._getframe().f_back:
            raise_in(caller, error)
        return None  # The callback then returns its preset result.
    if isinstance(error, Error):
        message = f"ortkiln: {error}"
    else:
        message = "ortkiln failed unexpectedly:\n" + "".join(traceback.format_exception(kind, error, trace))
    return api.CreateStatus(error.status if isinstance(error, RefusedRun) else shim.ORT_FAIL, encode(message))


def _install(hook: Callable[..., None]) -> Pointer:
    def run(*arguments: Any) -> Pointer:
        hook(*arguments)
        return ffi.NULL

    # Unlike a `try` in the hook, `onerror` also sees an interrupt that fires before the hook's first line.
    signature = ffi.typeof(getattr(shim.kiln_hooks, hook.__name__))
    callback = ffi.callback(signature, run, error=ffi.cast("void*", shim.KILN_INTERRUPTED), onerror=_to_status)
    setattr(shim.kiln_hooks, hook.__name__, callback)
    return callback


_HOOKS: list[Callable[..., None]] = [
    list_factories,
    list_devices,
    create_provider,
    claim,
    compile,
    export_contexts,
    describe_code,
    judge_code,
    finish,
    compute,
    handle_signals,
    report_profile,
    end_trace,
    release_provider,
    find_allocator,
    allocate,
    memory.release,
    memory.copy,
]
_callbacks = [_install(hook) for hook in _HOOKS]  # The shim's pointers do not keep these alive.
