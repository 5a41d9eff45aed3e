"""Real trials, each in its own process."""

import queue
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import ortkiln
from helpers import parse
from ortkiln.artifacts.cache import Cache
from ortkiln.auto import launching
from ortkiln.options import parse_options
from processes import run
from takeovers import eventually, is_ours, reason, restart

RIGGED = (
    launching.SCRIPT.partition("from ")[0] + f"exec(open({str(Path(__file__).with_name('rigged_trial.py'))!r}).read())"
)


@pytest.fixture
def attempt(monkeypatch):
    def attempt(fault, model, x, **options):
        monkeypatch.setattr(launching, "SCRIPT", RIGGED)
        monkeypatch.setenv("TRIAL_FAULT", fault)
        ortkiln.enable(wait=True, **options)
        session = ort.InferenceSession(model)
        session.run(None, {"x": x})
        return session

    return attempt


@pytest.mark.parametrize(
    ("fault", "why", "options"),
    [
        ("wrong", "its output 'y' differs on ortkiln", {}),
        ("slow", "ortkiln is not faster", {}),
        ("crash", "its trial crashed with SIGSEGV", {}),
        ("hang", "its trial took over 2 s (compile_timeout)", {"compile_timeout": 2}),
    ],
)
def test_a_model_on_which_we_are_faulty_stays_on_onnx_runtime(attempt, path, x, fault, why, options):
    session = attempt(fault, path, x, **options)

    assert (is_ours(session), reason()) == (False, why)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], 2 * x)
    restart(**options)
    assert (is_ours(ort.InferenceSession(path)), reason()) == (False, why)


def test_a_random_model_is_judged_by_speed(attempt, x):
    text = "g (float[b, 4] x) => (float[b, 4] y) { r = RandomNormalLike(x)  y = MatMul(r, w) }"
    w = np.eye(4, dtype="f4")
    assert is_ours(attempt("none", parse(text, w=w).SerializeToString(), x))
    assert reason() == "it is random, so only its speed was judged"

    ortkiln.disable()
    assert not is_ours(attempt("none", parse(text.replace("Like", "Like<seed=1.0>"), w=w).SerializeToString(), x))
    assert "seeded" in reason()


def test_the_steady_outputs_of_a_random_model_are_compared(attempt, x):
    text = "g (float[b, 4] x) => (float[b, 4] r, float[b, 4] y) { r = RandomNormalLike(x)  y = MatMul(x, w) }"
    assert not is_ours(attempt("wrong", parse(text, w=np.eye(4, dtype="f4")).SerializeToString(), x))
    assert reason() == "its output 'y' differs on ortkiln"


@pytest.mark.parametrize("fault", ["none", "scaled"])
def test_a_warm_up_on_zeros_does_not_let_a_fault_through(attempt, path, x, fault):
    assert is_ours(attempt(fault, path, np.zeros_like(x))) == (fault == "none")
    assert fault == "none" or reason() == "its output 'y' differs on ortkiln"


def test_a_bad_asynchronous_request_is_not_held_against_the_model(path, x):
    ortkiln.enable(wait=True)
    options, errors = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(path, options)
    session.run_async(None, {"x": x[:, :2].copy()}, lambda results, data, error: errors.put(error), None)
    assert errors.get(timeout=60) and "refuses the inputs" in reason()

    restart()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    ort.InferenceSession(path, options)
    assert reason() == "it has not run yet"


def test_a_short_script_leaves_a_verdict_and_no_input_on_the_disk(path, x, tmp_path, monkeypatch):
    script = f"""
import os, numpy, onnxruntime, ortkiln, ortkiln.auto.launching
ortkiln.auto.launching.SCRIPT = {RIGGED!r}
ortkiln.enable()
onnxruntime.InferenceSession("model.onnx").run(None, {{"x": numpy.array({x.tolist()}, "f4")}})
os.unlink("model.onnx")
print(ortkiln.report())
"""
    model, cache = path.read_bytes(), tmp_path / "cache"
    monkeypatch.setenv("ORTKILN_CACHE_DIR", str(cache))

    printed = run(sys.executable, "-c", script, cwd=tmp_path, TRIAL_FAULT="none", TMPDIR=tmp_path)

    assert "goes on in the background" in printed.stdout and not printed.stderr
    eventually(lambda: restart(wait=True) or is_ours(ort.InferenceSession(model)))
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert {file.parent for file in files} == {cache}
    assert not any(x.tobytes()[:8] in file.read_bytes() for file in files)

    # Without its code, the winner would have to be compiled before the program could go on.
    [case] = ortkiln.auto.control._docket._cases
    for file in Cache(parse_options({}), print).entries():
        if file.name in case.verdict.code:
            file.unlink()
    restart()
    assert not is_ours(ort.InferenceSession(model))


def test_a_cache_that_cannot_be_written_leaves_the_program_alone(attempt, path, x):
    assert not is_ours(attempt("none", path, x, cache_dir=path / "cache"))
    assert "cannot write to its cache" in reason()


def test_a_lack_of_memory_is_not_held_against_the_model(attempt, path, x):
    assert not is_ours(attempt("cramped", path, x))
    assert reason() == "too little memory is free for a trial"
    restart()
    ort.InferenceSession(path)
    assert reason() == "it has not run yet"


def test_a_program_may_end_while_our_session_loads(path, x):
    script = f"""
import threading, numpy, onnxruntime, ortkiln
from ortkiln.auto import launching, recipes, verdicts
logs, loading, open_session = [], threading.Event(), recipes.SessionRecipe.open
launching.start_trial = lambda recipe, policy, ledger, log: not logs.extend(log)
launching.await_trial = lambda ledger: ledger.write(verdicts.Verdict(laps={{logs[0][0]: verdicts.Lap(2, 1)}}))
recipes.SessionRecipe.open = lambda *arguments: loading.set() or open_session(*arguments)
ortkiln.enable()
session = onnxruntime.InferenceSession({str(path)!r})
session.run(None, {{"x": numpy.array({x.tolist()}, "f4")}})
assert loading.wait(100)
raise SystemExit(3)
"""
    assert not run(sys.executable, "-c", script, status=3).stderr
