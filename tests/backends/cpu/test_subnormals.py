"""Kernels keep subnormal numbers, unless the session asks ONNX Runtime to flush them."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from helpers import assert_matches_reference, normal, parse

TINY = (1e-4, 3e-45)  # two steps of the least subnormal


def test_subnormal_numbers_survive_elementwise_operators():
    model = parse("g (float[N] x) => (float[N] twice, bool[N] set) { twice = Add(x, x)  set = Cast<to=9>(x) }")

    assert_matches_reference(model, x=np.float32([1e-40, -1e-45, 0, 1]), tolerance=(0, 0))


def test_tiny_likelihoods_survive_a_product_and_its_epilogue(rng):
    model = parse(
        """g (float[N, 16] x, float[N, 1] cost) => (float[N, 4] likelihood) {
            product = MatMul(x, w)  score = Sub(product, cost)  likelihood = Exp(score)
        }""",
        w=normal(rng, 16, 4) / 10,
    )
    cost = np.linspace(80, 110, 4096, dtype=np.float32)[:, None]  # enough for the workers to share

    assert_matches_reference(model, x=normal(rng, 4096, 16), cost=cost, tolerance=TINY)


def test_products_and_normalizations_read_subnormal_operands(rng):
    model = parse(
        """g (float[N, 32] x) => (float[N, 8] product, float[N, 32] scaled) {
            product = MatMul(x, w)  scaled = SimplifiedLayerNormalization(x, gain)
        }""",
        w=abs(normal(rng, 32, 8)) * np.float32(1e20),
        gain=np.ones(32, np.float32),
    )

    assert_matches_reference(model, x=abs(normal(rng, 5, 32)) * np.float32(1e-40), tolerance=TINY)


def test_softmax_and_attention_give_subnormal_weights_and_zero_for_masked_keys():
    model = parse(
        """g (float[1, T, 16] q, float[1, 16, 16] k, float[1, 16, 16] v, float[16] mask)
            => (float[1, T, 16] mixed, float[16] alone) {
            products = MatMul(q, k)  scores = Add(products, mask)  weights = Softmax(scores)  mixed = MatMul(weights, v)
            alone = Softmax(mask)
        }"""
    )
    mask = -np.float32([0, 50, 86, 87, 88, 89, 92, 95, 98, 100, 102, 105, 200, 1e4, 3e38, np.inf])
    eye = np.eye(16, dtype=np.float32)[None]
    feeds = [{"q": np.zeros((1, queries, 16), np.float32), "k": eye, "v": eye, "mask": mask} for queries in (1, 50)]

    assert_matches_reference(model, *feeds, tolerance=TINY)


# ONNX Runtime sets the mode of the thread that makes a process's first session, for good.
_THREE_SESSIONS = """
import numpy as np, onnxruntime as ort, ortkiln, sys
from helpers import cpu_session, parse

chain = " ".join(f"y{at + 1} = Neg(y{at})" for at in range(100))  # long enough for its plan to be stored
model = parse(f"g (float[N] x) => (float[N] y100) {{ y0 = Add(x, x) {chain} }}")
cpu_session(model)
ortkiln.register()

def keeps(source, **entries):
    options = ort.SessionOptions()
    for key, value in {"session.disable_cpu_ep_fallback": "1", **entries}.items():
        options.add_session_config_entry(key, value)
    [device] = (d for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == "local-sync")
    options.add_provider_for_devices([device], {})
    return ort.InferenceSession(source, options).run(None, {"x": np.float32([1e-40])})[0][0] > 0

source, flush = model.SerializeToString(), {"session.set_denormal_as_zero": "1"}
print(keeps(source, **flush), keeps(source), keeps(source, **flush))
keeps(source, **flush, **{"ep.context_enable": "1", "ep.context_file_path": sys.argv[1], "ep.iree.winograd": "0"})
print(keeps(sys.argv[1]), np.float32(1e-40) * 2 > 0)
print(keeps(sys.argv[1], **flush, **{"ep.iree.load_compiled": "0"}))  # compiled again, with its stored option
"""


def test_only_the_session_that_asks_flushes_though_code_is_cached_and_stored(tmp_path):
    command = [sys.executable, "-c", _THREE_SESSIONS, tmp_path / "compiled.onnx"]

    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)

    assert run.stdout.split() == ["False", "True", "False", "True", "True", "False"], run.stderr
