import gc
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ortkiln import InputError
from provider.support import SUPPORTED, SUPPORTED_RESULT, X, create, run_script


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_concurrent_runs_keep_their_results_apart():
    session = create(SUPPORTED)

    def run(size):
        x = np.arange(size, dtype=np.float32)
        return all(np.array_equal(session.run(None, {"x": x})[0], 2 * x) for _ in range(20))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(run, range(32)))


@pytest.fixture
def through_python():
    """Runs enter Python, as if they fitted no variant."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ortkiln.runtime.runner.Runner.native_programs", [])
        yield


def test_a_failed_run_raises_and_leaves_the_session_usable(provider_module, monkeypatch, through_python):
    session = create(SUPPORTED)

    with monkeypatch.context() as patch, pytest.raises(Exception, match="node 'a' dislikes this"):
        patch.setattr(provider_module.PartitionKernel, "compute", raising(InputError("node 'a' dislikes this")))
        session.run(None, {"x": X})

    assert session.get_providers()[0] == "IREE"
    assert session.run(None, {"x": X})[0].tolist() == SUPPORTED_RESULT


def test_an_interrupt_while_planning_reaches_the_caller(provider_module, monkeypatch, interruptible):
    monkeypatch.setattr(provider_module, "find_plan", raising(KeyboardInterrupt))

    with pytest.raises(KeyboardInterrupt):
        create(SUPPORTED, fallback=True)


def test_an_interrupt_while_running_reaches_the_caller(provider_module, monkeypatch, interruptible, through_python):
    session = create(SUPPORTED)

    def interrupt_once(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(provider_module.PartitionKernel, "compute", interrupt_once)

    with pytest.raises(KeyboardInterrupt):
        session.run(None, {"x": X})
    assert session.run(None, {"x": X})[0].tolist() == SUPPORTED_RESULT


def test_a_session_frees_its_kernels():
    session = create(SUPPORTED)
    session.run(None, {"x": X})
    from ortkiln.provider import hooks

    [kernel] = map(weakref.ref, [*hooks._providers.values()][-1].kernels.values())

    del session
    gc.collect()

    assert kernel() is None


def test_the_process_exits_cleanly_with_live_sessions(tmp_path):
    script = """
        import atexit
        atexit.register(lambda: assert_works(sys.kept))
        ortkiln.register()
        session, sys.kept = open_session(), open_session()
        assert_works(session)
    """

    assert run_script(script, tmp_path).stderr == ""


def test_the_provider_s_modules_refuse_an_import_before_registration(tmp_path):
    script = """
        import pytest
        with pytest.raises(ImportError, match="register"):
            import ortkiln.provider.hooks
        ortkiln.register()
        assert_works(open_session())
    """
    run_script(script, tmp_path)
