import json
import sys

import numpy as np
import onnx
import pytest

import ortkiln
from helpers import assert_same, cpu_session, normal, our_session, parse
from ortkiln.backends.gpu.discovery import list_gpus
from processes import run

pytestmark = pytest.mark.skipif(not list_gpus("vulkan"), reason="there is no Vulkan device")

MODEL = """
g (float[N, 16] x, int64 trips) => (float[N, 8] y) {
    a = Loop(trips, "", x) <body = inside (int64 i, bool go, float[N, 16] v) => (bool on, float[N, 16] next) {
        on = Identity(go)
        [soft] next = Softmax(v)
    }>
    [product] y = MatMul(a, w)
}"""
WITHOUT_COMPILER = "import sys; sys.modules['iree.compiler'] = None; from ortkiln.cli import main; main(sys.argv[1:])"


def test_a_profiled_run_times_each_call_and_gives_the_same_answer(rng):
    model, timeline = parse(MODEL, w=normal(rng, 16, 8)), []
    session = our_session(model, driver="vulkan", timeline=timeline)

    for rows, trips in [(5, 3), (2, 0)]:
        feeds = {"x": normal(rng, rows, 16), "trips": np.array(trips)}
        assert_same(session.run(None, feeds), cpu_session(model).run(None, feeds))

        *softmaxes, product = kernels = timeline[-1].kernels()
        assert [(kernel.kind, kernel.shape) for kernel in softmaxes] == [("Softmax", (rows, 16))] * trips
        assert (product.shape, product.depth, product.operations) == ((rows, 8), 16, 2 * rows * 16 * 8)
        assert product.bytes == 4 * (rows * 16 + 16 * 8 + rows * 8) and "product" in product.node
        times = [time for kernel in kernels for time in (kernel.start, kernel.start + kernel.seconds)]
        assert (times := [timeline[-1].start, *times, timeline[-1].end]) == sorted(times)


def test_a_compiled_model_is_profiled_without_a_compiler(rng, tmp_path):
    source, compiled = tmp_path / "source.onnx", tmp_path / "compiled.onnx"
    onnx.save(parse("g (float[3, 16] x) => (float[3, 8] y) { y = MatMul(x, w) }", w=normal(rng, 16, 8)), source)
    ortkiln.compile(source, compiled, "iree-vulkan")

    command = "profile", compiled, "--backend", "iree-vulkan", "--json"
    result = run(sys.executable, "-c", WITHOUT_COMPILER, *command, ORTKILN_CACHE_DIR=tmp_path / "cache")

    [kernel] = json.loads(result.stdout)["kernels"]
    assert (kernel["shape"], kernel["operations"]) == ([3, 8], 2 * 3 * 16 * 8)
