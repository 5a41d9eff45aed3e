"""Threads, forks, interrupts, exit and memory."""

import gc
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

from helpers import normal, our_session, parse

COUNTING = """g (int64 trips, float[N] x) => (float[N] y) {
    y = Loop(trips, "", x) <body = step (int64 i, bool go, float[N] before) => (bool again, float[N] after) {
        again = Identity(go)
        after = Add(before, one)
    }>
}"""


def counting():
    return parse(COUNTING, one=np.float32(1))


def counts(session, trips, size=3):
    x = np.arange(size, dtype=np.float32)
    return np.array_equal(session.run(None, {"trips": np.array(trips), "x": x})[0], x + trips)


def run_python(script, folder):
    """In a new process, where `count(trips)` runs `session`, which was made as users make it."""
    onnx.save(counting(), folder / "model.onnx")
    prelude = """
        import atexit, os, signal, sys, threading, time
        import numpy as np, onnxruntime as ort, ortkiln

        def count(trips):
            return int(session.run(None, {"trips": np.array(trips), "x": np.zeros(1, np.float32)})[0][0])

        ortkiln.register("mlx")
        session = ort.InferenceSession("model.onnx", providers=["MLXExecutionProvider", "CPUExecutionProvider"])
        assert "ortkiln-mlx" in [thread.name for thread in threading.enumerate()]
    """
    command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(script)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=90, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_threads_share_sessions_and_leave_no_native_threads():
    shared = our_session(counting())
    assert counts(shared, 1)
    before = psutil.Process().num_threads()

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(lambda n: counts(shared, n, n) and counts(our_session(counting()), 2), range(48)))

    assert psutil.Process().num_threads() < before + 8  # A joined thread may take a moment to vanish.


def test_only_one_thread_evaluates(mx, monkeypatch):
    threads, evaluate = set(), mx.eval
    monkeypatch.setattr(mx, "eval", lambda *arrays: threads.add(threading.current_thread().name) or evaluate(*arrays))

    assert counts(our_session(counting()), 40)

    assert threads == {"ortkiln-mlx"}


def test_ctrl_c_stops_a_loop_and_the_session_works_until_exit(tmp_path):
    script = """
        from ortkiln.backends.mlx.run import MlxRun

        def interrupt_once(run, *arrays):
            MlxRun.wait = wait
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        wait, MlxRun.wait = MlxRun.wait, interrupt_once
        try:
            count(2**60)
        except KeyboardInterrupt:
            print(count(2))
        sys.kept = session
        atexit.register(lambda: print(count(3)))
    """

    assert run_python(script, tmp_path) == ["2", "3"]


def test_a_forked_process_can_use_the_cpu(mx, tmp_path):
    if mx.default_device() != mx.cpu:
        pytest.skip("Metal does not survive a fork")
    script = """
        count(1)
        if os.fork() == 0:
            os._exit(count(7))
        print(os.waitstatus_to_exitcode(os.wait()[1]), count(5))
    """

    assert run_python(script, tmp_path) == ["7", "5"]


def test_changing_shapes_and_failed_runs_leave_no_arrays(rng, mx):
    session = our_session(parse("g (float[N, 64] x, int64[K] i) => (float[K, 64] y) { t = Tanh(x)  y = Gather(t, i) }"))
    gc.collect()
    before = mx.get_active_memory()

    for rows in range(1000, 1100):
        session.run(None, {"x": normal(rng, rows, 64), "i": np.arange(rows)})
        with pytest.raises(Exception, match="an index is out of range"):
            session.run(None, {"x": normal(rng, rows, 64), "i": np.int64([2**40])})

    assert mx.get_active_memory() - before < 2**20


def test_a_session_frees_its_weights_at_once(rng, mx):
    model = parse("g (float[1, 512] x) => (float[1, 512] y) { y = MatMul(x, w) }", w=normal(rng, 512, 512))
    session = our_session(model)
    gc.collect()
    before = mx.get_active_memory()

    del session

    assert before - mx.get_active_memory() >= 2**20


def test_the_pool_of_freed_buffers_is_emptied_when_it_outgrows_a_run(mx, monkeypatch, spy):
    from ortkiln.backends.mlx.device import CacheKeeper

    keeper, clearings = CacheKeeper(), spy(mx, "clear_cache")

    def clearings_after(gibibytes):
        monkeypatch.setattr(mx, "get_cache_memory", lambda: gibibytes * 2**30)
        keeper.after_run()
        return len(clearings)

    assert [clearings_after(held) for held in (1, 1, 2, 3, 3, 3, 7)] == [0, 0, 0, 1, 1, 1, 2]


@pytest.mark.parametrize("shape", [(2**22, 2**22), (1, 2**31)])
def test_a_tensor_that_is_too_large_is_an_error(shape):
    session = our_session(parse("g (int8[1] x, int64[2] s) => (int8[?, ?] y) { y = Expand(x, s) }"))

    with pytest.raises(Exception, match=r"Expand node .* too large"):
        session.run(None, {"x": np.int8([1]), "s": np.int64(shape)})


def test_a_profile_times_each_operator(rng):
    timeline = []
    model = parse("g (float[3, 4] x) => (float[3, 5] y) { p = MatMul(x, w)  y = Relu(p) }", w=normal(rng, 4, 5))

    our_session(model, timeline=timeline).run(None, {"x": normal(rng, 3, 4)})

    [run] = timeline
    assert [(kernel.kind, kernel.shape) for kernel in run.kernels()] == [("Matmul", (3, 5)), ("Formula", (3, 5))]
