"""Keeps a process's cases, and ends them at `disable` or when Python exits."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ortkiln.auto.cases import Case
from ortkiln.auto.policy import Policy
from ortkiln.auto.recipes import Recipe
from ortkiln.auto.reports import THEIRS, ModelReport, Report
from ortkiln.auto.verdicts import Ledger
from ortkiln.forks import ProcessLock


class Docket:
    """The cases of one process, from `enable` to `disable`."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.is_open, self.is_disabled = policy, True, False
        self.is_seeded = False  # whether the program has called `set_seed`
        self._cases: list[Case] = []
        self._current: dict[tuple[object, ...], Case] = {}
        self._left_alone: dict[ModelReport, None] = {}
        self._lock, self._moving, self._publishing = ProcessLock(), ProcessLock(), ProcessLock()
        atexit.register(self._finish)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._forget_trials)

    def find_case(self, recipe: Recipe) -> Case:
        policy = self.policy
        ledger = Ledger(recipe, policy.options)
        key = (ledger.key, policy.options.cache_dir, policy.wait, policy.capture)
        with self._lock:
            if not ((case := self._current.get(key)) and ledger.holds(case.verdict)):
                self._cases.append(case := Case(self, recipe.name, ledger))
                self._current[key] = case
            return case

    def leave_alone(self, model: str, reason: str) -> None:
        self._left_alone[ModelReport(model, THEIRS, reason)] = None
        self.publish()

    def count_trials(self) -> int:
        return sum(case.is_in_trial for case in self._cases)

    def report(self) -> Report:
        return Report([*(case.report() for case in self._cases if case.has_sessions), *self._left_alone.copy()])

    def publish(self) -> None:
        if self.policy.reports:
            with self._publishing:
                self.report().publish(self.policy.reports)

    @contextmanager
    def unless_closed(self) -> Iterator[bool]:
        """Python's exit waits for the block, since it would abort with a thread inside ONNX Runtime."""
        with self._moving:
            yield self.is_open

    def close(self) -> None:
        self._finish()
        self.is_disabled = True
        for case in self._cases:
            case.close()
        self.publish()

    def _forget_trials(self) -> None:
        for case in self._cases:
            case.forget_trial()

    def _finish(self) -> None:
        with self._moving:
            for case in self._cases if self.is_open else ():
                case.save_usage()
            self.is_open = False
