"""Many threads, shapes and sessions in one process."""

import gc
import itertools
import os
import queue
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import psutil
import pytest

import ortkiln
from helpers import assert_same, cpu_session, normal, our_session, parse
from provider.support import session_options
from server.workloads import BROADCAST, LARGE, LAYERS, SMALL, beside, broadcast, case, check, serve

PATIENCE = 256  # runs, after which the executor frees memory that they did not need
# The sanitizer holds freed memory back.
measures_memory = pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="under AddressSanitizer")


def opener(kind):
    if kind == "vulkan" and not any(device.usable for device in ortkiln.devices() if device.backend == "iree-vulkan"):
        pytest.skip("there is no Vulkan device")
    if kind == "Session":
        return lambda: ortkiln.Session(LAYERS, "iree-cpu", threads=2)
    return lambda: our_session(LAYERS, driver=kind)


def holdings():
    gc.collect()
    process = psutil.Process()
    return process.memory_info().rss, (process.num_threads(), process.num_fds(), len(process.children()))


@pytest.mark.parametrize("kind", ["local-task", "local-sync", "Session", "vulkan"])
@pytest.mark.parametrize("sessions", [1, 8])
def test_eight_threads_get_their_own_answers_as_shapes_change(amount, kind, sessions):
    create, runs = opener(kind), amount(3, 30) if kind == "vulkan" else amount(20, 500)
    opened = [create() for _ in range(sessions)]

    def work(seed):
        check(opened[seed % sessions], *np.random.default_rng(seed).integers(0, 400, runs), seed=seed)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_threads_that_break_an_assumption_together_compile_once(monkeypatch):
    from ortkiln.runtime import general

    session, built, build = our_session(BROADCAST), [], general.build_variant
    monkeypatch.setattr(general, "build_variant", lambda *arguments: built.append(1) or build(*arguments))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(broadcast, [session] * 8))

    assert len(built) == 1


def test_asynchronous_runs(amount):
    options, answers = session_options(threads="2"), queue.SimpleQueue()
    options.intra_op_num_threads = 4
    session = ort.InferenceSession(LAYERS.SerializeToString(), options)
    cases = [case(7 * number % 300, number) for number in range(amount(50, 1000))]

    for x, y in cases:
        session.run_async(None, {"x": x}, lambda *answer: answers.put(answer), y)

    for _ in cases:
        results, expected, error = answers.get(timeout=100)
        assert not error and np.array_equal(results[0], expected)


def test_sessions_come_and_go_while_others_run(amount):
    running, threads = serve(), itertools.cycle([1, 2, 3])

    with beside(lambda: check(running), 2), beside(lambda: serve(threads=next(threads)) and None, 2):
        for _ in range(amount(5, 100)):
            serve(threads=next(threads))


def test_any_number_of_threads_works_and_none_outlives_its_session(amount):
    serve()
    _, before = holdings()

    for threads in amount([1, 2, 5, 64], range(1, 65)):
        check(serve(threads=threads))

    assert holdings()[1] <= before


def test_tuned_kernels_are_right_on_odd_numbers_of_threads(rng):
    model = parse(
        """g (float[N, 64] x, float[1, 32, H, W] image, float[1, 3, N, 16] q) =>
            (float[N, 64] rows, float[N, 40] blocks, int32[N, 50] bytes, float[1, 32, ?, ?] depthwise,
             float[1, 3, N, 16] attended, float[1, 1] total) {
            product = MatMul(x, w)  normed = LayerNormalization(product, scale)  rows = Softmax(normed)
            blocks = com.microsoft.MatMulNBits<K=64, N=40, bits=4, block_size=32>(x, packed, steps)
            whole, step, zero = DynamicQuantizeLinear(x)  bytes = MatMulInteger(whole, narrow, zero)
            winograd = Conv<pads=[1, 1, 1, 1]>(image, filters)  depthwise = Conv<group=32>(winograd, taps)
            attended = Attention(q, q, q)
            squares = Mul(x, x)  total = ReduceSum(squares)
        }""",
        23,
        w=normal(rng, 64, 64),
        scale=normal(rng, 64),
        packed=rng.integers(0, 256, (40, 2, 16), np.uint8),
        steps=normal(rng, 80) / 8,
        narrow=rng.integers(-60, 60, (64, 50), np.int8),
        filters=normal(rng, 32, 32, 3, 3) / 16,
        taps=normal(rng, 32, 1, 3, 3),
    )
    feeds = [
        {"x": normal(rng, n, 64), "image": normal(rng, 1, 32, side, 23), "q": normal(rng, 1, 3, n, 16)}
        for n, side in [(1, 61), (61, 3), (517, 37)]
    ]
    expected = [cpu_session(model).run(None, feed) for feed in feeds]

    for threads in (3, 7, 70):
        session = our_session(model, threads=threads)
        for feed, answers in zip(feeds, expected, strict=True):
            assert_same(session.run(None, feed), answers, (1e-3, 1e-3))


