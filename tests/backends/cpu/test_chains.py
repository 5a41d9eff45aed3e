"""Convolutions that run line by line, alone and in chains."""

import numpy as np
import pytest

from helpers import kernels_of, normal, our_session, parse
from ortkiln.targets import TARGETS

TUNED = [target.name for target in TARGETS if target.runs_here and target.name in ("x86-64-v4", "x86-64-v3", "aarch64")]


def filters(rng, count, channels, *taps):
    return normal(rng, count, channels, *taps) / np.float32(np.sqrt(channels * np.prod(taps)))


@pytest.mark.parametrize("target", TUNED)
def test_an_inverted_residual_block_is_one_kernel_for_any_size(target, rng):
    model = parse(
        """g (float[N, 3, H, W] x) => (float[N, 12, P, Q] y) {
            a = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, stem)
            b = Conv(a, expand, bias)  gate = Sigmoid(b)  c = Mul(b, gate)
            d = Conv<group=88, pads=[2, 2, 2, 2]>(c, taps, bias)  e = HardSwish(d)
            f = Conv(e, project)  y = Add(f, a)
        }""",
        stem=filters(rng, 12, 3, 3, 3),
        expand=filters(rng, 88, 12, 1, 1),
        taps=filters(rng, 88, 1, 5, 5),
        project=filters(rng, 12, 88, 1, 1),
        bias=normal(rng, 88),
    )
    sizes = [(0, 4, 4), (1, 1, 1), (3, 3, 49), (1, 2, 803), (2, 37, 18)]

    kinds = kernels_of(model, *({"x": normal(rng, n, 3, h, w)} for n, h, w in sizes), target_cpu=target, threads=3)

    assert kinds == ["ConvChain", "ConvChain", "Transpose"]


@pytest.mark.parametrize("target", TUNED)
def test_dilated_lines_with_few_filters_need_no_padded_copy(target, rng):
    model = parse(
        """g (float[N, 1, T] x) => (float[N, 1, U] y) {
            a = Conv<pads=[40, 0], strides=[3]>(x, first)  b = LeakyRelu(a)
            c = Conv<pads=[15, 15], dilations=[5]>(b, second)  d = Add(a, c)
            e = Conv<pads=[3, 3]>(d, last)  y = Tanh(e)
        }""",
        first=filters(rng, 24, 1, 4),
        second=filters(rng, 24, 24, 7),
        last=filters(rng, 1, 24, 7),
    )

    kinds = kernels_of(model, *({"x": normal(rng, n, 1, t)} for n, t in [(1, 0), (2, 5), (1, 2500)]), target_cpu=target)

    assert kinds[-3:] == ["ConvChain"] * 3


@pytest.mark.parametrize("target", TUNED)
def test_a_concatenation_is_read_piece_by_piece(target, rng):
    model = parse(
        """g (float[1, 3, 23, 29] x) => (float[1, 3, 12, 27] y) {
            a = Conv(x, five)  b = Conv(x, many)  c = Concat<axis=1>(a, b, a)
            y = Conv<pads=[4, 0, 1, 2], strides=[2, 1], dilations=[2, 2]>(c, w)
        }""",
        five=filters(rng, 5, 3, 1, 1),
        many=filters(rng, 22, 3, 1, 1),
        w=filters(rng, 3, 32, 3, 3),
    )

    assert kernels_of(model, {"x": normal(rng, 1, 3, 23, 29)}, target_cpu=target)[2:] == ["ConvChain", "Transpose"]


def test_what_is_not_finite_reaches_only_its_own_windows(rng):
    model = parse(
        """g (float[1, 6, H, W] x) => (float[1, 4, H, W] y) {
            a = Conv<group=6, pads=[1, 1, 1, 1]>(x, taps)  b = Conv(a, widen)  y = Conv<pads=[1, 1, 1, 1]>(b, w)
        }""",
        taps=filters(rng, 6, 1, 3, 3),
        widen=filters(rng, 8, 6, 1, 1),
        w=filters(rng, 4, 8, 3, 3),
    )
    x = normal(rng, 1, 6, 11, 30)
    spoiled = x.copy()
    spoiled[0, 2, 0, 0] = spoiled[0, 5, 6, 29] = np.nan

    assert "ConvChain" in kernels_of(model, {"x": spoiled}, {"x": x[..., :25]})


@pytest.mark.parametrize("group", [1, 4])
def test_an_infinite_weight_meets_the_padding(group, rng):
    w = filters(rng, 4, 4 // group, 3, 3)
    w[1, 0, 0, 0] = np.inf
    model = parse(
        f"g (float[1, 4, 5, 30] x) => (float[1, 4, 5, 30] y) {{ y = Conv<group={group}, pads=[1, 1, 1, 1]>(x, w) }}",
        w=w,
    )

    [y] = our_session(model).run(None, {"x": normal(rng, 1, 4, 5, 30)})

    assert np.isnan(y[0, 1, 0]).all()
    assert np.isfinite(y[0, 0]).all()


def test_a_result_that_is_also_an_output_ends_its_chain(rng):
    model = parse(
        """g (float[1, 8, H, W] x) => (float[1, 20, H, W] a, float[1, 20, H, W] y, float[1, 20, H, W] z) {
            a = Conv(x, expand)  y = Conv<group=20, pads=[1, 1, 1, 1]>(a, taps)
            b = Conv(y, mix)  c = Conv<group=20, pads=[1, 1, 1, 1]>(b, taps)
            d = Conv<group=20, pads=[1, 1, 1, 1]>(b, others)  z = Add(c, d)
        }""",
        expand=filters(rng, 20, 8, 1, 1),
        mix=filters(rng, 20, 20, 1, 1),
        taps=filters(rng, 20, 1, 3, 3),
        others=filters(rng, 20, 1, 3, 3),
    )

    assert kernels_of(model, {"x": normal(rng, 1, 8, 19, 21)}).count("Depthwise") == 3


@pytest.mark.parametrize("target", TUNED)
@pytest.mark.parametrize(("channels", "width", "stride", "dilation"), [(3, 7, 1, 1), (40, 19, 2, 1), (16, 9, 1, 6)])
def test_small_depthwise_images_are_read_in_place(target, channels, width, stride, dilation, rng):
    model = parse(
        f"""g (float[2, 2, 9, {width}] x) => (float[2, {channels}, P, Q] y) {{
            a = Conv(x, widen)
            b = Conv<group={channels}, pads=[6, 6, 5, 7], strides={[stride] * 2}, dilations={[dilation] * 2}>(a, w)
            y = Gelu(b)
        }}""",
        widen=filters(rng, channels, 2, 1, 1),
        w=filters(rng, channels, 1, 3, 3),
    )

    assert "Depthwise" in kernels_of(model, {"x": normal(rng, 2, 2, 9, width)}, target_cpu=target)
