"""The CPU provider answers runs that fit no variant, while the general variant compiles."""

import gc
import os
import sys
import threading
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import ortkiln
from helpers import assert_same, our_session, parse
from ortkiln.backends.gpu import discovery
from ortkiln.background import BackgroundTask
from ortkiln.errors import ModelError
from ortkiln.runtime import fallback, general
from processes import run

W = np.eye(40, dtype=np.float32) * 2
MODEL = parse(
    "g (float[N, 40] a, float[M, 40] b) => (float[?, 40] y) { [join] both = Add(a, b)  y = MatMul(both, w) }", w=W
)


def feed(n, m):
    return {name: np.arange(rows * 40, dtype=np.float32).reshape(rows, 40) for name, rows in {"a": n, "b": m}.items()}


def assert_broadcasts(session, rows=3):
    inputs = feed(rows, 1)
    assert_same(session.run(None, inputs), [(inputs["a"] + inputs["b"]) * 2])


def serving_session(**options):
    session = our_session(MODEL, fallback=True, background_compile=1, **options)
    assert not session.plan.declined
    return session


def tasks():
    return [thread for thread in threading.enumerate() if isinstance(thread, BackgroundTask)]


def finish_tasks():
    for task in tasks():
        task.join()


def stall_compiler(folder):
    """Puts a compiler in place that never ends. The function returned waits for it to start, and gives its process."""
    os.mkfifo(pipe := Path(folder, "started"))
    script = f"import os, signal; open({str(pipe)!r}, 'w').write(str(os.getpid())); signal.pause()"
    patch = mock.patch("ortkiln.backends.iree.toolchain.command", return_value=[sys.executable, "-c", script])
    return patch, lambda: psutil.Process(int(pipe.read_text()))


@pytest.fixture
def held_build():
    """A spy on the building of general variants, which waits for its event `go`."""
    go, build = threading.Event(), general.build_variant
    with mock.patch.object(general, "build_variant", side_effect=lambda *args: go.wait() and build(*args)) as spy:
        spy.go = go
        yield spy
        go.set()
        finish_tasks()


@pytest.mark.parametrize("driver", ["local-task", "vulkan", "mlx"])
def test_the_cpu_provider_answers_until_the_general_variant_takes_over(held_build, driver, capfd):
    if driver == "mlx":
        pytest.importorskip("mlx.core")
    elif driver == "vulkan" and not discovery.list_gpus(driver):
        pytest.skip("there is no Vulkan device")
    session, nested = serving_session(driver=driver), weakref.WeakSet()
    run_nested = fallback._Session.run

    with mock.patch.object(fallback._Session, "run", lambda self, feeds: nested.add(self) or run_nested(self, feeds)):
        for rows in (3, 5, 3):
            assert_broadcasts(session, rows)
        assert nested
        held_build.go.set()
        finish_tasks()
        assert not nested
        with mock.patch.object(fallback, "_Session", None):
            assert_broadcasts(session, 7)

    assert held_build.call_count == 1
    assert "ortkiln" not in capfd.readouterr().err


def test_later_runs_enter_no_python():
    assert_broadcasts(session := serving_session())
    finish_tasks()
    assert_broadcasts(session)

    with mock.patch("ortkiln.provider.kernel.PartitionKernel.compute", None):
        assert_broadcasts(session, 9)


def test_an_invalid_run_compiles_nothing(held_build):
    with pytest.raises(Fail, match="'join'"):
        serving_session().run(None, feed(3, 2))

    assert not tasks()
    assert not held_build.called


def test_a_run_waits_if_the_cpu_provider_lacks_a_kernel():
    with mock.patch.object(fallback, "_Session", side_effect=ModelError("no kernel")):
        assert_broadcasts(serving_session())


def test_a_failure_to_load_is_told_by_a_later_run_and_not_repeated():
    session = serving_session()

    with (
        mock.patch("ortkiln.backends.cpu.executor.load_weights", side_effect=MemoryError) as load,
        mock.patch("ortkiln.provider.api.encode", side_effect=str.encode) as logged,
    ):
        for _ in range(3):
            assert_broadcasts(session)
            finish_tasks()

    assert load.call_count == logged.call_count == 1
    assert "MemoryError" in logged.call_args.args[0]


def test_a_warning_of_the_compilation_is_logged_by_a_run(tmp_path):
    session, threads = serving_session(cache_dir=tmp_path), []

    with (
        mock.patch("ortkiln.artifacts.cache.write_atomically", side_effect=OSError),
        mock.patch("ortkiln.provider.api.encode", lambda text: threads.append(threading.current_thread()) or b""),
    ):
        assert_broadcasts(session)
        finish_tasks()
        assert_broadcasts(session)

    assert threads == [threading.current_thread()]


def test_only_a_session_that_serves_answers_from_the_cpu_provider():
    with mock.patch.object(fallback, "_Session", wraps=fallback._Session) as nested:
        assert ortkiln.check(MODEL, feed(3, 1)).ok
        assert not nested.called

        ortkiln.Session(MODEL, backend=["iree-cpu", "cpu"]).run(feed(3, 1))
        assert nested.called


@pytest.mark.skipif(sys.platform == "win32", reason="it needs fork and named pipes")
class TestNeverInTheWay:
    def test_releasing_sessions_ends_their_compilations(self, tmp_path, monkeypatch):
        first, queued = serving_session(cache_dir=tmp_path / "cache"), serving_session(cache_dir=tmp_path / "cache")
        (scratch := tmp_path / "scratch").mkdir()
        monkeypatch.setattr("tempfile.tempdir", str(scratch))
        stalled, wait_for_compiler = stall_compiler(tmp_path)

        with stalled:
            assert_broadcasts(first)
            compiler = wait_for_compiler()
            assert_broadcasts(queued)
            del queued
            gc.collect()
            assert len(tasks()) == 1
            del first
            gc.collect()

        assert not tasks()
        assert not compiler.is_running()
        assert [*scratch.iterdir(), *(tmp_path / "cache").glob("*.lock")] == []

    def test_a_forked_process_compiles_for_itself_and_exits_leave_nothing(self, tmp_path):
        (scratch := tmp_path / "scratch").mkdir()
        script = f"""
import multiprocessing
from runtime.test_background import *

def take_over():
    stalled.stop()
    assert_broadcasts(session)
    finish_tasks()
    with mock.patch.object(fallback.CpuRunner, "run", None):
        assert_broadcasts(session)

def leave():
    assert_broadcasts(session)
    print(wait_for_compiler().pid, flush=True)

sys.session = session = serving_session(cache=0, threads=1)
stalled, wait_for_compiler = stall_compiler({str(tmp_path)!r})
stalled.start()
leave()
for target in (take_over, leave):
    (child := multiprocessing.get_context("fork").Process(target=target)).start()
    child.join()
    assert child.exitcode == 0
assert len(tasks()) == 1
"""
        tests = Path(__file__).parents[1]

        done = run(sys.executable, "-W", "ignore", "-c", script, PYTHONPATH=tests, TMPDIR=scratch)

        assert done.stderr == ""
        assert [psutil.pid_exists(int(process)) for process in done.stdout.split()] == [False, False]
        assert list(scratch.glob("ortkiln-*")) == []
