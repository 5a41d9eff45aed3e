"""Stands in for the native session inside an InferenceSession, so that the engine can change between two runs."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

from ortkiln.auto.bindings import may_overwrite_inputs, read_feeds
from ortkiln.auto.cases import Case
from ortkiln.auto.recipes import Recipe
from ortkiln.errors import BackendUnavailable
from ortkiln.forks import ProcessBound, ProcessLock

_RUNS = ("run", "run_async", "run_with_iobinding", "run_with_ort_values", "run_with_ortvaluevector")
# An InferenceSession keeps these under the same names with an underscore. Each keeps its native session alive.
_DESCRIPTIONS = (
    *("inputs_meta", "outputs_meta", "overridable_initializers", "model_meta"),
    *("input_meminfos", "output_meminfos", "input_epdevices"),
)


class NativeSession(ProcessBound):
    def __init__(self, session: Any, is_ours: bool) -> None:
        super().__init__()
        self.session, self.is_ours = session._sess, is_ours
        self._model = session._model_bytes  # which ONNX Runtime may read in place


class Switch:
    """A run that has begun keeps its native session, and the last one to end frees it."""

    can_move = True

    def __init__(self, owner: Any, case: Case, recipe: Recipe, native: NativeSession) -> None:
        self.recipe, self.bindings = recipe, weakref.WeakSet[Any]()
        self._owner, self._case, self._lock = weakref.ref(owner), case, ProcessLock()
        self._standby: NativeSession | None = None  # of the CPU provider, since a run failed on ours
        # A session that is freed waits for its pool, whose threads may be waiting to call Python back.
        self._used_asynchronously: set[NativeSession] = set()
        owner._sess = self
        self._point_to(native)

    @property
    def is_ours(self) -> bool:
        return self.native.is_ours

    def run(self, names: Any, feeds: Any, options: Any = None) -> Any:
        return self._serve("run", feeds, names, feeds, options)

    def run_with_ort_values(self, feeds: Any, names: Any, options: Any = None) -> Any:
        return self._serve("run_with_ort_values", feeds, feeds, names, options)

    def run_with_iobinding(self, binding: Any, options: Any = None) -> Any:
        """A binding only lists values, so it serves either session."""
        return self._serve("run_with_iobinding", binding, binding, options)

    def run_with_ortvaluevector(self, options: Any, names: Any, values: Any, *outputs: Any) -> Any:
        return self._serve(
            "run_with_ortvaluevector", zip(names, values, strict=False), options, names, values, *outputs
        )

    def run_async(self, names: Any, feeds: Any, callback: Callable[..., None], data: Any, options: Any = None) -> None:
        case, native = self._case, self.native
        self._used_asynchronously.add(native)
        look = case.look(self, lambda: read_feeds(feeds)) if case.count_run() else None
        switch, is_ours, start = weakref.ref(self), native.is_ours, perf_counter()

        def finish(results: Any, data: Any, error: str) -> None:
            case.seconds += perf_counter() - start
            if error and is_ours and _may_be_our_fault(error) and (alive := switch()):
                with suppress(Exception):
                    results, error = alive._repeat("run", (names, feeds, options)), ""
                del alive
            callback(results, data, error)

        native.session.run_async(names, feeds, finish, data, options)
        if look:
            case.learn(self, look)

    def move(self, to_ours: bool) -> None:
        if self._holds_place():
            self._point_to(NativeSession(self._case.open(self.recipe, True), True) if to_ours else self._open_standby())
            self._standby = None

    def step_aside(self) -> None:
        """The instance's attributes hide the methods above, so a run costs what it did without us."""
        vars(self).update({name: getattr(self.native.session, name) for name in _RUNS})

    def leave(self) -> None:
        if self.is_ours:
            self.move(False)
        self.step_aside()
        if owner := self._holds_place():
            owner._sess, owner._ortkiln_retired = self.native.session, self._used_asynchronously
            for binding in self.bindings:
                binding._session = owner._sess

    def __reduce__(self) -> Any:
        """Refuses, as the native session does."""
        raise TypeError(f"cannot pickle {type(self.native.session).__name__!r} object")

    def _serve(self, method: str, feeds: Any, *arguments: Any) -> Any:
        case, native = self._case, self.native
        look = case.look(self, lambda: read_feeds(feeds)) if case.count_run() else None
        start = perf_counter()
        try:
            result = getattr(native.session, method)(*arguments)
        except Exception as error:
            if not native.is_ours or not _may_be_our_fault(str(error)):
                raise
            failure = error
        else:
            case.seconds += perf_counter() - start
            if look:
                del native  # With `wait`, the move happens now.
                case.learn(self, look)
            return result
        if not self._can_repeat(feeds):
            raise failure
        return self._repeat(method, arguments)

    def _can_repeat(self, feeds: Any) -> bool:
        with self._case.guard():
            if may_overwrite_inputs(feeds):
                raise BackendUnavailable("a run failed on ortkiln, and may have overwritten its own inputs")
            self._open_standby()
            return True
        return False

    def _repeat(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """On the CPU provider. If that fails too, the inputs are at fault, and the program gets its error."""
        standby = self._open_standby()
        result = getattr(standby.session, method)(*arguments)
        self._point_to(standby)
        self._case.fail("a run failed on ortkiln", remember=True)
        return result

    def _open_standby(self) -> NativeSession:
        with self._lock:
            if not self.is_ours:
                return self.native
            standby = self._standby = self._standby or NativeSession(self._case.open(self.recipe, False), False)
            return standby

    def _point_to(self, native: NativeSession) -> None:
        names = (name for name in dir(native.session) if not name.startswith("_") and name not in _RUNS)
        vars(self).update({name: getattr(native.session, name) for name in names}, native=native)
        self.native: NativeSession
        if owner := self._holds_place():
            vars(owner).update({f"_{name}": vars(self)[name] for name in _DESCRIPTIONS})

    def _holds_place(self) -> Any:
        """The InferenceSession, unless it is gone or `set_providers` has given it another switch."""
        owner = self._owner()
        return owner if owner is not None and owner._sess is self else None


def _may_be_our_fault(error: str) -> bool:
    """ONNX Runtime words the failure of a node so. It refuses wrong names, types and shapes before any node runs."""
    return "Non-zero status code" in error and "terminate flag" not in error
