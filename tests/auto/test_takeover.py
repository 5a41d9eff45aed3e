"""What a program sees. A jury stands in for the trials, which test_trials.py runs."""

import gc
import multiprocessing
import os
import pickle
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession

import ortkiln
from helpers import normal, parse
from ortkiln.auto.verdicts import Lap
from provider.support import run_script
from takeovers import eventually, is_ours, reason, restart

pytestmark = pytest.mark.usefixtures("jury")
CPU = "CPUExecutionProvider"


def doubles(session, x):
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], 2 * x)
    return session


def moved(model, x, *arguments, **keywords):
    ortkiln.enable(wait=True)
    session = doubles(InferenceSession(model, *arguments, **keywords), x)
    assert is_ours(session), ortkiln.report()
    return doubles(session, x)


def break_runs(session):
    class Broken:
        def __getattr__(self, name):
            raise RuntimeError("Non-zero status code returned while running a node")

    session._sess.native.session = Broken()


def test_nothing_is_patched_before_enable_or_after_disable(path, x):
    classes = (InferenceSession, ort.SessionOptions, ort.IOBinding, ort.capi._pybind_state.SessionIOBinding, ort)
    before = [dict(vars(each)) for each in classes]
    session = moved(path, x)
    binding = session.io_binding()

    ortkiln.disable()

    assert [dict(vars(each)) for each in classes] == before
    assert type(session._sess) is type(InferenceSession(path)._sess)
    assert not is_ours(doubles(session, x))
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)


def test_a_session_serves_during_its_trial_and_moves_under_eight_threads(path, jury, rng):
    jury.is_open.clear()
    ortkiln.enable()
    session, stop, answers = InferenceSession(path), threading.Event(), [0] * 8
    loser = weakref.ref(session._sess.native.session)

    def call(number, x):
        while not stop.wait(0.001):
            doubles(session, x)
            answers[number] += 1

    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(call, number, normal(rng, 3, 4)) for number in range(8)]
        try:
            eventually(lambda: min(answers) > 5)
            assert (is_ours(session), reason()) == (False, "its trial goes on in the background")
            jury.is_open.set()
            eventually(lambda: is_ours(session))
            most = max(answers)
            eventually(lambda: min(answers) > most + 5 or any(each.done() for each in calls))
        finally:
            stop.set()

    assert [each.result() for each in calls] == [None] * 8
    assert jury.trials == 1
    eventually(lambda: loser() is None)
    eventually(lambda: ortkiln.report() == ((str(path), "ortkiln", "it agrees and is faster", 2, 0),))


def test_the_next_start_uses_the_winner_at_once_and_looks_the_same(path, x, jury):
    def describe(session):
        values = [(each.name, each.type, each.shape) for each in (*session.get_inputs(), *session.get_outputs())]
        threads = session.get_session_options().intra_op_num_threads
        return sorted(vars(session)), values, session.get_providers(), session.get_provider_options(), threads

    providers = ["AzureExecutionProvider", CPU]
    plain = describe(InferenceSession(path, providers=providers))
    assert describe(moved(path, x, providers=providers)) == plain
    restart()

    session = InferenceSession(path, providers=providers)

    assert is_ours(session)
    assert (describe(doubles(session, x)), jury.trials) == (plain, 1)
    assert "ortkiln" not in ort.get_available_providers()


def test_a_brief_program_does_not_pay_for_our_start(path, x, jury):
    jury.verdict = jury.verdict._replace(our_start=100)
    moved(path, x)
    restart()

    assert not is_ours(doubles(InferenceSession(path), x))
    assert "not run long enough" in reason()


def test_a_young_session_moves_only_when_it_has_lived_long_enough(path, x, jury, monkeypatch):
    jury.verdict = jury.verdict._replace(our_start=100)
    ortkiln.enable()
    young = doubles(InferenceSession(path), x)
    eventually(lambda: "not run long enough" in reason())
    assert not is_ours(young)

    monkeypatch.setattr("ortkiln.auto.cases._PATIENCE", 0.001)
    other = InferenceSession(path)
    eventually(lambda: is_ours(young) and is_ours(other))