@measures_memory
def test_memory_stays_flat_over_500_shapes(amount, rng):
    session, (x, y) = serve(), case(500)

    def run(count):
        for _ in range(count):
            rows = rng.integers(1, 501)
            assert np.array_equal(session.run(None, {"x": x[:rows]})[0], y[:rows])
        return holdings()

    (warm, held), (end, still_held) = run(1000), run(amount(1500, 100_000))

    print(f"growth: {end - warm} bytes")
    assert end - warm < 2**20 and still_held <= held


@measures_memory
@pytest.mark.parametrize("kind", ["local-task", "Session", "vulkan"])
def test_sessions_that_have_used_the_workers_leave_nothing_behind(amount, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    create = opener(kind)

    def cycle(count):
        for _ in range(count):
            check(create(), SMALL, 200)
        return holdings()

    first, then = (amount(3, 10), amount(3, 200)) if kind == "vulkan" else (10, amount(20, 2000))
    (warm, held), (end, still_held) = cycle(first), cycle(then)

    print(f"growth: {end - warm} bytes")
    assert end - warm < 2**22 and all(np.less_equal(still_held, held)) and not [*tmp_path.iterdir()]


@measures_memory
@pytest.mark.parametrize("later", [SMALL, LARGE])
def test_the_memory_of_one_huge_request_is_given_back(later):
    options = session_options(threads="2")
    options.enable_cpu_mem_arena = False
    session = ort.InferenceSession(LAYERS.SerializeToString(), options)
    session.run(None, {"x": np.zeros((200_000, 64), np.float32)})  # with an intermediate of 51 MB
    full, _ = holdings()

    for _ in range(2 * PATIENCE):
        session.run(None, {"x": np.zeros((later, 64), np.float32)})

    assert full - holdings()[0] > 40e6
    check(session)


@measures_memory
def test_slots_that_a_steady_mix_of_sizes_needs_are_kept():
    session, huge = serve(), {"x": np.zeros((200_000, 64), np.float32)}
    session.run(None, huge)

    for _ in range(3):
        session.run(None, huge)
        full, _ = holdings()
        check(session, *[SMALL] * (PATIENCE - 10))
        assert full - holdings()[0] < 10e6


def test_a_caller_with_a_small_stack_runs_the_kernels(script):
    script("""
        from helpers import assert_same, cpu_session, normal, parse
        from concurrent.futures import ThreadPoolExecutor

        # Heads of this size take the most scratch memory.
        model = parse("g (float[1, 1, N, 256] q) => (float[1, 1, N, 256] y) { y = Attention(q, q, q) }", 23)
        feed = {"q": normal(np.random.default_rng(0), 1, 1, 40, 256)}
        sessions = [our_session(model, driver=driver) for driver in ("local-task", "local-sync")]
        threading.stack_size(2**17 if "LD_PRELOAD" in os.environ else 2**16)
        with ThreadPoolExecutor(1) as pool:
            for session in sessions:
                assert_same(pool.submit(session.run, None, feed).result(), cpu_session(model).run(None, feed))
    """)
