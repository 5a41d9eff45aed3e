"""Decides who runs each model: watches its inputs, has them tried, and moves its sessions."""

from __future__ import annotations

import ctypes
import os
import pickle
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from ortkiln.auto.recipes import Recipe
from ortkiln.auto.reports import OURS, THEIRS, ModelReport
from ortkiln.auto.samples import MemoryLog, size_class
from ortkiln.auto.verdicts import SEEDED, Ledger, Usage
from ortkiln.errors import BackendUnavailable, Error

if TYPE_CHECKING:
    from ortkiln.auto.docket import Docket

_FIRST_LOOKS = 16  # runs, after which looks at the inputs get ever rarer
_SAMPLES_OF_A_SIZE = 2
_MOST_SAMPLES, _MOST_BYTES = 12, 2**29  # that wait for a trial
_MOST_TRIALS = 8  # that one process has waiting
_PATIENCE = 10  # A session moves to ours once it is this many times as old as the move takes.


class Seat(Protocol):
    """One of the program's sessions."""

    recipe: Recipe
    can_move: bool

    @property
    def is_ours(self) -> bool: ...

    def move(self, to_ours: bool) -> None: ...

    def step_aside(self) -> None:
        """Stops watching a session that stays with the CPU provider."""

    def leave(self) -> None:
        """Gives the program its plain session back."""


class Look(NamedTuple):
    size: str = ""
    record: bytes | None = None  # a copy of the inputs, if a trial needs them
    obstacle: str | None = None  # why they cannot be had