def test_a_loser_is_remembered_and_costs_nothing_per_run(path, x, jury):
    jury.lap = Lap(1, 0.99)
    for _ in range(2):
        restart(wait=True)
        session = InferenceSession(path)
        for _ in range(20):
            doubles(session, x)

    assert (is_ours(session), reason(), jury.trials) == (False, "ortkiln is not faster", 1)
    assert session._sess.run == session._sess.native.session.run


@pytest.mark.parametrize("other", [lambda rng: normal(rng, 300, 4), lambda rng: np.zeros((3, 4), "f4")])
def test_other_inputs_get_a_trial_of_their_own(path, x, jury, rng, other):
    session = moved(path, x)
    jury.lap = Lap(0.5, 0.6)

    doubles(session, other(rng))

    assert (is_ours(session), reason(), jury.trials) == (False, "ortkiln is slower on some inputs", 2)


def test_other_options_get_a_verdict_of_their_own(path, x, jury):
    moved(path, x)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    assert not is_ours(InferenceSession(path, options))
    ortkiln.enable(winograd=0)
    assert not is_ours(InferenceSession(path))


def test_subclasses_bytes_and_many_sessions_share_a_trial(path, x, jury):
    class Picklable(InferenceSession):
        def __getstate__(self):
            return self._model_bytes

        def __setstate__(self, model):
            self.__init__(model)

    ortkiln.enable(wait=True)
    sessions = [Picklable(path.read_bytes()) for _ in range(3)]
    doubles(sessions[0], x)
    sessions.append(Picklable.__new__(Picklable))
    sessions[-1].__setstate__(sessions[0].__getstate__())

    assert all(is_ours(doubles(session, x)) for session in sessions)
    assert (jury.trials, len(ortkiln.report())) == (1, 1)
    with pytest.raises(TypeError):
        pickle.dumps(InferenceSession(path))


def test_a_deleted_session_is_freed_at_once(path, x):
    session = moved(path, x)
    native = weakref.ref(session._sess.native.session)
    gc.disable()
    try:
        del session
        eventually(lambda: native() is None)
    finally:
        gc.enable()


def test_options_are_honoured_and_never_changed(path, x, tmp_path):
    ortkiln.enable(wait=True)
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 3)
    options.optimized_model_filepath = str(optimized := tmp_path / "optimized.onnx")

    for _ in range(2):
        session = moved(path, x, options)
        assert session.get_inputs()[0].shape == [3, 4]
        assert [node.op_type for node in onnx.load(optimized).graph.node] == ["MatMul"]
        optimized.unlink()
    assert not options.has_providers()
    moved(path, x, session.get_session_options())


def test_set_providers_keeps_a_cpu_session_and_gives_up_another(path, x):
    session = moved(path, x)
    session.set_providers([CPU])
    assert is_ours(doubles(session, x))

    ortkiln.register()
    options = ort.SessionOptions()
    options.add_provider_for_devices([next(d for d in ort.get_ep_devices() if d.ep_name == "IREE")], {})
    assert not is_ours(doubles(InferenceSession(path, options), x))
    assert ortkiln.report()[-1].reason == "it runs on IREE"


def test_our_own_cpu_sessions_are_left_alone(path, x):
    ortkiln.enable(wait=True)
    ortkiln.Session(path, "cpu").run({"x": x})
    assert not ortkiln.report()


