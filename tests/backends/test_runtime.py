import multiprocessing
import os
import sys
from contextlib import nullcontext

import numpy as np
import pytest

from helpers import assert_matches_reference, normal, our_session, parse
from ortkiln.backends.cpu.kernels import affinity
from ortkiln.backends.iree import runtime

REVERSE = "g (float[N] x) => (float[N] y) { r = Slice(x, last, first, axis, last)  y = Add(r, x) }"


@pytest.fixture(scope="module")
def mirror():
    return our_session(parse(REVERSE, last=[-1], first=[-(2**62)], axis=[0]))


@pytest.mark.parametrize("offset", [0, 1, 4, 36])
def test_inputs_may_lie_anywhere(mirror, rng, offset):
    x = np.zeros(4000 + offset, np.uint8)[offset:].view(np.float32)
    x[:] = normal(rng, 1000)
    x.flags.writeable = False

    np.testing.assert_array_equal(mirror.run(None, {"x": x})[0], x + x[::-1])


def test_an_output_may_be_bound_to_an_input_s_memory(mirror, rng):
    x = normal(rng, 1000)
    expected = x + x[::-1]
    binding = mirror.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, x.shape, x.ctypes.data)

    mirror.run_with_iobinding(binding)

    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("offset", [0, 1])
def test_runs_on_the_same_memory_see_its_new_contents(mirror, rng, offset):
    x = np.zeros(4000 + offset, np.uint8)[offset:].view(np.float32)
    y = np.empty_like(x)
    binding = mirror.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, x.shape, y.ctypes.data)

    for _ in range(3):
        x[:] = normal(rng, 1000)
        mirror.run_with_iobinding(binding)
        np.testing.assert_array_equal(y, x + x[::-1])


def test_small_runs_stay_on_the_caller_s_thread_and_large_ones_go_to_the_workers(mirror, rng, monkeypatch):
    waits = []
    monkeypatch.setattr(runtime, "waking_gently", lambda: nullcontext(waits.append(size)))

    for size in (10, 1_000_000, 1000, 2_000_001):
        x = normal(rng, size)
        np.testing.assert_array_equal(mirror.run(None, {"x": x})[0], x + x[::-1])

    assert waits == [1_000_000, 2_000_001]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these policies")
def test_a_run_leaves_the_caller_s_scheduling_policy_as_it_was(mirror, rng):
    before = os.sched_getscheduler(0)

    mirror.run(None, {"x": normal(rng, 1_000_000)})

    assert os.sched_getscheduler(0) == before


def test_one_long_reduction_is_right_when_workers_share_it(rng):
    model = parse(
        "g (float[M, 384] x) => (float[1, 1] top, float[1, 1] sum) { top = ReduceMax(x)  sum = ReduceSum(x) }"
    )

    assert_matches_reference(model, *({"x": abs(normal(rng, rows, 384))} for rows in (0, 1, 1001)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_can_use_an_inherited_session(mirror, rng):
    x = normal(rng, 1_000_000)
    mirror.run(None, {"x": x})
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    child = context.Process(target=lambda: answers.put(mirror.run(None, {"x": x})[0][0]), daemon=True)

    child.start()
    child.join(60)

    assert child.exitcode == 0
    assert answers.get() == x[0] + x[-1]


def test_an_impossibly_large_tensor_is_an_error():
    session = our_session(parse("g (int64[2] shape) => (float[A, B] y) { y = ConstantOfShape(shape) }"))

    for shape, message in [([2**32, 2**32], "too large"), ([2**23, 2**23], "not enough memory")]:
        with pytest.raises(Exception, match=message):
            session.run(None, {"shape": np.array(shape)})
    assert session.run(None, {"shape": np.array([2, 3])})[0].shape == (2, 3)


def test_long_chains_and_many_operands_are_split_into_kernels(rng):
    names = [f"x{i}" for i in range(70)]
    chain = " ".join(f"c{i + 1} = {'Neg' if i % 2 else 'Abs'}(c{i})" for i in range(600))
    inputs = ", ".join(f"float[N] {name}" for name in names)
    model = parse(
        f"""g ({inputs}) => (float[N] c600, float[M] joined) {{
            c0 = Sum({", ".join(names)})  {chain}  joined = Concat<axis=0>({", ".join(names)})
        }}"""
    )

    assert_matches_reference(model, {name: normal(rng, 21) for name in names})


@pytest.mark.parametrize("threads", [2, 5])
def test_workers_claim_each_part_once_in_kernels_that_overlap(rng, threads):
    """More independent kernels than the board has rows, on new data each time so that a missed part shows."""
    names = [f"y{number}" for number in range(2 * affinity.ROWS + 1)]
    outputs = ", ".join(f"float[N, 96] {name}" for name in names)
    nodes = "  ".join(f"{name} = MatMul(x, {name}w)" for name in names)
    model = parse(f"g (float[N, 8] x) => ({outputs}) {{ {nodes} }}", **{f"{n}w": normal(rng, 8, 96) for n in names})
    feeds = [{"x": normal(rng, rows, 8)} for rows in (1, 0, *rng.integers(100, 3000, 12))]

    assert_matches_reference(model, *feeds, options={"threads": threads})