class Case:
    """All sessions of one model with the same options. Nothing here raises into the program."""

    def __init__(self, docket: Docket, name: str, ledger: Ledger) -> None:
        self.policy, self.ledger, self.verdict = docket.policy, ledger, ledger.read()
        self.seconds = 0.0  # in runs, as the seats add them up
        self._docket, self._name = docket, name
        self._usage = None if self.verdict.problem else ledger.read_usage()
        self._seats = WeakKeyDictionary[Seat, float]()  # with the times of their birth
        self._sessions = 0  # that were ever opened
        self._sizes: set[str] = set()  # that this process has seen
        self._tried = {size for size, lap in self.verdict.laps.items() if lap.is_final}
        self._failure: str | None = None  # which holds only for this process
        self._engine, self._is_movable, self._captured = THEIRS, True, set[str]()
        self.forget_trial()

    def forget_trial(self) -> None:
        """Also after a fork, as the log and the thread are the parent's."""
        self._lock, self._news, self._idle = threading.RLock(), threading.Event(), threading.Event()
        self._idle.set()
        self._log: MemoryLog | None = None
        self._logged = Counter[str]()  # samples of each size class
        self._sent: set[str] = set()  # the classes that were there when our own trial started
        self._runs, self._next_look = 0, 1

    @property
    def has_sessions(self) -> bool:
        return self._sessions > 0

    @property
    def is_in_trial(self) -> bool:
        return self._log is not None

    @property
    def is_over(self) -> bool:
        """Whether the CPU provider keeps the model, and no run needs watching any more."""
        if self._failure or not self._docket.is_open:
            return True
        if self.policy.capture and self._runs < _FIRST_LOOKS:
            return False
        has_lost = self._runs >= _FIRST_LOOKS and self._sizes <= self._tried and self.verdict.objection(self._sizes)
        return bool(self._problem or (has_lost and not self.is_in_trial))

    @property
    def _problem(self) -> str | None:
        return self.verdict.problem or (SEEDED if self.verdict.is_random and self._docket.is_seeded else None)

    @property
    def starts_on_ours(self) -> bool:
        """Whether we won, and this program runs the model enough to repay our longer start."""
        verdict, usage = self.verdict, self._usage
        sizes = self._sizes or (usage.sizes if usage else ())
        if self.is_over or self._problem or verdict.objection(sizes) or not self.ledger.has_code(verdict):
            return False
        known = [each.seconds for each in (usage, self._sessions and self._usage_now) if each]
        if self.policy.wait or not known:
            return True
        return max(known) * (1 - 1 / (verdict.speedup(sizes) or 1)) >= verdict.our_start - verdict.their_start

    @property
    def _usage_now(self) -> Usage:
        return Usage(self.seconds / max(self._sessions, 1), sorted(self._sizes.copy()))

    def count_run(self) -> bool:
        """Whether to look at its inputs."""
        self._runs += 1
        return self._runs >= self._next_look

    def open(self, recipe: Recipe, ours: bool) -> Any:
        return recipe.open(self.policy.spelled if ours else None, self.verdict.external)

    def admit(self, seat: Seat | None) -> None:
        with self._lock:
            self._sessions += 1
            if seat:
                self._seats[seat] = time.monotonic()
                self._is_movable = seat.can_move
                self._engine = OURS if seat.is_ours else self._engine
                if self._sizes and not seat.is_ours:
                    self._review()
        self._docket.publish()

    def look(self, seat: Seat, read_feeds: Callable[[], Mapping[str, Any]]) -> Look:
        """Before a run, which may overwrite its inputs."""
        self._next_look = self._runs + (1 if self._runs < _FIRST_LOOKS else self._runs // 4)
        try:
            size = size_class(feeds := read_feeds())
            if self.policy.capture and size not in self._captured:
                from ortkiln.auto.capture import capture

                self._captured.add(size)
                capture(self.policy.capture, seat.recipe.source, size, feeds)
            if not self._needs(size):
                return Look(size)
            if sum(getattr(value, "nbytes", 0) for value in feeds.values()) > _MOST_BYTES:
                raise BackendUnavailable(f"its inputs are over {_MOST_BYTES >> 20} MiB, too many to copy for a trial")
            return Look(size, pickle.dumps((size, feeds), pickle.HIGHEST_PROTOCOL))
        except Exception as error:  # If the inputs are at fault, the run will say so.
            return Look(obstacle=describe(error))

    def learn(self, seat: Seat, look: Look) -> None:
        """After that run has succeeded."""
        if look.obstacle:
            self.fail(look.obstacle)
            return
        with self.guard(), self._lock:
            is_news = look.size not in self._sizes
            self._sizes.add(look.size)
            if look.record and self._needs(look.size):
                is_first, self._log = self._log is None, self._log or MemoryLog()
                self._log.append(look.record)
                self._logged[look.size] += 1
                if is_first:  # Now, since the program may exit at once.
                    self._start_trial(seat.recipe)
            if is_news or look.record or (self.is_over and self._idle.is_set()):
                self._review()
        if self.policy.wait:
            if self.is_in_trial and os.isatty(2):
                print(f"ortkiln: compiling and trying {self._name!r}", file=sys.stderr)
            self._idle.wait()

    def fail(self, reason: str, *, remember: bool = False) -> None:
        with self._lock:
            self._failure = self._failure or reason
            if remember:
                self.ledger.write(self.verdict._replace(problem=reason))
            self._review()

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(describe(error))

    def close(self) -> None:
        with self._lock:
            seats = list(self._seats)
        for seat in seats:
            with suppress(Exception):  # Without the model's files, it must stay on ours.
                seat.leave()
                self._engine = THEIRS

    def save_usage(self) -> None:
        now, was = self._usage_now, self._usage
        is_same = was and was.sizes == now.sizes and was.seconds / 1.5 <= now.seconds <= was.seconds * 1.5
        if not is_same and not self.is_over:
            self.ledger.write_usage(now)

    def report(self) -> ModelReport:
        sizes = self._sizes.copy()
        return ModelReport(
            self._name, self._engine, self._explain(sizes), self.verdict.speedup(sizes), self.verdict.error
        )

    def _explain(self, sizes: set[str]) -> str:
        verdict = self.verdict
        if self._engine == OURS:
            return "it is random, so only its speed was judged" if verdict.is_random else "it agrees and is faster"
        if problem := self._failure or self._problem:
            return problem
        if self.is_in_trial:
            return "its trial goes on in the background"
        if not sizes and not verdict.laps:
            return "it has not run yet"
        if objection := verdict.objection(sizes):
            return objection
        if self._docket.is_disabled:
            return "ortkiln is faster, but was disabled"
        if not self._is_movable:
            return "ortkiln is faster, and takes over at a later start if that repays loading it"
        return "ortkiln is faster, but the program has not run long enough to repay loading it"

    def _needs(self, size: str) -> bool:
        if self._failure or self._problem or size in self._tried:
            return False
        if self._log is None:
            return self._docket.count_trials() < _MOST_TRIALS
        has_room = self._logged.total() < _MOST_SAMPLES and os.fstat(self._log.descriptor).st_size < _MOST_BYTES
        return has_room and self._logged[size] < _SAMPLES_OF_A_SIZE

    def _start_trial(self, recipe: Recipe) -> None:
        from ortkiln.auto.launching import start_trial

        assert self._log
        self._sent = set(self._logged) if start_trial(recipe, self.policy, self.ledger, self._log) else set()

    def _review(self) -> None:
        """Has a thread act on what is now known, unless nothing needs doing."""
        self._news.set()
        if not self._idle.is_set():
            return
        if self.is_in_trial or any(self._must_move(seat, self._wins) for seat in self._seats):
            with suppress(RuntimeError):  # Python is exiting.
                threading.Thread(target=self._settle, name="ortkiln", daemon=True).start()
                self._idle.clear()
        else:
            self._rest()
        self._docket.publish()

    @property
    def _wins(self) -> bool:
        """Sizes that wait for their trial change nothing."""
        sizes = self._sizes & self.verdict.laps.keys()
        if self.is_over or not sizes:
            return not self.is_over and self._engine == OURS
        return not (self._problem or self.verdict.objection(sizes))

    def _settle(self) -> None:
        """The case's thread. It holds no seat while it waits, so that the program can free its sessions."""
        while True:
            with self._lock:
                if not self._news.is_set():
                    self._rest()
                    self._docket.publish()
                    self._idle.set()
                    return
                self._news.clear()
            try:
                self._await_verdict()
                if (seconds := self._move_seats()) is not None:
                    self._docket.publish()
                    self._news.wait(seconds)
                    self._news.set()
            except Exception as error:
                with self._lock:
                    if not self._failure:
                        self._news.set()  # Once more, to move the seats back.
                    self._failure, self._log = self._failure or describe(error), None

    def _await_verdict(self) -> None:
        from ortkiln.auto.launching import await_trial

        while self._log and not self.is_over:
            await_trial(self.ledger)
            with self._lock:
                if (verdict := self.ledger.read(is_awaited=True)).laps or verdict.problem:
                    self.verdict = verdict
                self._tried |= verdict.laps.keys()
                if verdict.problem or self._logged.keys() <= self._tried or not (seats := list(self._seats)):
                    break
                if self._sent - self._tried:
                    seats[0].recipe.source.read()
                    raise BackendUnavailable("its trial ended without a verdict")
                self._start_trial(seats[0].recipe)
                del seats
        with self._lock:
            if self.is_over or not self._seats or self._logged.keys() <= self._tried:
                self._log, self._logged = None, Counter()

    def _move_seats(self) -> float | None:
        """Gives the seconds until the next seat is old enough, if one must wait."""
        with self._lock:
            wins, births = self._wins, dict(self._seats)
            if wins and not self.ledger.has_code(self.verdict):
                self._tried.clear()  # The next look at the inputs starts a trial, which compiles again.
                return None
        patience = _PATIENCE * self.verdict.our_start if wins and not self.policy.wait else 0
        waits = {
            seat: birth + patience - time.monotonic() for seat, birth in births.items() if self._must_move(seat, wins)
        }
        for seat in (seat for seat, wait in waits.items() if wait <= 0):
            with self._docket.unless_closed() as is_open:
                if is_open:
                    seat.move(wins)
                    _trim_heap()
        if births:
            self._engine = OURS if any(seat.is_ours for seat in births) else THEIRS
        return min((wait for wait in waits.values() if wait > 0), default=None)

    @staticmethod
    def _must_move(seat: Seat, to_ours: bool) -> bool:
        return seat.can_move and seat.is_ours != to_ours

    def _rest(self) -> None:
        for seat in self._seats if self.is_over else ():
            if not seat.is_ours:
                seat.step_aside()


def _trim_heap() -> None:
    """glibc would keep the loser's weights, in the heap of a thread that has no more use for it."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"ortkiln failed: {error!r}"