def test_sessions_that_cannot_be_copied_are_left_alone(path, x, tmp_path):
    early = ort.SessionOptions()
    ortkiln.enable(wait=True)
    supplied, profiled = ort.SessionOptions(), ort.SessionOptions()
    supplied.add_initializer("w", weight := ort.OrtValue.ortvalue_from_numpy(3 * np.eye(4, dtype="f4")))
    profiled.enable_profiling, profiled.profile_file_prefix = True, str(tmp_path / "profile")

    for options, factor in ((early, 2), (supplied, weight.numpy()[0, 0]), (profiled, 2)):
        np.testing.assert_array_equal(InferenceSession(path, options).run(None, {"x": x})[0], factor * x)

    for row, words in zip(ortkiln.report(), ("before ortkiln.enable", "program's memory", "profiled"), strict=True):
        assert row.engine == "onnxruntime" and words in row.reason


def test_a_model_from_a_pipe_reaches_the_program(dense, x):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb") as file:
            file.write(dense.SerializeToString())
        ortkiln.enable(wait=True)
        doubles(InferenceSession(f"/dev/fd/{reader}"), x)
    assert reason() == "its model is not a regular file"


def test_set_seed_keeps_a_random_model_on_onnx_runtime(path, x, jury, monkeypatch):
    monkeypatch.setattr(ort, "set_seed", (seeds := []).append)  # The real one would seed the other tests.
    jury.verdict = jury.verdict._replace(is_random=True)
    for _ in range(2):
        restart(wait=True)
        ort.set_seed(7)
        assert not is_ours(doubles(InferenceSession(path), x))
        assert "seeded" in reason()
    restart(wait=True)
    assert is_ours(InferenceSession(path))
    assert seeds == [7, 7]
    ortkiln.disable()


def test_the_sample_is_a_copy_from_before_the_run(path, x, jury):
    jury.is_open.clear()
    ortkiln.enable()
    session, buffer = InferenceSession(path), x.copy()
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        session.run(None, {"x": x[:, :2]})
    doubles(session, buffer)
    buffer[:] = 0
    jury.is_open.set()
    eventually(lambda: is_ours(session))

    [(_, feeds)] = jury.samples
    np.testing.assert_array_equal(feeds["x"], x)


def test_a_binding_keeps_its_state_across_the_move(path, x, jury):
    jury.is_open.clear()
    ortkiln.enable()
    session, buffers = InferenceSession(path), [x.copy(), np.empty_like(x)]
    bindings = [session.io_binding(), session.io_binding()]
    for binding, (source, target) in zip(bindings, (buffers, buffers[::-1]), strict=True):
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, source.ctypes.data)
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(target))

    session.run_with_iobinding(bindings[0])
    jury.is_open.set()
    eventually(lambda: is_ours(session))
    session.run_with_iobinding(bindings[1])

    np.testing.assert_array_equal(jury.samples[0][1]["x"], x)
    np.testing.assert_array_equal(buffers[0], 4 * x)


def test_ort_values_and_asynchronous_runs_move_too(path, x):
    ortkiln.enable(wait=True)
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = InferenceSession(path, options)
    for _ in range(2):
        session.run_async(None, {"x": x}, lambda results, data, error: answers.put((results[0], data, error)), 7)
        assert is_ours(session)
        np.testing.assert_equal(answers.get(timeout=60), (2 * x, 7, ""))
    [y] = session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(x)})
    np.testing.assert_array_equal(y.numpy(), 2 * x)


@pytest.mark.parametrize("change", ["delete", "rename", "overwrite", "chdir"])
def test_the_model_is_the_one_that_was_opened(path, dense, x, monkeypatch, change):
    monkeypatch.chdir(path.parent)
    ortkiln.enable(wait=True)
    session = InferenceSession(path.name)
    dense.graph.node[0].op_type = "Gemm"
    dense.graph.node[0].attribute.append(onnx.helper.make_attribute("alpha", 5.0))
    if change in ("delete", "rename"):
        path.unlink()
    if change in ("rename", "overwrite"):
        onnx.save(dense, path)
    monkeypatch.chdir("/")

    assert is_ours(doubles(doubles(session, x), x)) == (change != "overwrite")
    assert change != "overwrite" or "has changed" in reason()


