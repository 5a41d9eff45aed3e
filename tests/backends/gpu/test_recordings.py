"""A run with recent sizes and buffers submits the commands that were recorded for them."""

import gc
import weakref

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from backends.gpu.test_binding import empty, needs_vulkan, on_device, run_bound
from helpers import assert_same, cpu_session, normal, our_session, parse
from ortkiln.backends.iree import recordings
from ortkiln.backends.iree.runtime import HostProgram
from ortkiln.provider import pool

pytestmark = needs_vulkan
LAYERS = "g (float[N, 8] x) => (float[N, 8] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }"


@pytest.fixture
def replays(monkeypatch):
    """For each run, whether it was replayed."""
    seen, call = [], HostProgram._call

    def watch(program, function, arguments):
        seen.append(function is program._replay)
        return call(program, function, arguments)

    monkeypatch.setattr(HostProgram, "_call", watch)
    return seen


def agree(model, *feeds):
    ours, theirs = our_session(model, driver="vulkan"), cpu_session(model)
    for feed in feeds:
        assert_same(ours.run(None, feed), theirs.run(None, feed))


def test_commands_are_replayed_on_new_data_until_a_slot_grows(rng, replays):
    rows = [9, 9, 9, 6, 6, 9, 40, 9, 9]

    agree(parse(LAYERS, w=normal(rng, 8, 8)), *({"x": normal(rng, count, 8)} for count in rows))

    assert replays == [False, False, True, False, True, True, False, False, True]


def test_only_the_latest_recordings_are_kept(rng, replays, monkeypatch):
    monkeypatch.setattr(recordings, "_MOST_RECORDINGS", 2)
    rows = [9, 5, 6, 5, 7, 5, 6]

    agree(parse(LAYERS, w=normal(rng, 8, 8)), *({"x": normal(rng, count, 8)} for count in rows))

    assert replays == [False, False, False, True, False, True, False]


def test_sizes_that_come_from_data_are_read_in_every_run(replays):
    model = parse("g (float[4] x) => (int64[1, ?] y) { y = NonZero(x) }")

    agree(model, *({"x": np.float32(x)} for x in [[1, 1, 1, 1], [1, 0, 1, 0], [0, 0, 0, 1], [0, 1, 1, 1]]))

    assert replays == [False] * 4


def test_a_replayed_run_still_checks_its_indices(rng, replays):
    table = normal(rng, 6, 4)
    session = our_session(parse("g (int64[2] i) => (float[2, 4] y) { y = Gather(w, i) }", w=table), driver="vulkan")
    for _ in range(2):
        session.run(None, {"i": np.array([0, 1])})

    with pytest.raises(InvalidArgument):
        session.run(None, {"i": np.array([0, 6])})

    assert_same(session.run(None, {"i": np.array([5, 2])}), [table[[5, 2]]])
    assert replays[2:] == [True, True]


def test_bound_values_have_their_own_recordings_which_do_not_keep_them_alive(rng, replays, monkeypatch):
    kept, keep = [], recordings.RecordedRuns.keep

    def watch(owner, *arguments):
        keep(owner, *arguments)
        kept.extend(map(weakref.ref, owner._kept.values()))

    monkeypatch.setattr(recordings.RecordedRuns, "keep", watch)
    model, arrays = parse(LAYERS, w=normal(rng, 8, 8)), [normal(rng, 3, 8) for _ in range(2)]
    session, values, output = our_session(model, driver="vulkan"), list(map(on_device, arrays)), empty((3, 8))

    for turn in [0, 0, 1, 0, 1]:
        run_bound(session, {"x": values[turn]}, {"y": output})
        assert_same([output.numpy()], cpu_session(model).run(None, {"x": arrays[turn]}))
    assert replays == [False, False, False, True, True]

    monkeypatch.setattr(pool, "_MOST_IDLE_BYTES", 0)
    values.clear()
    gc.collect()
    assert kept and not any(recording() for recording in kept)
