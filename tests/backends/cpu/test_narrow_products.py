"""Products in 8-bit integers and in bfloat16. Instructions that this processor lacks are compiled, and emulated."""

import numpy as np
import pytest

from helpers import assert_matches_reference, assert_same, cpu_session, emulate, normal, our_session, parse
from ortkiln.backends.cpu import backend as cpu
from ortkiln.backends.cpu.library import CpuLibrary
from ortkiln.targets import Target, find_target


@pytest.fixture(autouse=True)
def _needs_the_compiler(request):
    if request.config.getoption("--interpret"):
        pytest.skip("nothing is compiled")


def target_options(monkeypatch, name):
    if find_target(name).runs_here:
        return {"target_cpu": name}
    emulate(monkeypatch, name)
    return {}


def byte_model(rng):
    weights = {"w": rng.choice(np.int8([-128, 127, 5]), (301, 50)), "f": rng.integers(0, 256, (20, 8, 3, 3), np.uint8)}
    text = """g (uint8[M, 301] a, uint8 a_zero, uint8[1, 8, H, W] image) => (int32[M, 50] y, int32[1, 20, H, W] z) {
        y = MatMulInteger(a, w, a_zero)  z = ConvInteger<pads=[1, 1, 1, 1]>(image, f, a_zero, f_zero)
    }"""
    return parse(text, f_zero=np.uint8(99), **weights), weights


