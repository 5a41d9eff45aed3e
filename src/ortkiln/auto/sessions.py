"""Patches ONNX Runtime's Python API, so that each new session on the CPU provider gets a switch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import onnxruntime as ort

from ortkiln.auto.bindings import RecordingBinding, SessionIOBinding
from ortkiln.auto.cases import Case, describe
from ortkiln.auto.docket import Docket
from ortkiln.auto.patches import MethodCall, record_calls, wrap
from ortkiln.auto.recipes import CPU, SessionRecipe
from ortkiln.auto.sources import name_of
from ortkiln.auto.switch import NativeSession, Switch
from ortkiln.errors import BackendUnavailable
from ortkiln.provider.registration import TAKEOVER_NAME

_IDLE = ("AzureExecutionProvider", "ortkiln.memory")  # They take no node of an ordinary model.
_bound_sessions = WeakKeyDictionary[Any, NativeSession]()  # A native binding points into the session that made it.


def patch(docket: Docket, undo: ExitStack) -> None:
    changing = [name for name in vars(ort.SessionOptions) if name.startswith(("add_", "set_", "register_"))]
    histories = record_calls(undo, ort.SessionOptions, changing)
    # Both the constructor and `set_providers` call this.
    wrap(undo, ort.InferenceSession, "_create_inference_session", partial(_create_session, docket, histories))
    wrap(undo, ort.IOBinding, "__init__", _create_binding)
    wrap(undo, SessionIOBinding, "__init__", _create_native_binding)
    wrap(undo, ort, "get_available_providers", lambda original: _without_ours(original()))
    wrap(undo, ort, "set_seed", partial(_set_seed, docket))


def _create_session(
    docket: Docket,
    histories: WeakKeyDictionary[Any, list[MethodCall]],
    create: Callable[..., None],
    session: Any,
    providers: Any,
    provider_options: Any,
    disabled_optimizers: Any = None,
) -> None:
    as_usual = partial(create, session, providers, provider_options, disabled_optimizers)
    if _is_called_by_ortkiln(sys._getframe(2)):  # It means the CPU provider when it says so.
        return as_usual()
    model, settings = session._model_path or session._model_bytes, session._sess_options
    case, reason = None, ""
    try:
        if (history := [] if settings is None else histories.get(settings)) is None:
            raise BackendUnavailable("its SessionOptions were made before ortkiln.enable(), and cannot be copied")
        if session._read_config_from_model:
            raise BackendUnavailable("it reads its options from the model")
        recipe = SessionRecipe.read(model, settings or ort.SessionOptions(), history, disabled_optimizers)
        case = docket.find_case(recipe)
    except Exception as error:  # If the program is at fault, ONNX Runtime will say so.
        reason = describe(error)

    if not (case and _start_on_ours(session, case, recipe, providers)):
        as_usual()
        session._providers = _without_ours(session._providers)  # A device policy may have picked it.
        session._provider_options.pop(TAKEOVER_NAME, None)
        if (first := _first_at_work(session._providers)) != CPU:
            docket.leave_alone(name_of(model), f"it runs on {first}")
        elif not case:
            docket.leave_alone(name_of(model), reason)
        else:
            case.admit(None if case.is_over else Switch(session, case, recipe, NativeSession(session, False)))
    if history is not None:  # for a program that opens another session with `get_session_options()`
        histories[session._sess_options] = list(history)
    return None


def _start_on_ours(session: Any, case: Case, recipe: SessionRecipe, providers: Any) -> bool:
    """Fills in the InferenceSession as the CPU provider's would be, since programs choose devices by its answers."""
    with case.guard():
        asked = [each[0] if isinstance(each, tuple) else each for each in providers or ()]
        names = list(dict.fromkeys([*(name for name in asked if name in ort.get_available_providers()), CPU]))
        if _first_at_work(names) == CPU and not recipe.properties["optimized_model_filepath"] and case.starts_on_ours:
            switch = Switch(session, case, recipe, NativeSession(case.open(recipe, True), True))
            session._sess_options, session._profiling_start_time_ns = recipe.settings(), 0
            session._providers, session._fallback_providers = names, [CPU]
            session._provider_options = {name: {} for name in names}
            case.admit(switch)
            return True
    return False


def _first_at_work(providers: list[str]) -> str:
    return next(name for name in providers if name not in _IDLE)


def _is_called_by_ortkiln(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__", "").startswith("onnxruntime.capi."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("ortkiln.")


def _create_binding(create: Callable[..., None], binding: Any, session: Any) -> None:
    create(binding, session)
    if isinstance(switch := session._sess, Switch):
        switch.bindings.add(binding)
        if "run" not in vars(switch):  # It has not stepped aside.
            binding._iobinding = RecordingBinding(switch)


def _create_native_binding(create: Callable[..., None], binding: Any, session: Any) -> None:
    if isinstance(session, Switch):
        native = _bound_sessions[binding] = session.native
        session = native.session
    create(binding, session)


def _set_seed(docket: Docket, original: Callable[[int], None], seed: int) -> None:
    original(seed)
    docket.is_seeded = True


def _without_ours(providers: list[str]) -> list[str]:
    return [name for name in providers if name != TAKEOVER_NAME]
