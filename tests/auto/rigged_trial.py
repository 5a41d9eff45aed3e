"""Runs a trial in which our side has the fault that TRIAL_FAULT names. Only `slow` is timed: the others win."""

import ctypes
import os
import time

import numpy as np

from ortkiln.auto import racing, trial
from ortkiln.auto.recipes import SessionRecipe
from ortkiln.auto.verdicts import Lap

FAULT = os.environ["TRIAL_FAULT"]
EFFECTS = {"crash": lambda: ctypes.string_at(0), "hang": lambda: time.sleep(600), "slow": lambda: time.sleep(0.05)}
open_session = SessionRecipe.open


def open_faulty(recipe, options, *arguments, **keywords):
    session = open_session(recipe, options, *arguments, **keywords)
    run = session.run

    def run_faulty(*arguments):
        EFFECTS.get(FAULT, int)()
        return [output * np.float32(1 + (FAULT == "scaled")) + (FAULT == "wrong") for output in run(*arguments)]

    session.run = run if options is None else run_faulty
    return session


SessionRecipe.open = open_faulty
if FAULT == "cramped":
    trial.has_headroom = lambda model_bytes: False
if FAULT != "slow":
    racing.time_both = lambda theirs, ours: Lap(2, 1)
trial.main()
