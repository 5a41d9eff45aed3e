"""Turns the takeover on and off."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

from ortkiln.auto.cases import describe
from ortkiln.auto.docket import Docket
from ortkiln.auto.environment import VARIABLE
from ortkiln.auto.policy import Policy
from ortkiln.auto.reports import Report
from ortkiln.auto.startup.ortkiln_import_hook import AfterImport
from ortkiln.forks import ProcessLock

_PATCHERS = {"onnxruntime": "ortkiln.auto.sessions", "onnxruntime_genai": "ortkiln.auto.genai"}
_lock = ProcessLock()
_docket: Docket | None = None
_undo = ExitStack()
_was_asked = False


def enable(*, wait: bool = False, capture: str | os.PathLike[str] | None = None, **options: object) -> None:
    """Moves this process's later CPU sessions to ortkiln, each once a trial shows that it is right and faster there.

    With `wait`, a run waits for its trial. `capture` is a folder for the first inputs. The rest are provider options.
    """
    _enable(Policy.parse(options, wait, capture, _exec_settings().get("reports")))


def disable() -> None:
    """Undoes `enable`. Sessions that have moved go back to the CPU provider."""
    global _was_asked
    with _lock:
        _was_asked = True
        _undo.close()
        if _docket:
            _docket.close()


def report() -> Report:
    """For each model since `enable`: who runs it, why, the speedup and the error."""
    return _docket.report() if _docket else Report()


def enable_for_exec() -> None:
    """The program's own `enable` or `disable` wins."""
    if not _was_asked and (settings := _exec_settings()):
        _enable(Policy.parse(**settings))


def _exec_settings() -> Any:
    return json.loads(os.environ.get(VARIABLE) or "{}")


def _enable(policy: Policy) -> None:
    global _docket, _was_asked
    with _lock:
        _was_asked = True
        if _docket and _docket.is_open:
            _docket.policy = policy
            return
        docket = _docket = Docket(policy)
    # Outside the lock, for which an import in another thread may be waiting.
    for library in _PATCHERS:
        _undo.callback(AfterImport(library, partial(_patch, library, docket)).cancel)


def _patch(library: str, docket: Docket) -> None:
    """Wholly or not at all."""
    try:
        with ExitStack() as undo:
            import_module(_PATCHERS[library]).patch(docket, undo)
            _undo.enter_context(undo.pop_all())
    except Exception as error:
        docket.leave_alone(f"any model of {library}", describe(error))
