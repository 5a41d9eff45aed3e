"""Models, and ways to check, fork and interrupt their sessions."""

import os
import signal
import sys
import threading
from contextlib import contextmanager

import numpy as np

from helpers import our_session, parse

# Whole numbers, so that every order of summation gives the same answer.
WEIGHTS = (np.arange(64 * 64).reshape(64, 64) % 7 - 3).astype(np.float32)
# It stores an intermediate, and goes to the workers from about 120 rows on.
LAYERS = parse(
    "g (float[N, 64] x) => (float[N, 64] y) { p = MatMul(x, w)  r = Relu(p)  q = MatMul(r, w)  y = Add(q, x) }",
    w=WEIGHTS,
)
SMALL, LARGE = 3, 700
COUNTER = parse(
    """g (int64 trips, float[4] x) => (float[4] y) {
        y = Loop(trips, , x) <body = step (int64 i, bool go, float[4] old) => (bool on, float[4] new) {
            on = Identity(go)  one = Constant<value_float = 1.0>()  new = Add(old, one)
        }>
    }""",
)
# Sizes 1 and N break the assumption that both are equal, so such a run compiles a second program.
BROADCAST = parse("g (float[A] a, float[B] b) => (float[C] y) { y = Add(a, b) }")


def case(rows, seed=0):
    """An input of LAYERS and its answer."""
    x = ((np.arange(rows * 64).reshape(rows, 64) + seed) % 5 - 2).astype(np.float32)
    # Not `@`: after a fork, OpenBLAS would wait for a lock that another thread held.
    return x, np.einsum("ij,jk", np.maximum(np.einsum("ij,jk", x, WEIGHTS), 0), WEIGHTS) + x


def check(session, *sizes, seed=0):
    for rows in sizes or (SMALL, LARGE):
        x, y = case(rows, seed)
        results = session.run(None, {"x": x}) if hasattr(session, "io_binding") else [session.run({"x": x})["y"]]
        assert np.array_equal(results[0], y), f"a wrong answer for {rows} rows"


def serve(**options):
    check(session := our_session(LAYERS, **options))
    return session


def count(session, trips):
    return session.run(None, {"trips": np.array(trips), "x": np.zeros(4, np.float32)})[0][0]


def broadcast(session):
    assert session.run(None, {"a": np.float32([1]), "b": np.float32([1, 2])})[0].tolist() == [2, 3]


def in_fork(work, *, finalize=True):
    """The child exits as a pre-forking server's worker does, or else as one of multiprocessing."""
    if not (child := os.fork()):
        work()
        (sys.exit if finalize else os._exit)(0)
    assert (status := os.waitpid(child, 0)[1]) == 0, f"the child's wait status is {status}"


@contextmanager
def beside(work, threads=1):
    """Other threads repeat `work` meanwhile, and must not fail."""
    done, errors, process = threading.Event(), [], os.getpid()

    def repeat():
        try:
            while work() or not done.is_set():
                pass
        except Exception as error:
            errors.append(error)

    others = [threading.Thread(target=repeat) for _ in range(threads)]
    for other in others:
        other.start()
    try:
        yield
    finally:
        done.set()
        for other in others if os.getpid() == process else ():
            other.join()
    assert not errors, errors


def stopped_by(expected, work, number=signal.SIGINT, when=lambda: threading.Event().wait(0.2)):
    """The exception that `work` raises when the signal comes, once `when` has returned."""
    sender = threading.Thread(target=lambda: (when(), signal.pthread_kill(threading.main_thread().ident, number)))
    try:
        sender.start()
        work()
    except expected as error:
        sender.join()
        return error
    raise AssertionError("the work went on")
