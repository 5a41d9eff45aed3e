"""When a check fails in a run, the CPU provider decides if it may, and otherwise the error is of its type."""

from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import ortkiln
from helpers import assert_same, cpu_session, normal, our_session, parse
from ortkiln.backends.gpu import discovery
from ortkiln.runtime import fallback, general

LOOKUP = """g (int64[N] ids, float[M, 40] x, int64[N] divisors) => (float[N, 40] y, int64[N] quotients) {
    [pick] rows = Gather(table, ids)
    [join] both = Add(rows, x)
    y = MatMul(both, w)
    [share] quotients = Div(ids, divisors)
}"""
# The CPU provider repeats the skip over the batch, beyond the specification. With `first`, the data sets that batch.
SKIP = """g (float[A, 3, 40] x, float[B, 3, 40] skip, int64[1] first) => (float[A, 3, 40] y) {{
    part = {part}
    [norm] z = com.microsoft.SkipLayerNormalization(x, part, gain)
    y = MatMul(z, w)
}}"""


def lookup(rng):
    good = {"ids": np.array([1, 2]), "x": normal(rng, 2, 40), "divisors": np.array([1, 2])}
    return parse(LOOKUP, table=normal(rng, 50, 40), w=normal(rng, 40, 40)), good


@pytest.mark.parametrize("allowed", [True, False])
def test_bad_inputs_raise_what_the_cpu_provider_raises_and_compile_nothing(rng, allowed):
    model, good = lookup(rng)
    session, reference = our_session(model, fallback=allowed), cpu_session(model)
    cases = [
        ({"ids": np.array([1, 50])}, InvalidArgument, "Gather node 'pick': an index is out of range"),
        ({"x": normal(rng, 3, 40)}, Fail, r"Add node 'join': shapes \[2, 40\] and \[3, 40\] do not broadcast"),
        ({"divisors": np.array([1, 0])}, Fail, "Div node 'share': integer division by zero"),
    ]

    with (
        mock.patch.object(general, "build_variant") as build,
        mock.patch.object(fallback, "_Session", wraps=fallback._Session) as nested,
    ):
        for change, kind, message in cases * 2:
            with pytest.raises(kind, match=message):
                session.run(None, good | change)

    assert not build.called
    assert [call.kwargs["packs"] for call in nested.call_args_list] == [False] * allowed
    for feed in (good, good | {"x": normal(rng, 1, 40)}):
        assert_same(session.run(None, feed), reference.run(None, feed))


@pytest.mark.parametrize("join", ["Add(a, b)", "Concat<axis=1>(a, b)", "Expand(a, shape)"])
def test_bad_sizes_from_data_compile_nothing(rng, join):
    model = parse(
        f"""g (float[9, 2] x, int64[1] m, int64[1] n) => (float[?, ?] y) {{
            a = Slice(x, zero, m)  b = Slice(x, zero, n)  shape = Concat<axis=0>(n, two)
            [join] y = {join}
        }}""",
        zero=np.array([0]),
        two=np.array([2]),
    )
    session, feed = our_session(model), {"x": normal(rng, 9, 2), "m": np.array([3])}

    with mock.patch("ortkiln.backends.cpu.backend.CpuBackend.build") as build, pytest.raises(Exception, match="'join'"):
        session.run(None, feed | {"n": np.array([4])})

    assert not build.called
    feed["n"] = np.array([3])
    assert_same(session.run(None, feed), cpu_session(model).run(None, feed))


def test_a_session_of_ours_raises_input_errors(rng):
    model, good = lookup(rng)

    with pytest.raises(ortkiln.InputError, match="Gather node 'pick': an index is out of range"):
        ortkiln.Session(model).run(good | {"ids": np.array([1, 50])})


@pytest.mark.parametrize("part", ["Identity(skip)", "Slice(skip, first, end)"])
def test_the_cpu_provider_answers_for_shapes_beyond_the_specification(rng, part):
    model = parse(SKIP.format(part=part), gain=normal(rng, 40), w=normal(rng, 40, 40), end=np.array([9]))
    session, reference = our_session(model, fallback=True), cpu_session(model)
    assert not session.plan.declined

    for batch in (2, 4, 2):
        feed = {"x": normal(rng, 4, 3, 40), "skip": normal(rng, batch, 3, 40), "first": np.array([0])}
        assert_same(session.run(None, feed), reference.run(None, feed), (1e-4, 1e-4))


# A transform has a longest length here, which the program checks after it has written `next`.
STATEFUL = """g (float[4] state, float[1, 4, 1] x, int64 length) => (float[4] next, float[1, 1, 1] y) {
    next = Add(state, state)
    [dft] spectrum = DFT(x, length)
    y = ReduceMax(spectrum, axes)
}"""


@pytest.mark.parametrize("driver", ["vulkan", "mlx"])
def test_the_cpu_provider_takes_over_on_other_back_ends(rng, monkeypatch, driver):
    if not (find_spec("mlx") if driver == "mlx" else discovery.list_gpus(driver)):
        pytest.skip(f"there is no {driver}")
    monkeypatch.setattr("ortkiln.operators.fourier.LONGEST", 16)
    model = parse(STATEFUL, axes=np.array([1, 2]))
    session = our_session(model, fallback=True, driver=driver, cache=0)
    feed = {"state": normal(rng, 4), "x": normal(rng, 1, 4, 1), "length": np.array(32)}
    assert not session.plan.declined

    assert_same(session.run(None, feed), cpu_session(model).run(None, feed))
    with pytest.raises(Fail, match=r"DFT node 'dft'.*The CPU provider refuses too"):
        session.run(None, feed | {"length": np.array(0)})


def test_the_cpu_provider_takes_over_a_stopped_program_unless_its_inputs_are_overwritten(rng, monkeypatch):
    monkeypatch.setattr("ortkiln.operators.fourier.LONGEST", 16)
    model = parse(STATEFUL, axes=np.array([1, 2]))
    session = our_session(model, fallback=True, cache=0)
    feed = {"state": normal(rng, 4), "x": normal(rng, 1, 4, 1), "length": np.array(32)}
    assert not session.plan.declined

    assert_same(session.run(None, feed), cpu_session(model).run(None, feed))

    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    binding.bind_output("next", "cpu", 0, np.float32, [4], feed["state"].ctypes.data)
    binding.bind_output("y")
    with pytest.raises(RuntimeError, match="DFT node 'dft'"):
        session.run_with_iobinding(binding)
