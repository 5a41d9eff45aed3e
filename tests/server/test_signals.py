"""Ctrl-C and other signals, exit, and child processes that die or hang."""

import sys

import pytest

import ortkiln
from ortkiln.backends.gpu import discovery
from ortkiln.backends.iree import toolchain


@pytest.mark.parametrize("driver", ["local-task", "vulkan"])
def test_the_first_signal_stops_an_endless_loop_with_what_its_handler_raises(script, driver):
    if driver == "vulkan" and not any(d.usable for d in ortkiln.devices() if d.backend == "iree-vulkan"):
        pytest.skip("there is no Vulkan device")
    script(f"""
        session = our_session(COUNTER, driver={driver!r})
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))

        for _ in range(2):
            stopped_by(KeyboardInterrupt, lambda: count(session, 2**60))
        assert stopped_by(SystemExit, lambda: count(session, 2**60), signal.SIGTERM).code == 7

        assert count(session, 1000) == 1000 and sys.getprofile() is None
    """)


def test_ctrl_c_at_any_moment_raises_once_and_repeats_no_run(script, amount):
    script(f"""
        session, api, handled = serve(), ortkiln.Session(LAYERS, "iree-cpu"), []
        x, _ = case(LARGE)
        del ortkiln.provider.kernel.PartitionKernel.compute  # which would be called to repeat a run

        def interrupt(*_):
            handled.append(True)
            raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        for attempt in range({amount(100, 3000)}):
            feed = {{"x": x[: LARGE if attempt % 3 else SMALL]}}
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * (attempt % 97 + 1))
                while True:
                    session.run(None, feed) if attempt % 2 else api.run(feed)
            except KeyboardInterrupt:
                assert handled.pop() and not handled
            check(session)
    """)


def test_ctrl_c_stops_a_compilation_and_the_search_for_gpus_and_leaves_no_child(script):
    script("""
        from ortkiln.backends.gpu import discovery
        from ortkiln.backends.iree import toolchain

        def child_runs():
            while not psutil.Process().children():
                time.sleep(0.01)
            time.sleep(0.05)

        def interrupt(module, name, work):
            tool = getattr(module, name)
            setattr(module, name, lambda *_: [sys.executable, "-c", "import time; time.sleep(1000)"])
            stopped_by(KeyboardInterrupt, work, when=child_runs)
            assert not psutil.Process().children()
            setattr(module, name, tool)

        ort.set_default_logger_severity(4)
        interrupt(discovery, "_tool", ortkiln.register)
        ortkiln.register()
        interrupt(toolchain, "command", lambda: our_session(LAYERS, cache=0))
        interrupt(toolchain, "command", lambda: our_session(LAYERS, cache=0, fallback=True))
        interrupt(toolchain, "command", lambda: ortkiln.Session(LAYERS, ["iree-cpu", "cpu"], cache=False))
        session = our_session(BROADCAST, cache=0)
        interrupt(toolchain, "command", lambda: broadcast(session))
        broadcast(session)
        serve()
    """)


def test_registering_again_and_again_beside_running_sessions_and_exit(script, amount):
    script(f"""
        sys.kept = [serve(), serve(threads=3), ortkiln.Session(LAYERS, "iree-cpu").prepare({{"x": case(LARGE)[0]}})]
        with beside(lambda: check(sys.kept[0]), 2):
            for _ in range({amount(5, 200)}):
                ort.unregister_execution_provider_library("IREE")
                check(sys.kept[1])
                serve()
        sys.kept[2].run()
    """)


def test_registering_while_other_threads_register_and_use_onnx_runtime(script):
    script("""
        from helpers import cpu_session

        with beside(lambda: check(cpu_session(LAYERS))), beside(lambda: serve() and None, 3):
            serve()
    """)


def test_a_compiler_that_is_killed_during_a_run_costs_a_warning(monkeypatch, tmp_path, capfd):
    from provider.support import create
    from server.workloads import BROADCAST, broadcast

    session = create(BROADCAST, fallback=True, cache_dir=str(tmp_path))
    monkeypatch.setattr(toolchain, "command", lambda *_: [sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"])

    broadcast(session)

    assert "stopped with status -9); the CPU provider runs it" in capfd.readouterr().err


@pytest.mark.parametrize("fault", ["kill -9 $$", "exec sleep 1000"])
def test_a_broken_driver_costs_a_warning_and_hides_no_other(monkeypatch, fault):
    report = r"# --device=hip://a\n# Radeon\n#\n"
    tool = f"""case $0 in *=hip) printf '{report}';; *=metal|*=vulkan) exit 1;; *) {fault};; esac"""
    monkeypatch.setattr(discovery, "_tool", lambda: ["sh", "-c", tool])
    monkeypatch.setattr(discovery, "_TIMEOUT", 0.1)
    monkeypatch.setattr(discovery, "_SECOND_TIMEOUT", 2)

    with pytest.warns(UserWarning, match="the cuda driver crashed or did not answer") as warnings:
        assert [gpu.name for gpu in discovery._search()] == ["Radeon"]
    assert len(warnings) == 1


def test_a_frozen_program_without_iree_s_tools_has_no_gpus(monkeypatch):
    monkeypatch.setattr(discovery, "find_spec", lambda name: None)

    assert discovery._search() == ()
