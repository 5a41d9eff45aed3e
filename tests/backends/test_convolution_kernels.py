import numpy as np
import pytest

import ortkiln
from helpers import assert_matches_reference, normal, parse
from ortkiln.backends.iree.kernels import winograd
from ortkiln.targets import TARGETS

TUNED = [target.name for target in TARGETS if target.runs_here and target.name in ("x86-64-v4", "x86-64-v3", "aarch64")]


@pytest.mark.parametrize("target", TUNED)
def test_winograd_handles_partial_tiles_and_odd_channels(target, rng, monkeypatch, request):
    rewritten, rewrite = [], winograd.rewrite_convolution
    monkeypatch.setattr(winograd, "rewrite_convolution", lambda *a: rewritten.append(rewrite(*a)) or rewritten[-1])
    model = parse(
        """g (float[N, 35, H, W] x) => (float[N, 35, H, W] y, float[N, 35, P, Q] inner) {
            a = Conv<pads=[1, 1, 1, 1]>(x, w, bias)  b = Add(a, x)  y = Relu(b)
            inner = Conv<pads=[2, 0, 0, 2]>(y, w)
        }""",
        w=normal(rng, 35, 35, 3, 3) / 18,
        bias=normal(rng, 35),
    )
    feeds = [{"x": normal(rng, n, 35, h, w)} for n, h, w in [(1, 1, 1), (2, 4, 8), (1, 13, 6), (3, 18, 19), (0, 5, 5)]]

    assert_matches_reference(model, *feeds, options={"target_cpu": target}, tolerance=(1e-4, 3e-5))

    assert request.config.getoption("--interpret") or [node.op for node in rewritten] == ["from_winograd"] * 2


@pytest.mark.skipif(not TUNED, reason="this processor has no tuned kernels")
def test_a_model_that_winograd_rounds_too_coarsely_is_told_the_remedy(rng, tmp_path):
    """Channels cancel a large offset. In whole numbers, a direct convolution is exact."""
    filters = rng.integers(-3, 4, (32, 16, 3, 3)).astype(np.float32)
    model = parse(
        "g (float[1, 32, 18, 18] x) => (float[1, 32, 16, 16] y) { y = Conv(x, w) }", w=np.hstack([filters, -filters])
    )
    feed = {"x": rng.integers(10_000, 10_004, (1, 32, 18, 18)).astype(np.float32)}

    report = ortkiln.check(model, feed)
    with pytest.raises(ortkiln.CompileError, match="winograd=0"):
        ortkiln.compile(model, tmp_path / "compiled.onnx", sample_inputs=feed)

    assert not report.ok and "winograd=0" in report.note
    assert ortkiln.compile(model, tmp_path / "compiled.onnx", sample_inputs=feed, winograd=False).checked
    assert_matches_reference(model, feed, options={"winograd": 0}, tolerance=(0, 0))


def test_large_depthwise_windows_match_on_images_smaller_than_themselves(rng):
    model = parse(
        """g (float[N, 19, H, W] x) => (float[N, 19, H, W] y) {
            a = Conv<group=19, pads=[3, 3, 3, 3]>(x, seven)  y = Conv<group=19, pads=[4, 1, 0, 3]>(a, five)
        }""",
        seven=normal(rng, 19, 1, 7, 7) / 7,
        five=normal(rng, 19, 1, 5, 5) / 5,
    )

    assert_matches_reference(
        model, *({"x": normal(rng, n, 19, h, w)} for n, h, w in [(1, 1, 1), (2, 9, 14), (0, 3, 3)])
    )


@pytest.mark.parametrize("target", TUNED)
def test_depthwise_convolution_and_pooling_read_their_padding_in_place(target, rng):
    model = parse(
        """g (float[N, 4, H, W] x) => (float[N, 21, P, Q] y) {
            a = Conv(x, widen)  b = Conv<group=21, pads=[2, 1, 0, 1], strides=[2, 1]>(a, w, bias)
            c = Clip(b, low, high)  y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(c)
        }""",
        widen=normal(rng, 21, 4, 1, 1),
        w=normal(rng, 21, 1, 3, 3),
        bias=normal(rng, 21),
        low=np.float32(-2),
        high=np.float32(6),
    )
    feeds = [{"x": normal(rng, n, 4, h, w)} for n, h, w in [(1, 1, 1), (2, 9, 14)]]

    assert_matches_reference(model, *feeds, options={"target_cpu": target})
