"""Runs that reach all parts of the executor. `./dev_me.py asan` repeats them under the sanitizers."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from helpers import assert_same, cpu_session, normal, our_session, parse
from processes import ROOT, run

FLOW = parse(
    """g (float[N, 64] x, int64 trips, bool doubles, int64[K] at) =>
        (float[?, 64] y, float[T, N, 64] stack, int64[2, ?] found, float[K, 64] rows, float[N, 64] same) {
        start = If(doubles) <then_branch = t () => (float[?, 64] a) { a = Concat<axis = 0>(x, x) },
                             else_branch = e () => (float[N, 64] b) { b = Neg(x) }>
        y, last, stack = Loop(trips, "", start, x) <body = b (int64 i, bool go, float[?, 64] v, float[N, 64] u) =>
                (bool on, float[?, 64] longer, float[N, 64] next, float[N, 64] each) {
            on = Identity(go)
            longer = Concat<axis = 0>(v, u)
            next = MatMul(u, turn)
            each = Abs(u)
        }>
        positive = Relu(last)
        found = NonZero(positive)
        rows = Gather(x, at)
        same = Identity(x)
    }""",
    turn=np.roll(np.eye(64, dtype="f4"), 1, 0),
)


@pytest.fixture(scope="module")
def flow():
    return our_session(FLOW, threads=4)


def feed(rng, rows, trips, at=(0,)):
    return {
        "x": normal(rng, rows, 64),
        "trips": np.array(trips),
        "doubles": np.array(rows % 2 == 1),
        "at": np.int64(at),
    }


def test_one_session_serves_sizes_that_grow_and_shrink(flow, rng):
    reference = cpu_session(FLOW)

    for rows, trips in [(1, 1), (2, 5), (701, 3), (3, 400), (2000, 2), (1, 2)]:
        inputs = feed(rng, rows, trips)
        assert_same(flow.run(None, inputs), reference.run(None, inputs))


def test_concurrent_runs_fail_and_succeed_each_by_itself(flow, rng):
    feeds = [feed(rng, int(rng.integers(1, 300)), 1 + number % 4, [0, 300 * (number % 3 == 0)]) for number in range(24)]
    reference = cpu_session(FLOW)

    with ThreadPoolExecutor(6) as pool:
        runs = [(inputs, pool.submit(flow.run, None, inputs)) for inputs in feeds * 12]

    for inputs, result in runs:
        if inputs["at"].any():
            assert "Gather node" in str(result.exception())
        else:
            assert_same(result.result(), reference.run(None, inputs))


def test_outputs_may_be_misaligned_and_overlap_an_input_in_part(flow, rng):
    inputs = feed(rng, 300, 2, at=range(299, -1, -1))
    size = inputs["x"].nbytes
    memory = np.zeros(3 * size + 1, np.uint8)
    rows, x, same = (memory[1 + start :][:size].view("f4").reshape(300, 64) for start in (0, size * 3 // 4, size))
    x[...] = inputs["x"]
    binding = flow.io_binding()
    for name, array in {**inputs, "x": x}.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    for name, array in {"rows": rows, "same": same}.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    flow.run_with_iobinding(binding)

    assert_same([rows, same], [inputs["x"][::-1], inputs["x"]])


def test_a_tensor_in_a_body_that_is_too_large_is_an_error_even_if_its_size_wraps():
    session = our_session(
        parse("""g (float[N, 1, 1, 1] a, float[N, 1, 1] b, float[N, 1] c, float[M] d, bool k) => (float[?, ?, ?, ?] y) {
            y = If(k) <then_branch = t () => (float[N, N, N, M] all) { all = Sum(a, b, c, d) },
                       else_branch = e () => (float[N, 1, 1, 1] one) { one = Neg(a) }>
        }""")
    )

    def total(n, m):
        shapes = {"a": (n, 1, 1, 1), "b": (n, 1, 1), "c": (n, 1), "d": m}
        return session.run(None, {name: np.ones(shape, "f4") for name, shape in shapes.items()} | {"k": np.array(True)})

    for n, m, message in [(2**15, 2**19, "too large"), (2**15, 4, "not enough memory")]:
        with pytest.raises(Exception, match=message):
            total(n, m)
    assert_same(total(2, 3), [np.full((2, 2, 2, 3), 4, "f4")])


def test_python_may_exit_while_a_daemon_thread_is_in_a_run():
    """The run never ends: one that does so meanwhile can abort the process, with any provider."""
    script = """if True:
        import threading, time
        import numpy as np
        from helpers import our_session, parse

        text = '''g (float[N, 512] x, int64 trips) => (float[N, 512] y) {
            y = Loop(trips, "", x) <body = b (int64 i, bool go, float[N, 512] v) => (bool on, float[N, 512] next) {
                on = Identity(go)  next = MatMul(v, w)
            }>
        }'''
        session = our_session(parse(text, w=np.eye(512, dtype="f4")))
        feed = {"x": np.ones((64, 512), "f4"), "trips": np.array(2**60)}
        (thread := threading.Thread(target=session.run, args=(None, feed), daemon=True)).start()
        while time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) < 0.3:  # It is well inside the run.
            time.sleep(0.02)
    """

    run(sys.executable, "-c", script, PYTHONPATH=ROOT / "tests")
