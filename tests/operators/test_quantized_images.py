import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from typed_models import assert_same_bits, integers, many_outputs, scales


@pytest.mark.parametrize(("x_type", "w_type"), [("uint8", "uint8"), ("uint8", "int8"), ("int8", "int8")])
def test_convolutions_pad_with_the_zero_point(rng, x_type, w_type):
    # 7 bits, since without VNNI the CPU provider's own sums can saturate. The first has a depth of several chunks.
    filters = {"deep": (5, 72, 3, 3), "grouped": (6, 24, 2, 3), "depthwise": (72, 1, 3, 3), "point": (5, 72, 1, 1)}
    attributes = {
        "deep": "pads=[1,2,0,1]",
        "grouped": "group=3, dilations=[2,1], pads=[1,1,1,1]",
        "depthwise": 'group=72, auto_pad="SAME_UPPER"',
        "point": "strides=[2,1]",
    }
    constants = {"xs": scales(rng), "xz": integers(rng, x_type), "wz": integers(rng, w_type) // 2, "ys": np.float32(2)}
    nodes = []
    for w, shape in filters.items():
        constants[w] = integers(rng, w_type, *shape) // 2
        constants |= {f"{w}_s": scales(rng, shape[0]), f"{w}_b": rng.integers(-9999, 9999, shape[0], np.int32)}
        nodes.append(("int32", f"ConvInteger<{attributes[w]}>(x, {w}, xz, wz)"))
        nodes.append((x_type, f"QLinearConv<{attributes[w]}>(x, xs, xz, {w}, {w}_s, wz, ys, xz, {w}_b)"))
    nodes.append((x_type, "com.microsoft.QLinearConv<channels_last=1>(last, xs, xz, point, xs, wz, ys, xz)"))
    model = many_outputs(f"{x_type}[B, 72, H, W] x, {x_type}[B, H, W, 72] last", nodes, **constants)
    images = [integers(rng, x_type, *shape) for shape in [(1, 72, 3, 3), (2, 72, 7, 10)]]

    assert_same_bits(model, *({"x": x, "last": x.transpose(0, 2, 3, 1)} for x in images))


@given(
    name=st.sampled_from(["uint8", "int8"]),
    kernel=st.lists(st.integers(2, 3), min_size=1, max_size=3),
    stride=st.integers(1, 3),
    pad=st.integers(0, 1),
    flags=st.tuples(*[st.integers(0, 1)] * 3),
)
def test_averages_break_ties_as_in_the_cpu_provider(name, kernel, stride, pad, flags):
    rng, rank = np.random.default_rng(0), len(kernel)
    last, ceil_mode, include = flags
    window = f"kernel_shape={kernel}, strides={[stride] * rank}, pads={[pad] * 2 * rank}, ceil_mode={ceil_mode}"
    operators = [
        f"QLinearAveragePool<{window}, count_include_pad={include}, channels_last={last}>",
        f"QLinearGlobalAveragePool<channels_last={last}>",
    ]
    model = many_outputs(
        f"{name}[{','.join('?' * (rank + 2))}] x",
        [(name, f"com.microsoft.{operator}(x, scale, xz, scale, yz)") for operator in operators],
        scale=scales(rng),
        xz=np.array(3, name),
        yz=np.array(8, name),
    )
    images = [integers(rng, name, 2, 19, *sizes) for sizes in ([7, 6, 5][:rank], kernel)]

    assert_same_bits(model, *({"x": np.moveaxis(x, 1, -1) if last else x} for x in images))


def test_large_averages_break_ties_as_in_the_cpu_provider(rng):
    nodes = ["<kernel_shape=[10, 10], pads=[1, 0, 2, 1]>(image", "<kernel_shape=[100], strides=[2]>(sound"]
    model = many_outputs(
        "uint8[B, 19, H, W] image, uint8[B, C, T] sound",
        [("uint8", f"com.microsoft.QLinearAveragePool{node}, scale, zero, scale, zero)") for node in nodes],
        scale=np.float32(0.037),
        zero=np.uint8(3),
    )

    assert_same_bits(
        model, {"image": integers(rng, "uint8", 2, 19, 30, 31), "sound": integers(rng, "uint8", 2, 3, 2000)}
    )