def test_new_external_data_needs_a_new_trial(path, dense, x, jury):
    onnx.save(dense, path, save_as_external_data=True, location="weights", size_threshold=0)
    moved(path, x)
    (path.parent / "weights").write_bytes(np.eye(4, dtype="f4").tobytes())

    session = InferenceSession(path)

    assert not is_ours(session)
    for _ in range(2):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x)
    assert (is_ours(session), jury.trials) == (True, 2)


def test_a_run_that_fails_on_ours_is_repeated_and_ends_the_takeover(path, x):
    session = moved(path, x)
    other = InferenceSession(path)
    break_runs(session)

    assert not is_ours(doubles(session, x))
    eventually(lambda: not is_ours(other))
    restart()
    assert not is_ours(InferenceSession(path))
    assert reason() == "a run failed on ortkiln"


def test_a_failed_run_that_updates_its_input_is_not_repeated(path, x):
    session = moved(path, x)
    binding, state = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(x.copy())
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    break_runs(session)

    with pytest.raises(RuntimeError, match="Non-zero"):
        session.run_with_iobinding(binding)
    eventually(lambda: not is_ours(session))


def test_a_bad_input_gets_the_cpu_providers_error_and_changes_nothing(rng):
    text = "g (int64[n] i) => (float[n, 4] y) { r = Gather(w, i)  y = MatMul(r, w) }"
    ortkiln.enable(wait=True)
    session = InferenceSession(parse(text, w=normal(rng, 4, 4)).SerializeToString())
    session.run(None, {"i": np.arange(2)})

    with pytest.raises(Exception, match="while running Gather node"):
        session.run(None, {"i": np.array([0, 9])})
    assert is_ours(session)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_moves_the_session_that_it_inherits(path, x):
    ortkiln.enable(wait=True)
    session = InferenceSession(path)
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: os._exit(not is_ours(doubles(doubles(session, x), x))), daemon=True)

    child.start()
    child.join(120)

    assert child.exitcode == 0


def test_capture_saves_what_check_reads(path, x, tmp_path):
    ortkiln.enable(wait=True, capture=tmp_path / "captured")
    doubles(InferenceSession(path.read_bytes()), x)

    [inputs] = tmp_path.glob("captured/*/*.npz")
    np.testing.assert_array_equal(np.load(inputs)["x"], x)
    assert ortkiln.check(inputs.with_name("model.onnx"), dict(np.load(inputs)))


@pytest.mark.parametrize(
    ("options", "message"), [({"wiat": 1}, "did you mean 'wait'"), ({"cache": 0}, "'cache'"), ({"wait": 3}, "'wait'")]
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises(ortkiln.OptionError, match=message):
        ortkiln.enable(**options)


def test_the_report_is_a_table_that_spells_out_control_characters():
    report = ortkiln.Report([ortkiln.ModelReport("/a/b\x1b.onnx", "ortkiln", "it agrees", 1.5, 2e-7)])
    assert str(report).splitlines()[1].split("  ") == ["b\\x1b.onnx", "ortkiln", "1.50x", "", "2.0e-07", "it agrees"]


def test_the_takeover_s_device_is_found_by_no_search_and_runs_no_session_that_a_policy_gives_it(path, tmp_path):
    (other := tmp_path / "script").mkdir()
    script = """
        from ortkiln.auto.recipes import SessionRecipe
        from ortkiln.auto.sources import ModelSource
        ortkiln.enable()
        ours = SessionRecipe(ModelSource(PATH, None)).open({})
        from ortkiln.provider import hooks
        assert len(hooks._kernels) == 1
        assert not any("iree.driver" in device.device.metadata for device in ort.get_ep_devices())

        settings = ort.SessionOptions()
        settings.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_CPU)
        session = ort.InferenceSession(PATH, settings)
        assert (session.run(None, {"x": np.ones((3, 4), "f4")})[0] == 2).all()
        assert len(hooks._kernels) == 1 and session.get_providers() == ["CPUExecutionProvider"]
    """
    run_script(script.replace("PATH", repr(str(path))), other)
