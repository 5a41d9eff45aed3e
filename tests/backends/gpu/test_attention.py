"""Attention with a running softmax, on whatever Vulkan device there is. Blocks have 64 queries and 32 keys."""

import numpy as np
import pytest

import ortkiln
from helpers import assert_matches_reference, assert_same, normal, our_session, parse
from ortkiln.backends.gpu import module
from ortkiln.backends.gpu.discovery import list_gpus
from ortkiln.graph import dims

needs_vulkan = pytest.mark.skipif(not list_gpus("vulkan"), reason="there is no Vulkan device")


@pytest.fixture
def schedules(monkeypatch):
    made, make = [], module.GpuSchedule
    monkeypatch.setattr(module, "GpuSchedule", lambda *arguments: made.append(make(*arguments)) or made[-1])
    return made


@needs_vulkan
def test_any_lengths_share_one_program(rng):
    model = parse(
        """g (float[B, Q, 80] q, float[B, K, 40] k, float[B, K, 276] v, float[Q, K] mask) => (float[B, Q, 552] y) {
            y = Attention<q_num_heads = 4, kv_num_heads = 2>(q, k, v, mask)
        }""",
        opset=23,
    )
    feeds = [
        {"q": normal(rng, b, q, 80), "k": normal(rng, b, k, 40), "v": normal(rng, b, k, 276), "mask": normal(rng, q, k)}
        for b, q, k in [(1, 1, 70), (2, 4, 3), (1, 5, 1), (2, 65, 33), (1, 64, 96)]
    ]

    assert_matches_reference(model, *feeds, options={"driver": "vulkan"})


@needs_vulkan
@pytest.mark.parametrize("clears", [False, True])
def test_masks_nan_and_infinities_count_as_in_a_stored_softmax(rng, schedules, clears):
    weights = "bad = IsNaN(p)  w = Where(bad, zero, p)" if clears else "w = Identity(p)"
    model = parse(
        f"""g (float[9, 8] q, float[8, K] k, float[K, 8] v, float[9, K] mask) => (float[9, 8] y) {{
            s = MatMul(q, k)  m = Add(s, mask)  p = Softmax(m)  {weights}  y = MatMul(w, v)
        }}""",
        zero=np.float32(0),
    )
    q, k, v, mask = normal(rng, 9, 8), normal(rng, 8, 70), normal(rng, 70, 8), np.zeros((9, 70), np.float32)
    mask[0], mask[1], mask[2, :66], mask[3, 5:] = -np.inf, np.finfo(np.float32).min, -np.inf, -np.inf
    mask[4, 3], mask[5, 40], mask[6, 69], mask[7, 50] = np.nan, np.inf, np.nan, 200
    v[10, 1], v[69, 2] = np.inf, np.nan
    session = our_session(model, driver="vulkan")

    for keys in (70, 0):
        feed = {"q": q, "k": k[:, :keys].copy(), "v": v[:keys], "mask": mask[:, :keys].copy()}
        with np.errstate(all="ignore"):
            scores = q @ feed["k"] + feed["mask"]
            p = np.exp(scores - scores.max(1, keepdims=True, initial=-np.inf))
            p /= p.sum(1, keepdims=True)
            expected = ((np.nan_to_num(p) if clears else p)[:, :, None] * feed["v"]).sum(1)
        assert_same(session.run(None, feed), [expected])
    assert "running_attention" in [tensor.op.name for tensor in schedules[-1].stored]


@pytest.mark.parametrize(
    "node",
    [
        "Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(x, x, x, , , , count)",
        "com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x, , last)",
        "com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(x, x, x, , , last, total)",
    ],
)
def test_memory_grows_linearly_with_the_sequence(tmp_path, schedules, node):
    outputs = "y, keys, values" if "Group" in node else "y"
    inputs = "float[1, T, 32] x, int64[1] count, int32[1] last, int32 total"
    model = parse(f"g ({inputs}) => (float[1, T, 32] y) {{ {outputs} = {node} }}", opset=24)

    ortkiln.compile(model, tmp_path / "compiled.onnx", "iree-cuda", target_arch="sm_80")

    def elements(length):
        sizes = [tensor.size for tensor in schedules[-1].stored]
        return sum(dims.substitute(size, dict.fromkeys(dims.symbols_of(sizes), length)) for size in sizes)

    assert elements(1000) < elements(8000) <= 8 * elements(1000)
