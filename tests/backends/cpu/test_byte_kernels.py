"""The kernels that only 8-bit models use. Their sums are compared with NumPy's, as the CPU provider's can saturate."""

import numpy as np
import pytest

from helpers import assert_matches_reference, assert_same, cpu_session, emulate, normal, our_session, parse
from ortkiln.backends.cpu.kernels.outliers import MOVED, find_outliers, plan_runs
from ortkiln.backends.cpu.library import CpuLibrary
from ortkiln.targets import find_target


@pytest.fixture(autouse=True)
def _needs_the_compiler(request):
    if request.config.getoption("--interpret"):
        pytest.skip("nothing is compiled")


@pytest.fixture
def kernels(monkeypatch):
    """The nodes that kernels are generated for."""
    nodes, generate = [], CpuLibrary._generate
    monkeypatch.setattr(CpuLibrary, "_generate", lambda self, node: nodes.append(node) or generate(self, node))
    return nodes


def names(nodes):
    return [node.op.name for node in nodes]


def session_for(name, model):
    if not find_target(name).runs_here:
        pytest.skip(f"this processor cannot run {name}")
    return our_session(model, target_cpu=name, cache=0)


def spread_weights(rng, deviation, *shape):
    """Normal, with a few extremes side by side."""
    weights = np.clip(deviation * normal(rng, *shape), -128, 127).astype(np.int8)
    weights[1, 4:6], weights[-1, :4] = -128, 127
    return weights


