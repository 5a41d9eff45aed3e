"""After a fork a new session works, and an inherited one works or fails clearly, whatever other threads were doing."""

import os

import pytest

import ortkiln
from server.workloads import LAYERS, SMALL, case


def test_workers_of_a_pre_forking_server_use_drop_or_ignore_what_they_inherit(script):
    script("""
        import ctypes, multiprocessing

        # In a child, ONNX Runtime hangs when it releases a plain session with a pool, whatever the provider.
        sessions = [serve(threads=1), serve(driver="local-sync", threads=1), ortkiln.Session(LAYERS, "iree-cpu")]
        prepared = ortkiln.Session(LAYERS, "iree-cpu", threads=2).prepare({"x": case(LARGE)[0]})
        check(sessions[-1])
        time.sleep(0.2)  # ONNX Runtime's own workers fall asleep.

        def use(*_):
            for session in [*sessions, serve()]:
                check(session)
            assert np.array_equal(prepared.run()["y"], case(LARGE)[1])

        profiled = ortkiln.Session(LAYERS, "iree-cpu", profiling=True)
        in_fork(lambda: None)
        assert profiled.end_profiling().exists()
        in_fork(sessions.clear)
        in_fork(lambda: (use(), in_fork(use), use()))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(use, range(2))
        os.fork = ctypes.PyDLL(None).fork  # as uWSGI forks, without telling Python
        in_fork(lambda: (use(), sessions.clear()), finalize=False)
        use()
    """)


def test_a_child_runs_an_inherited_session_without_the_pool_s_threads(script):
    script("""
        session = serve(threads=3)
        in_fork(lambda: check(session), finalize=False)
    """)


def test_a_parallel_session_refuses_to_run_after_a_fork(monkeypatch):
    session, (x, _) = ortkiln.Session(LAYERS, "cpu", parallel_execution=True), case(SMALL)
    prepared = session.prepare({"x": x})

    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)
        for run in (lambda: session.run({"x": x}), prepared.run):
            with pytest.raises(ortkiln.Error, match="cannot run after a fork"):
                run()


def test_a_fork_while_other_threads_run_and_create_sessions(script, amount):
    script(f"""
        session = serve()
        with beside(lambda: check(session), 2), beside(lambda: serve(threads=3) and None):
            for _ in range({amount(8, 200)}):
                in_fork(lambda: (check(session), serve(threads=3)), finalize=False)
    """)


def test_a_fork_while_another_thread_multiplies_weights(script):
    script("""
        weights = np.ones((600, 600), np.float32)
        model = parse("g (float[600] x) => (float[600, 600] y) { p = MatMul(w, w)  y = Add(p, x) }", w=weights)

        def load():
            assert (our_session(model).run(None, {"x": weights[0]})[0] == 601).all()

        load()
        with beside(load):
            for _ in range(12):
                in_fork(load, finalize=False)
    """)


def test_a_fork_while_another_thread_compiles(script):
    """That thread holds the session's lock, the cache's file lock and a temporary folder."""
    script("""
        from ortkiln.backends.iree import toolchain

        session, command = our_session(BROADCAST, cache_dir="cache"), toolchain.command
        started, forked, parent = threading.Event(), threading.Event(), os.getpid()

        def held_up(*arguments):
            if os.getpid() == parent:
                started.set()
                forked.wait()
            return command(*arguments)

        toolchain.command = held_up
        with beside(lambda: broadcast(session)):
            started.wait()
            in_fork(lambda: None)
            os.register_at_fork(after_in_parent=forked.set)
            in_fork(lambda: broadcast(session))
    """)


def test_a_fork_while_another_thread_registers_or_imports(script):
    script("""
        from ortkiln.backends.gpu import discovery

        reached = threading.Semaphore(0)

        def pause(*_):
            reached.release()
            time.sleep(0.3)
            return ()

        discovery._search = pause
        with beside(ortkiln.register):
            reached.acquire()
            in_fork(serve)

        def pause_in_import(event, arguments):
            if event == "import" and arguments[0] == "ortkiln.backends.cpu.weights" and os.getpid() == parent:
                pause()

        parent = os.getpid()
        sys.addaudithook(pause_in_import)
        with beside(lambda: serve() and None):
            reached.acquire()
            in_fork(serve)
    """)


def test_a_forked_process_is_told_that_it_cannot_use_its_parent_s_gpu(script):
    if not any(device.usable for device in ortkiln.devices() if device.backend == "iree-vulkan"):
        pytest.skip("there is no Vulkan device")
    script("""
        import pytest

        ortkiln.register()
        in_fork(lambda: serve(driver="vulkan"))
        sessions = [serve(driver="vulkan")]

        def refused():
            for work in (lambda: check(sessions[0]), lambda: serve(driver="vulkan")):
                with pytest.raises(Exception, match="was opened before this process was forked"):
                    work()
            serve()

        with beside(lambda: check(sessions[0])):
            in_fork(refused, finalize=False)  # At exit, Mesa would join threads that it no longer has.
            in_fork(sessions.clear)
    """)
