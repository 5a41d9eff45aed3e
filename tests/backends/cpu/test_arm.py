"""Arm's own instructions, under emulation. That gives no timings, so the inner loops are judged by what they hold."""

import ml_dtypes
import numpy as np
import pytest

from arm_emulator import IS_INSTALLED, ArmSession, build_driver
from helpers import assert_same, normal, our_session, parse

pytestmark = pytest.mark.skipif(not IS_INSTALLED, reason="it needs qemu-user-static and gcc-aarch64-linux-gnu")


@pytest.fixture(scope="module")
def driver(request, tmp_path_factory):
    if request.config.getoption("--interpret"):
        pytest.skip("nothing is compiled")
    return build_driver(tmp_path_factory.mktemp("arm"))


def assert_mostly(loop, instruction, share):
    assert not [text for text in loop if text.startswith("st")]  # spills
    assert sum(text.startswith(instruction) for text in loop) >= share * len(loop)


@pytest.mark.parametrize(
    ("target", "instruction"), [("aarch64", ("smull", "sadalp")), ("aarch64-dot", "sdot"), ("aarch64-i8mm", "usmmla")]
)
def test_products_of_bytes_are_exact(driver, rng, tmp_path, target, instruction):
    model = parse(
        """g (uint8[M, 301] a, uint8[1, 3, H, 9] image) => (int32[M, 59] y, int32[1, 7, H, 9] z) {
            y = MatMulInteger(a, w, zero)
            s = QLinearConv<pads=[1, 1, 1, 1]>(image, one, zero, stem, small, none, one, zero)
            d = QLinearConv<pads=[1, 1, 1, 1], group=24>(s, one, zero, each, small, none, one, zero)
            z = ConvInteger<pads=[1, 0, 1, 0]>(d, last, zero)
        }""",
        w=rng.choice(np.int8([-128, 127, 5]), (301, 59)),
        stem=rng.integers(-128, 128, (24, 3, 3, 3), np.int8),
        each=rng.integers(-128, 128, (24, 1, 3, 3), np.int8),
        last=rng.integers(-128, 128, (7, 24, 3, 1), np.int8),
        zero=np.uint8(99),
        none=np.int8(0),
        one=np.float32(1),
        small=np.float32(0.003),
    )
    arm, here = ArmSession(driver, model, target), our_session(model)

    for rows in (1, 3, 23):
        feeds = {"a": rng.choice(np.uint8([0, 255]), (rows, 301)), "image": rng.integers(0, 256, (1, 3, rows, 9), "u1")}
        assert_same(arm.run(feeds), here.run(None, feeds))
    assert_mostly(arm.densest_loop(instruction, tmp_path), instruction, 0.5)


def test_bf16_rounds_the_operands_and_sums_in_float32(driver, rng, tmp_path):
    def rounded(x):
        return x.astype(ml_dtypes.bfloat16).astype(np.float32)

    w, v = normal(rng, 67, 59), normal(rng, 6, 5)
    model = parse(
        "g (float[M, 67] a, float[M, 6] b) => (float[M, 59] y, float[M, 5] z) { y = MatMul(a, w)  z = MatMul(b, v) }",
        w=w,
        v=v,
    )
    arm = ArmSession(driver, model, "aarch64-bf16", precision="bf16")

    for rows in (1, 3, 23):
        a, b = normal(rng, rows, 67), normal(rng, rows, 6)
        assert_same(arm.run({"a": a, "b": b}), [rounded(a) @ rounded(w), rounded(b) @ rounded(v)])
    assert_mostly(arm.densest_loop("bfmmla", tmp_path), "bfmmla", 0.5)


@pytest.mark.parametrize(("target", "instruction"), [("aarch64-dot", "sdot"), ("aarch64-i8mm", "usmmla")])
def test_4_bit_weights_give_what_they_give_here(driver, rng, tmp_path, target, instruction):
    attributes = "K=64, N=19, bits=4, accuracy_level=4"
    model = parse(
        f"""g (float[M, 64] a) => (float[M, 19] y, float[M, 19] z) {{
            y = com.microsoft.MatMulNBits<{attributes}, block_size=32>(a, w, scales)
            z = com.microsoft.MatMulNBits<{attributes}, block_size=16>(a, v, more_scales, zeros)
        }}""",
        w=rng.integers(0, 256, (19, 2, 16), np.uint8),
        v=rng.integers(0, 256, (19, 4, 8), np.uint8),
        scales=normal(rng, 19, 2),
        more_scales=normal(rng, 19, 4),
        zeros=rng.integers(0, 256, (19, 2), np.uint8),
    )
    arm, here = ArmSession(driver, model, target), our_session(model)

    for rows in (1, 3, 14):
        feeds = {"a": normal(rng, rows, 64)}
        assert_same(arm.run(feeds), here.run(None, feeds), (1e-4, 1e-3))
    assert any(text.startswith(instruction) for text in arm.densest_loop(instruction, tmp_path))


def test_floats_that_do_not_fit_an_integer_saturate_as_in_the_cpu_provider_for_arm(driver):
    model = parse(
        """g (float[N] x) => (int32[N] a, uint64[N] b, int8[N] c) {
            a = Cast<to=6>(x)  b = Cast<to=13>(x)  c = Cast<to=3>(x)
        }"""
    )

    results = ArmSession(driver, model, "aarch64").run({"x": np.float32([np.nan, np.inf, -np.inf, -1.5, 300])})

    assert [y.tolist() for y in results] == [
        [0, 2**31 - 1, -(2**31), -1, 300],
        [0, 2**64 - 1, 0, 0, 300],
        [0, -1, 0, -1, 44],
    ]
