"""RunOptions.terminate. Each script would run for ever if the flag were missed."""

import pytest

IMPORT = "from server.controls import *"


@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
def test_an_endless_loop_stops_with_onnx_runtime_s_error_and_the_session_goes_on(script, mode):
    script(f"""
        {IMPORT}
        session = open_session(execution_mode=ort.ExecutionMode.{mode}, inter_op_num_threads=3)
        del ortkiln.provider.kernel.PartitionKernel.compute
        options = run_options()
        for _ in range(2):
            options.terminate = False
            terminate(begin(session, options), options)
            assert count(session, 1000) == 1000
    """)


@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
def test_other_runs_of_the_session_go_on(script, mode):
    script(f"""
        {IMPORT}
        session = open_session(execution_mode=ort.ExecutionMode.{mode}, inter_op_num_threads=4)
        options = [run_options() for _ in range(3)]
        first, second, third = (begin(session, each) for each in options)

        terminate(first, options[0])
        options[2].terminate = True
        let_work()

        assert not second.done()
        # In parallel mode, a node cannot tell its own run from an earlier one that goes on.
        assert {mode == "ORT_PARALLEL"} or "terminate flag" in str(third.exception())
        options[1].terminate = True
        # A run may still wait behind a busy thread of ONNX Runtime's, which then sees the flag by itself.
        assert all("terminate flag" in str(run.exception()) for run in (second, third))
    """)


def test_a_run_without_loops_stops_between_its_kernels(script):
    script(f"""
        {IMPORT}
        products = " ".join(f"p{{at + 1}} = MatMul(p{{at}}, p0)" for at in range(100))
        model = parse(f"g (float[N, N] p0) => (float[N, N] p100) {{{{ {{products}} }}}}")
        session, options = open_session(model, intra_op_num_threads=2), run_options()

        terminate(begin(session, options, {{"p0": np.eye(3000, dtype="f4")}}), options)

        assert session.run(None, {{"p0": np.eye(2, dtype="f4")}})[0].tolist() == [[1, 0], [0, 1]]
    """)


def test_an_asynchronous_run_and_one_in_a_forked_process_stop(script):
    script(f"""
        {IMPORT}
        session, options, errors = open_session(intra_op_num_threads=2), run_options(), []
        session.run_async(["y"], ENDLESS, lambda results, data, error: errors.append(error), None, options)
        let_work()
        options.terminate = True
        while not errors:
            time.sleep(0.01)
        assert TERMINATED in errors[0]

        options.terminate = False
        in_fork(lambda: terminate(begin(session, options), options), finalize=False)
    """)


def test_a_run_s_other_options_neither_stop_it_nor_hide_the_flag_nor_leave_a_trace(script):
    script(f"""
        {IMPORT}
        import onnx

        weights = ort.AdapterFormat()
        weights.set_parameters({{"x": ort.OrtValue.ortvalue_from_numpy(ENDLESS["x"])}})
        weights.export_adapter("adapter")
        (adapter := ort.LoraAdapter()).Load("adapter")
        COUNTER.graph.initializer.append(onnx.numpy_helper.from_array(ENDLESS["x"], "x"))  # as an adapter's are
        session, options = open_session(), run_options(logid="tagged", log_severity_level=0)
        options.add_active_adapter(adapter)
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        files = os.listdir()

        run = begin(session, options, {{"trips": ENDLESS["trips"]}})
        errors = os.dup(2)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # ONNX Runtime logs every failure of a node.
        options.terminate = True
        run.exception()
        os.dup2(errors, 2)

        assert TERMINATED in str(run.exception())
        assert os.listdir() == files
    """)
