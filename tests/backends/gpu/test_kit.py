"""A kit of one tiny network and three cases. It has no wheels, so it runs on this environment's packages."""

import json
import os
import sys

import numpy as np
import onnx
import pytest

from helpers import normal, parse
from node_suite import Case
from ortkiln.backends.gpu.discovery import list_gpus
from processes import ROOT, run

pytestmark = pytest.mark.skipif(not list_gpus("vulkan"), reason="there is no Vulkan device")

NETWORK = "g (int64[B, S] input_ids) => (float[B, S, 4] y) { x = Gather(table, input_ids) y = MatMul(x, w) }"


@pytest.fixture
def gpu_kit(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return __import__("gpu_kit")


def add_cases(gpu_kit, kit, factors):
    x, engines = np.float32([1, 2]), gpu_kit.list_engines("sm_80", "x86-64")
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, x) }").SerializeToString()
    for name, factor in factors.items():
        case = Case(model, {"x": x}, [factor * x], 1e-3, 1e-7)
        assert not gpu_kit.add_case(kit, name, case, {"vulkan": engines["vulkan"]})
    gpu_kit.add_programs(kit, engines, {})


def run_kit(kit, *arguments):
    run(sys.executable, kit / "run", kit / "out", *arguments, status=1)
    return json.loads((kit / "out" / "results.json").read_text())


def test_a_failure_and_a_wrong_answer_hide_no_other_result(gpu_kit, rng, tmp_path):
    source, kit = tmp_path / "source.onnx", tmp_path / "kit"
    onnx.save(parse(NETWORK, table=normal(rng, 30000, 4), w=normal(rng, 4, 4)), source)
    vulkan = {"vulkan": gpu_kit.list_engines("sm_80", "x86-64")["vulkan"]}
    assert not gpu_kit.add_network(kit, "minilm", source, vulkan)
    add_cases(gpu_kit, kit, {"damaged": 2, "mistaken": 3, "right": 2})
    (kit / "cases" / "damaged" / "vulkan.onnx.xz").write_bytes(b"damaged")

    results = run_kit(kit, "--only", "vulkan", "--only", "cuda-fp16")

    summary, network = results["summary"], results["vulkan"]["minilm"]
    assert (summary["failed"], summary["wrong"]) == (["vulkan cases damaged"], ["vulkan cases mistaken"])
    assert "LZMAError" in results["vulkan"]["cases"]["damaged"]["failure"]
    assert results["vulkan"]["cases"]["right"] == {"right": True}
    assert results["cuda-fp16"]["minilm"] == {"all": {"skipped": "it was not compiled"}}
    assert network["check small"]["right"] and network["time small"]["ms"] > 0
    assert network["kernels small"]["kernels"][-1]["operations"] == 2 * 128 * 4 * 4


def test_a_part_that_hangs_is_stopped(gpu_kit, tmp_path):
    add_cases(gpu_kit, tmp_path, {"endless": 2})
    (inputs := tmp_path / "cases" / "endless" / "inputs.npz").unlink()
    os.mkfifo(inputs)

    results = run_kit(tmp_path, "--only", "vulkan", "--part-seconds", "2")

    assert any("stopped after 2 s" in step.get("failure", "") for step in results["vulkan"]["cases"].values())


def test_seeded_weights_compress_and_their_rows_differ(gpu_kit, tmp_path):
    weight = sys.modules["networks"].seeded_weight("dense.weight", (1536, 384))

    gpu_kit.store(tmp_path / "weight.xz", weight.tobytes() + weight.T.tobytes())

    assert (tmp_path / "weight.xz").stat().st_size < weight.nbytes / 30
    assert np.linalg.matrix_rank(weight) == 384