def convolved(x, w, zero, *, pads, strides, dilations, group):
    rank = x.ndim - 2
    x = np.pad(x.astype(np.int64) - zero, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    extents = [(size - 1) * gap + 1 for size, gap in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, extents, axis=range(2, x.ndim))
    windows = windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    size = windows.shape[2 : 2 + rank]
    windows = windows.reshape(len(x), group, w.shape[1], np.prod(size), -1)
    sums = np.einsum("ngcpt,gmct->ngmp", windows, w.reshape(group, len(w) // group, w.shape[1], -1))
    return sums.reshape(len(x), len(w), *size).astype(np.int32)


def convolution_model(w, w_zero, **attributes):
    axes, channels = ", ".join("DHW"[5 - w.ndim :]), w.shape[1] * attributes["group"]
    spelled = ", ".join(f"{name}={value}" for name, value in attributes.items())
    text = f"""g (uint8[N, {channels}, {axes}] x, uint8 zero) => (int32[{", ".join("?" * w.ndim)}] y) {{
        y = ConvInteger<{spelled}>(x, w, zero, w_zero)
    }}"""
    return parse(text, w=w, w_zero=w.dtype.type(w_zero))


@pytest.mark.parametrize(("run", "deviation"), [(16, 6), (4, 10), (4, 40), (3, 30), (2, 60)])
def test_what_stays_in_a_run_fits_16_bits_for_any_bytes(rng, run, deviation):
    weights = spread_weights(rng, deviation, 32, 384).T.reshape(2, 192, 32)

    outliers = find_outliers(weights, run, 8)

    limits = outliers.repeat(4, 1).repeat(8, 2) * MOVED
    kept = (weights - np.clip(weights, -limits, limits)).reshape(-1, run, 2, 2, 32)
    above, below = np.maximum(kept, 0), np.minimum(kept, 0)
    assert max(255 * above.sum(3).max(), -255 * below.sum(3).min()) < 2**15
    assert 128 * (above - below).sum((1, 3)).max() < 2**15
    assert deviation > 10 or outliers.mean() < 0.05


@pytest.mark.parametrize("value", [-128, 127])
def test_weights_that_are_all_outliers_are_widened_instead(value):
    assert plan_runs(np.full((1, 48, 16), value, np.int8), 12, 8) is None


@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize(("deviation", "depth"), [(0, 13), (6, 128), (16, 84), (24, 301)])
def test_paired_products_are_exact_for_the_worst_bytes(rng, kernels, name, deviation, depth):
    w = spread_weights(rng, deviation, 150, depth).T.copy()
    text = f"g (uint8[M, {depth}] a, uint8 zero) => (int32[M, 150] y) {{ y = MatMulInteger(a, w, zero) }}"
    session = session_for(name, parse(text, w=w))
    worst = np.concatenate([w.T > 0, w.T < 0, np.ones((1, depth)), np.zeros((1, depth))]).astype(np.uint8) * 255

    for a in (worst, worst[:1], worst[:0], rng.integers(0, 256, (11, depth), np.uint8)):
        assert_same(session.run(None, {"a": a, "zero": np.array(9, np.uint8)}), [(a.astype(np.int32) - 9) @ w])
    assert "paired_dense" in names(kernels)


@pytest.mark.parametrize(("channels", "group"), [(16, 1), (23, 1), (24, 3)])
def test_paired_convolutions_find_their_outliers(rng, kernels, channels, group):
    w = spread_weights(rng, 14, 21, channels, 3, 2)
    geometry = {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2], "group": group}
    session = session_for("x86-64-v3", convolution_model(w, 0, **geometry))
    x = rng.choice(np.uint8([0, 255, 254]), (2, channels * group, 7, 9))

    assert_same(session.run(None, {"x": x, "zero": np.array(200, np.uint8)}), [convolved(x, w, 200, **geometry)])
    assert "paired_dense" in names(kernels)


@pytest.mark.parametrize(
    ("name", "taps", "pads", "strides", "dilations", "w_zero"),
    [
        ("host", (3, 3), [1, 1, 1, 1], [1, 1], [1, 1], 128),
        ("host", (5, 5), [2, 1, 0, 3], [2, 2], [1, 1], 3),
        ("host", (7,), [6, 0], [3], [1], 128),
        ("x86-64-v3", (3, 3), [0, 0, 1, 1], [2, 2], [1, 1], 128),
        ("x86-64-v3", (2, 1, 2), [1, 0, 1, 0, 1, 0], [1, 2, 3], [1, 1, 1], 255),
        ("x86-64-v3-vnni", (3, 3), [2, 3, 2, 3], [1, 2], [2, 3], 128),
        ("aarch64", (3, 4), [1, 2, 1, 1], [1, 1], [1, 1], 0),
    ],
)
def test_depthwise_sums_of_bytes_are_exact(rng, monkeypatch, kernels, name, taps, pads, strides, dilations, w_zero):
    if name == "aarch64":
        emulate(monkeypatch, name)
        name = "host"
    w = rng.choice(np.uint8([0, 255, 77]), (21, 1, *taps))
    geometry = {"pads": pads, "strides": strides, "dilations": dilations, "group": 21}
    session = session_for(name, convolution_model(w, w_zero, **geometry))

    for size in ([2, 21, 4, 9, 12], [1, 21, 3, 3, 2]):
        x = rng.integers(0, 256, size[:2] + size[-len(taps) :], np.uint8)
        expected = convolved(x, w.astype(np.int32) - w_zero, 7, **geometry)
        assert_same(session.run(None, {"x": x, "zero": np.array(7, np.uint8)}), [expected])
    assert "byte_depthwise" in names(kernels)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_qdq_network_keeps_only_bytes_between_its_layers(rng, kernels, dtype):
    def layer(name, x, attributes):
        return f"""{name}_w = DequantizeLinear<axis=0>({name}_steps, scales)
            {name}_b = DequantizeLinear<axis=0>(bias, bias_scales)
            {name}_y = Conv<{attributes}>({x}, {name}_w, {name}_b)  {rounded(name, f"{name}_y")}"""

    def rounded(name, x):
        return f"{name}_q = QuantizeLinear({x}, scale, zero)  {name} = DequantizeLinear({name}_q, scale, zero)"

    # Powers of two make the CPU provider's floats exact.
    scales = np.float32(2.0 ** rng.integers(-9, -6, 32))
    model = parse(
        f"""g (float[N, 3, 18, 20] x) => (float[N, 32, 5, 5] y) {{
            {rounded("image", "x")}  {layer("stem", "image", "pads=[1, 1, 1, 1], strides=[2, 2]")}
            m = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]>(stem)  {rounded("pool", "m")}
            {layer("each", "pool", "pads=[1, 1, 1, 1], group=32")}  {layer("mixed", "each", "group=1")}
            y = Add(mixed, pool)
        }}""",
        scale=np.float32(2**-5),
        zero=dtype(21),
        scales=scales,
        bias_scales=scales * np.float32(2**-5),
        bias=rng.integers(-3000, 3000, 32, np.int32),
        stem_steps=rng.integers(-128, 128, (32, 3, 3, 3), np.int8),
        each_steps=rng.integers(-128, 128, (32, 1, 3, 3), np.int8),
        mixed_steps=rng.integers(-30, 30, (32, 32, 1, 1), np.int8),
    )

    plan = assert_matches_reference(model, x=normal(rng, 2, 3, 18, 20), options={"cache": 0}, tolerance=(0, 0))

    assert sorted(name.split("+")[0] for name in plan.fusions) == ["Int8Conv", "Int8Dense", "Int8Depthwise"]
    assert "f" not in [node.dtype.kind for node in kernels[:-2]]


def test_a_qdq_residual_sum_rounds_as_in_the_optimized_cpu_provider(rng):
    model = parse(
        """g (uint8[1, 16, 9, 9] q) => (uint8[1, 16, 9, 9] y) {
            x = DequantizeLinear(q, tenth, zero)  f = DequantizeLinear(w, small)  c = Conv(x, f)
            r = QuantizeLinear(c, tenth, zero)  d = DequantizeLinear(r, tenth, zero)
            s = Add(d, x)  y = QuantizeLinear(s, fifth, zero)
        }""",
        w=rng.integers(-60, 60, (16, 16, 1, 1), np.int8),
        tenth=np.float32(0.1),
        fifth=np.float32(0.2),  # so half the sums are ties
        small=np.float32(2**-8),
        zero=np.uint8(121),
    )
    feeds = {"q": rng.integers(0, 256, (1, 16, 9, 9), np.uint8)}

    assert_same(our_session(model).run(None, feeds), cpu_session(model, optimize=True).run(None, feeds))


def test_dynamic_quantization_finds_the_ends_in_every_part(rng):
    model = parse("g (float[N] x) => (uint8[N] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }")
    ours, reference = our_session(model), cpu_session(model)

    for size in (1, 63, 64, 8191, 8193, 4096 * 64 + 65, 4096 * 70):
        for low, high in ((0, -1), (size // 2, size // 3)):
            x = normal(rng, size)
            x[low], x[high] = -9, 7
            assert_same(ours.run(None, {"x": x}), reference.run(None, {"x": x}), (0, 0))
