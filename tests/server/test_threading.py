"""ONNX Runtime's settings decide which threads work."""

import os

import pytest

from provider.support import needs_ort

IMPORT = "from server.controls import *"


def test_the_pool_and_our_share_of_it_limit_the_threads_that_work(script):
    script(f"""
        {IMPORT}
        def share(pool, **provider):
            return share_of_other_threads(open_session(LAYERS, provider, intra_op_num_threads=pool))

        assert share(1, threads="4") < 0.05
        assert share(4, threads="1") < 0.05
        assert share(4, threads="4", driver="local-sync") < 0.05
        assert share(2, threads="2") > 0.05
    """)


def test_a_global_pool_works_for_us_and_its_runs_can_be_terminated(script):
    script(f"""
        {IMPORT}
        ort.capi._pybind_state.set_global_thread_pool_sizes(2, 1)
        check(open_session(LAYERS, {{"threads": "2"}}, use_per_session_threads=False))

        options = run_options()
        terminate(begin(open_session(use_per_session_threads=False), options), options)
    """)


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="it pins two threads apart")
def test_a_pinned_caller_shares_its_work_with_workers_that_are_pinned_elsewhere(script):
    script(f"""
        {IMPORT}
        own, other, *_ = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {{own}})
        entries = {{"session.intra_op_thread_affinities": str(other + 1), "session.intra_op.allow_spinning": "0"}}
        options = session_options(entries=entries)
        options.intra_op_num_threads = 2

        assert share_of_other_threads(ort.InferenceSession(LAYERS.SerializeToString(), options)) > 0.05
    """)


@needs_ort(32, "ONNX Runtime may ignore the variable")
def test_the_environment_variable_sizes_the_pool_of_a_session_without_threads(script):
    script(f"""
        {IMPORT}
        os.environ["ORT_INTRA_OP_NUM_THREADS"] = "1"

        assert share_of_other_threads(ortkiln.Session(LAYERS, "iree-cpu")._runner.session) < 0.05
    """)