@pytest.mark.parametrize(
    "name", ["x86-64-v4-vnni", "x86-64-v4", "x86-64-v3-vnni", "x86-64-v3", "aarch64-dot", "aarch64-i8mm", "x86-64"]
)
def test_products_of_extreme_bytes_are_exact(name, rng, monkeypatch):
    model, weights = byte_model(rng)
    session = our_session(model, **target_options(monkeypatch, name))

    for rows in (0, 1, 19):
        a, image = rng.choice(np.uint8([255, 254, 0]), (rows, 301)), rng.integers(0, 256, (1, 8, 5, 6), np.uint8)
        padded = np.pad(image.astype(np.int32) - 7, [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
        expected = [
            (a.astype(np.int32) - 7) @ weights["w"].astype(np.int32),
            np.einsum("nchwij,mcij->nmhw", windows, weights["f"].astype(np.int32) - 99),
        ]
        assert_same(session.run(None, {"a": a, "a_zero": np.array(7, np.uint8), "image": image}), expected)


def test_dequantized_operands_are_multiplied_as_bytes(rng):
    model = parse(
        """g (int8[N, 6, H, W] q) => (float[N, 10, H, W] y) {
            x = DequantizeLinear(q, scale, zero)  f = DequantizeLinear<axis=0>(w, scales)
            y = Conv<pads=[1, 1, 1, 1]>(x, f, bias)
        }""",
        scale=np.float32(0.02),
        zero=np.int8(-9),
        w=rng.integers(-128, 128, (10, 6, 3, 3), np.int8),
        scales=np.float32(rng.uniform(0.001, 0.01, 10)),
        bias=normal(rng, 10),
    )

    plan = assert_matches_reference(model, q=rng.integers(-128, 128, (2, 6, 5, 7), np.int8))

    assert [name.split("+")[0] for name in plan.fusions] == ["Int8Conv"]


def test_scales_that_change_along_the_depth_stay_in_floats(rng):
    model = parse(
        """g (uint8[M, 6] q) => (float[M, 10] y) {
            x = DequantizeLinear(q, scale)  f = DequantizeLinear<axis=0>(w, scales)  y = MatMul(x, f)
        }""",
        scale=np.float32(0.02),
        w=rng.integers(-128, 128, (6, 10), np.int8),
        scales=np.float32(rng.uniform(0.001, 0.01, 6)),
    )

    assert assert_matches_reference(model, q=rng.integers(0, 256, (3, 6), np.uint8)).fusions == {"Dense": 1}


@pytest.mark.parametrize("channels", [1, 3, 8])
def test_a_byte_convolution_of_an_input_image_copies_the_image_and_not_its_windows(rng, monkeypatch, channels):
    model = parse(
        f"""g (uint8[N, {channels}, H, W] x) => (int32[N, 5, P, Q] y) {{
            y = ConvInteger<pads=[2, 0, 1, 3], strides=[2, 1], dilations=[1, 2]>(x, w, zero)
        }}""",
        w=rng.integers(-60, 60, (5, channels, 3, 2), np.int8),
        zero=np.uint8(7),
    )
    ranks, generate = [], CpuLibrary._generate

    def record(self, node):
        ranks.append(sum(size != 1 for size in node.shape))
        return generate(self, node)

    monkeypatch.setattr(CpuLibrary, "_generate", record)
    feeds = [{"x": rng.integers(0, 256, (n, channels, h, w), np.uint8)} for n, h, w in [(1, 1, 1), (2, 9, 14)]]

    assert_matches_reference(model, *feeds, options={"cache": 0})

    assert max(ranks) == 4


def float_model(rng):
    weights = {"w": normal(rng, 37, 50), "f": normal(rng, 260, 4, 1, 3)}
    text = """g (float[M, 37] a, float[1, 4, 2, W] image) => (float[M, 50] y, float[1, 260, 2, V] z) {
        y = MatMul(a, w)  z = Conv(image, f)
    }"""
    return parse(text, **weights), weights


def test_bf16_rounds_the_operands_and_sums_in_float32(rng, monkeypatch):
    import ml_dtypes

    def rounded(x):
        return x.astype(ml_dtypes.bfloat16).astype(np.float32)

    model, weights = float_model(rng)
    session = our_session(model, precision="bf16", **target_options(monkeypatch, "x86-64-v4-bf16"))
    a, image = normal(rng, 11, 37), normal(rng, 1, 4, 2, 9)
    windows = np.lib.stride_tricks.sliding_window_view(rounded(image), 3, axis=3)

    expected = [rounded(a) @ rounded(weights["w"]), np.einsum("nchwj,mcij->nmhw", windows, rounded(weights["f"]))]
    assert_same(session.run(None, {"a": a, "image": image}), expected)


def test_bf16_operands_are_narrowed_by_the_kernels_that_make_them(rng, monkeypatch):
    model = parse(
        """g (float[N, 38] x) => (float[N, 5] y) {
            n = LayerNormalization(x, gain, shift)  p = MatMul(n, up)  b = Add(p, bias)
            t = Tanh(b)  y = MatMul(t, down)
        }""",
        gain=normal(rng, 38),
        shift=normal(rng, 38),
        up=normal(rng, 38, 70) / 6,
        bias=normal(rng, 70),
        down=normal(rng, 70, 5),
    )
    kernels, generate = [], CpuLibrary._generate
    monkeypatch.setattr(
        CpuLibrary, "_generate", lambda self, node: kernels.append(node.op.name) or generate(self, node)
    )
    session = our_session(model, precision="bf16", cache=0, **target_options(monkeypatch, "x86-64-v4-bf16"))
    x = normal(rng, 13, 38)
    x[4, 7] = np.uint32(0x7FFFFFFF).view(np.float32)  # a NaN that rounding would carry into the sign

    [ours], [exact] = session.run(None, {"x": x}), cpu_session(model).run(None, {"x": x})

    assert kernels == ["normalize", "dense", "dense"]
    assert np.isnan(ours[4]).all()
    assert 1e-4 < np.linalg.norm(np.delete(ours - exact, 4, 0)) / np.linalg.norm(np.delete(exact, 4, 0)) < 2**-6


def test_bf16_attention_handles_odd_lengths_and_hidden_keys(rng, monkeypatch):
    model = parse(
        """g (float[B, S, 22] q, float[B, S, 22] k, float[B, S, 19] v, float[B, 1, S] mask) => (float[B, S, 19] y) {
            t = Transpose<perm=[0, 2, 1]>(k)  p = MatMul(q, t)  s = Add(p, mask)  w = Softmax(s)  y = MatMul(w, v)
        }"""
    )
    session = our_session(model, precision="bf16", **target_options(monkeypatch, "x86-64-v4-bf16"))

    for length in (1, 2, 17, 64, 65, 131):
        mask = np.where(np.arange(length) < [[[0]], [[length * 2 // 3]]], -np.inf, 0).astype(np.float32)
        q, k, v = (normal(rng, 2, length, size) / 2 for size in (22, 22, 19))
        feed = {"q": q, "k": k, "v": v, "mask": mask}
        [ours], [exact] = session.run(None, feed), cpu_session(model).run(None, feed)

        assert 1e-4 < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < 2**-7
    assert session.plan.fusions == {"Attention": 1}


def test_bf16_without_its_instructions_warns_and_stays_exact(rng, monkeypatch):
    warnings = []
    our_session(model := float_model(rng)[0])  # loads the provider
    monkeypatch.setattr("ortkiln.provider.settings.log_warning", lambda logger, text: warnings.append(text))
    options = {"precision": "bf16", **target_options(monkeypatch, "x86-64-v3")}

    assert_matches_reference(model, a=normal(rng, 3, 37), image=normal(rng, 1, 4, 2, 9), options=options)

    assert ["stays exact" in warning for warning in warnings] == [True]


@pytest.mark.parametrize("name", ["x86-64-v4-bf16", "x86-64-v3-vnni", "aarch64-bf16", "aarch64-dot", "aarch64"])
def test_dot_instructions_compile(name, rng, monkeypatch):
    modules = []
    monkeypatch.setattr(Target, "runs_here", True)
    monkeypatch.setattr(cpu.CpuProgram, "load", lambda self, *_: modules.append(self.code.module))

    our_session(byte_model(rng)[0], target_cpu=name)
    our_session(float_model(rng)[0], target_cpu=name, precision="bf16")

    assert [b"\x7fELF" in module for module in modules] == [True, True]
