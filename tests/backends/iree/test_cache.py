import subprocess
import sys

import numpy as np
import onnx
import pytest

from helpers import assert_matches_reference, normal, parse
from ortkiln.backends.iree import toolchain
from ortkiln.targets import TARGETS


@pytest.fixture(autouse=True)
def _needs_the_compiler(request):
    if request.config.getoption("--interpret"):
        pytest.skip("nothing is compiled")


def layer(rng, scale=2.0, columns=5):
    text = f"g (float[M, 3] x) => (float[M, {columns}] y) {{ p = MatMul(x, w)  y = Mul(p, scale) }}"
    return parse(text, w=normal(rng, 3, columns), scale=np.float32(scale))


def was_cached(model, rng, folder, **options):
    plan = assert_matches_reference(model, x=normal(rng, 4, 3), options={"cache_dir": folder, **options})
    return plan.partitions[0].cached


def test_the_key_covers_the_code_but_not_the_weights_or_threads(rng, tmp_path):
    assert not was_cached(layer(rng), rng, tmp_path)
    assert was_cached(layer(rng), rng, tmp_path, threads=3)
    assert not was_cached(layer(rng, scale=3), rng, tmp_path)
    assert not was_cached(layer(rng, columns=6), rng, tmp_path)
    for other in [target.name for target in TARGETS if target.runs_here][1:2]:
        assert not was_cached(layer(rng), rng, tmp_path, target_cpu=other)


SECOND_PROCESS = """
import subprocess, sys, numpy as np, onnxruntime as ort, ortkiln
ortkiln.register()
subprocess.Popen = None
options = ort.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
session = ort.InferenceSession(sys.argv[1], options, providers=[("IREE", {"cache_dir": sys.argv[2]})])
print(session.get_providers()[0], session.run(None, {"x": np.ones((2, 3), "f")})[0].shape)
"""


def test_a_second_process_does_not_start_the_compiler(rng, tmp_path):
    onnx.save(model := layer(rng), path := tmp_path / "model.onnx")
    was_cached(model, rng, tmp_path / "cache")

    printed = subprocess.check_output([sys.executable, "-c", SECOND_PROCESS, path, tmp_path / "cache"], text=True)

    assert printed == "IREE (2, 5)\n"


def test_a_damaged_entry_is_rebuilt(rng, tmp_path):
    was_cached(layer(rng), rng, tmp_path)
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100] + bytes(100 * [1]))

    assert not was_cached(layer(rng), rng, tmp_path)
    assert was_cached(layer(rng), rng, tmp_path)
    assert list(tmp_path.iterdir()) == [entry]


def test_a_cache_that_cannot_be_written_does_not_cost_the_run(rng, tmp_path):
    (tmp_path / "file").touch()

    assert not was_cached(layer(rng), rng, tmp_path / "file" / "cache")


@pytest.mark.parametrize(
    ("script", "reason"),
    [("import os; os.abort()", "stopped with status"), ("import time; time.sleep(60)", "compile_timeout")],
)
def test_a_compiler_that_crashes_or_hangs_leaves_the_nodes_on_the_cpu(rng, tmp_path, monkeypatch, script, reason):
    monkeypatch.setattr(toolchain, "command", lambda *_: [sys.executable, "-c", script])
    options = {"fallback": True, "cache_dir": tmp_path, "compile_timeout": 2}

    plan = assert_matches_reference(layer(rng), x=normal(rng, 4, 3), options=options)

    assert not plan.partitions
    assert [reason in decline.reason for decline in plan.declined] == [True, True]


def test_a_timeout_is_remembered_until_a_longer_one_is_given(rng, tmp_path, monkeypatch):
    model, starts, hang = layer(rng), [], [sys.executable, "-c", "import time; time.sleep(60)"]

    def open_with(timeout):
        options = {"fallback": True, "cache_dir": tmp_path, "compile_timeout": timeout}
        return assert_matches_reference(model, x=normal(rng, 4, 3), options=options)

    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "command", lambda *_: starts.append(1) or hang)
        plans = [open_with(timeout) for timeout in (0.2, 0.2, 0.1)]

    assert len(starts) == 1
    assert all("a longer one tries again" in plan.declined[0].reason for plan in plans[1:])
    assert open_with(600).partitions and open_with(0.1).partitions
