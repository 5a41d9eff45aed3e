"""Sessions with ONNX Runtime's own settings, and ways to see what their threads do."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort

from provider.support import session_options
from server.workloads import COUNTER, case

ENDLESS = {"trips": np.array(2**60), "x": np.zeros(4, np.float32)}
# The first part shows that the node had begun, and that ONNX Runtime did not see the flag by itself.
TERMINATED = "Status Message: Exiting due to terminate flag being set to true."
background = ThreadPoolExecutor(4)


def open_session(model=COUNTER, provider=None, **attributes):
    options = session_options(entries={"session.intra_op.allow_spinning": "0"}, **provider or {})
    for name, value in {"log_severity_level": 4, **attributes}.items():
        setattr(options, name, value)
    return ort.InferenceSession(model.SerializeToString(), options)


def run_options(**attributes):
    options = ort.RunOptions()
    for name, value in attributes.items():
        setattr(options, name, value)
    return options


def let_work(unless=lambda: False):
    """Waits until the process has computed for a while, however busy the machine is."""
    end = time.process_time() + 0.15
    while time.process_time() < end and not unless():
        time.sleep(0.01)


def begin(session, options, feed=ENDLESS):
    run = background.submit(session.run, None, feed, options)
    let_work(unless=run.done)
    assert not run.done(), run.result()
    return run


def terminate(run, options):
    options.terminate = True
    assert TERMINATED in str(run.exception()), run.exception()


def share_of_other_threads(session):
    """Their CPU time in runs of LAYERS, over the caller's."""
    feed = {"x": case(20_000)[0]}
    session.run(None, feed)
    everyone, own = time.process_time(), time.thread_time()
    while time.thread_time() < own + 0.2:
        session.run(None, feed)
    return (time.process_time() - everyone) / (time.thread_time() - own) - 1
