import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, normal, our_session, parse
from typed_models import assert_same_bits, dtype_of, element, integers, many_outputs, scales

INTEGERS = ["uint8", "int8", "uint16", "int16", "uint4", "int4", "uint2", "int2"]
FLOAT8 = ["float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz"]


def test_quantizing_rounds_to_even_and_saturates(rng):
    nodes = [(name, f"QuantizeLinear(x, scale, zero_{name})") for name in INTEGERS]
    nodes += [("uint8", "QuantizeLinear(x, scale)"), ("int16", "QuantizeLinear<output_dtype=5>(x, scale)")]
    nodes += [("uint16", "com.microsoft.QuantizeLinear(x, scale, zero_uint16)")]
    nodes += [("int16", "QuantizeLinear<precision=10>(x, scale, zero_int16)")]
    for name in FLOAT8:
        nodes += [
            (name, f"QuantizeLinear<saturate={on}, output_dtype={element(name).value}>(x, scale)") for on in (0, 1)
        ]
    model = many_outputs("float[N] x, float scale", nodes, **{f"zero_{name}": integers(rng, name) for name in INTEGERS})
    steps = np.float32([np.nan, np.inf, -np.inf, 1e20, -1e20, 7e4, -7e4, *np.arange(-300, 300, 0.5)])

    assert_same_bits(model, *({"x": steps * scale, "scale": scale} for scale in np.float32([0.25, 0.1, 0.037])))


@pytest.mark.parametrize("opset", [21, 23])
def test_float16_is_divided_in_float16_from_opset_23_on(rng, opset):
    nodes = [("int16", "QuantizeLinear(x, scale, zero)")]
    model = many_outputs("float16[N] x", nodes, opset, scale=np.float16(0.037), zero=np.int16(5))

    assert_same_bits(model, {"x": normal(rng, 999, dtype=np.float16) * 50})


def test_dequantizing_takes_every_type(rng):
    names = [*INTEGERS, "int32"]
    nodes = [("float", f"DequantizeLinear<axis=0>(x_{name}, scale, zero_{name})") for name in INTEGERS]
    nodes += [("float", f"DequantizeLinear<axis=0>(x_{name}, scale)") for name in ["int32", *FLOAT8]]
    nodes += [("float16", "DequantizeLinear(x_int8, half)"), ("float", "com.microsoft.DequantizeLinear(x_int16, one)")]
    zeros = {f"zero_{name}": integers(rng, name, 3) for name in INTEGERS}
    inputs = ", ".join(f"{name}[3, N] x_{name}" for name in names + FLOAT8)
    model = many_outputs(inputs, nodes, scale=scales(rng, 3), half=np.float16(0.37), one=scales(rng, 1), **zeros)
    feeds = [
        {f"x_{name}": integers(rng, name, 3, n) for name in names}
        | {f"x_{name}": integers(rng, "uint8", 3, n).view(dtype_of(name)) for name in FLOAT8}
        for n in (0, 1, 85)
    ]

    assert_same_bits(model, *feeds)


def test_dynamic_quantization_spans_the_values_and_zero(rng):
    model = parse("g (float[M, N] x) => (uint8[M, N] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }")
    x = normal(rng, 7, 33)
    feeds = [{"x": each} for each in (x, abs(x) + 1, -abs(x), x * 0, x[:1, :1], x[:0], np.float32([[-1, 1, 0.5]]))]

    assert_matches_reference(model, *feeds, tolerance=(0, 0))


def test_scales_that_do_not_match_their_axis_fail_the_run(rng):
    model = parse("g (int8[M, N] x, float[S] s) => (float[M, N] y) { [widen] y = DequantizeLinear(x, s) }")
    session, x = our_session(model), np.ones((2, 3), np.int8)

    with pytest.raises(Exception, match="widen"):
        session.run(None, {"x": x, "s": scales(rng, 2)})

    assert session.run(None, {"x": x, "s": np.float32([2])})[0].tolist() == [[2] * 3] * 2


@given(
    name=st.sampled_from(INTEGERS),
    real=st.sampled_from(["float", "float16"]),
    shape=st.lists(st.integers(2, 9), min_size=1, max_size=3),
    axis=st.integers(-3, 2),
    block=st.sampled_from([0, 2, 3, 4]),
    dynamic=st.booleans(),
)
def test_parameters_per_axis_and_per_block(name, real, shape, axis, block, dynamic):
    rng, axis = np.random.default_rng(0), max(-len(shape), min(axis, len(shape) - 1))
    counts = [*shape] if block else [shape[axis]]
    if block:
        shape[axis] += block
        counts[axis] = -(-shape[axis] // block)
    sizes, attributes = ",".join("?" if dynamic else str(size) for size in shape), f"<axis={axis}, block_size={block}>"
    model = many_outputs(
        f"{real}[{sizes}] x, {name}[{sizes}] q",
        [
            (name, f"QuantizeLinear{attributes}(x, scale, zero)"),
            (real, f"DequantizeLinear{attributes}(q, scale, zero)"),
        ],
        scale=scales(rng, *counts).astype(dtype_of(real)),
        zero=integers(rng, name, *counts),
    )

    assert_same_bits(model, {"x": (normal(rng, *shape) / 9).astype(dtype_of(real)), "q": integers(rng, name, *shape)})


@pytest.mark.parametrize("length", [0, 3, 8, 21, 100])
def test_dynamic_quantization_does_not_hide_data_that_is_all_nan(length):
    model = parse("g (float[N] x) => (uint8[N] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }")

    _, scale, zero = our_session(model).run(None, {"x": np.full(length, np.nan, np.float32)})

    np.testing.assert_equal((scale, zero), (np.nan, 255) if length >= 8 else (1, 0))
