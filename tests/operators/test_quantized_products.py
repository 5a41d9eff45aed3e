import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, declines, normal, our_session, parse
from typed_models import assert_same_bits, dtype_of, integers, many_outputs, scales

pytestmark = pytest.mark.usefixtures("each_backend")


def weights(rng, name, *shape):
    """Of 7 bits, since without VNNI the CPU provider's own sums can saturate."""
    return integers(rng, name, *shape) // 2


@pytest.mark.parametrize(("a_type", "b_type"), [("uint8", "int8"), ("int8", "uint8")])
def test_long_sums_are_exact(rng, a_type, b_type):
    nodes = [("int32", "MatMulInteger(a, b, a_zero, b_zero)"), ("int32", "MatMulInteger(any, b_any, a_zero, b_zero)")]
    a_range, b_range = np.iinfo(a_type), np.iinfo(b_type)
    a = (a_range.max - rng.integers(0, 3, (5, 1555))).astype(a_type)
    b = (b_range.max - rng.integers(0, 3, (1555, 19))).astype(b_type)
    zeros = {"a_zero": np.array(a_range.min, a_type), "b_zero": np.array(b_range.min, b_type)}
    model = many_outputs(f"{a_type}[M, 1555] a, {a_type}[?, ?] any, {b_type}[?, ?] b_any", nodes, b=b, **zeros)

    for sums in our_session(model).run(None, {"a": a, "any": a, "b_any": b}):
        np.testing.assert_array_equal(sums, (a.astype(int) - a_range.min) @ (b.astype(int) - b_range.min))


@pytest.mark.parametrize(("a_type", "b_type"), [("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8")])
def test_scaled_products_round_as_in_the_cpu_provider(rng, a_type, b_type):
    nodes = []
    for b in ("b, bs, bz", "b, column_s, column_z"):
        _, scale, zero = b.split(", ")
        nodes += [
            (a_type, f"QLinearMatMul(a, s, z, {b}, ys, z)"),
            (a_type, f"com.microsoft.QGemm<alpha=0.7>(a, s, z, {b}, c, ys, z)"),
            ("float", f"com.microsoft.MatMulIntegerToFloat(a, b, s, {scale}, z, {zero}, bias)"),
            ("float", f"com.microsoft.DynamicQuantizeMatMul(x, {b}, bias)"),
        ]
    nodes += [
        ("float", "com.microsoft.QGemm<transA=1, transB=1>(at, s, z, bt, column_s, column_z)"),
        ("float", "com.microsoft.MatMulIntegerToFloat(a, b, column_s, s)"),
    ]
    model = many_outputs(
        f"{a_type}[M, 40] a, {a_type}[40, M] at, float[M, 40] x",
        nodes,
        b=weights(rng, b_type, 40, 19),
        bt=weights(rng, b_type, 19, 40),
        s=scales(rng),
        z=integers(rng, a_type),
        bs=scales(rng),
        bz=weights(rng, b_type),
        column_s=scales(rng, 19),
        column_z=weights(rng, b_type, 19),
        ys=np.float32(0.9),
        c=rng.integers(-9999, 9999, 19, np.int32),
        bias=normal(rng, 19),
    )
    feeds = [
        {"a": integers(rng, a_type, m, 40), "at": integers(rng, a_type, 40, m), "x": normal(rng, m, 40)}
        for m in (1, 300)
    ]

    assert_same_bits(model, *feeds)


@given(
    a_shape=st.sampled_from([(6,), (4, 6), (0, 6), (3, 4, 6), (2, 1, 4, 6)]),
    b_shape=st.sampled_from([(6,), (6, 5), (3, 6, 5), (1, 6, 5)]),
    per_column=st.booleans(),
)
def test_integer_products_broadcast_like_matmul(a_shape, b_shape, per_column):
    rng = np.random.default_rng(0)
    zero_shape = {1: (), 2: (5,), 3: (b_shape[0], 1, 5)}[len(b_shape)] if per_column else ()
    model = many_outputs(
        f"uint8[{','.join('?' * len(a_shape))}] a, uint8{list(b_shape)} b",
        [
            ("int32", "MatMulInteger(a, b, a_zero, b_zero)"),
            ("uint8", "QLinearMatMul(a, s, a_zero, b, bs, b_zero, ys, a_zero)"),
        ],
        a_zero=np.uint8(99),
        b_zero=integers(rng, "uint8", *zero_shape),
        s=scales(rng),
        bs=scales(rng, *zero_shape),
        ys=np.float32(0.3),
    )

    assert_same_bits(model, {"a": integers(rng, "uint8", *a_shape), "b": integers(rng, "uint8", *b_shape)})


def test_zero_points_per_row_are_declined():
    model = parse("g (uint8[2, 3] a, uint8[3, 4] b, uint8[2] z) => (int32[2, 4] y) { y = MatMulInteger(a, b, z) }")

    assert "must be a single value" in declines(model)["MatMulInteger"]


@pytest.mark.parametrize(("bits", "depth"), [(2, 80), (4, 40), (4, 48), (8, 40)])
def test_matmul_n_bits_takes_each_kind_of_zero_point(rng, bits, depth):
    blocks = -(-depth // 16)
    rests = (
        ["", ", packed", ', packed, "", bias']
        + [", real"] * (bits < 8)
        + [", real, groups", ', "", groups'] * (bits == 4)
    )
    operator = f"com.microsoft.MatMulNBits<K={depth}, N=19, bits={bits}, block_size=16>"
    model = many_outputs(
        f"float[B, M, {depth}] a",
        [("float", f"{operator}(a, b, scales{rest})") for rest in rests],
        b=integers(rng, "uint8", 19, blocks, 2 * bits),
        scales=scales(rng, 19, blocks) / 2**bits,
        packed=integers(rng, "uint8", 19, -(-blocks * bits // 8)),
        real=normal(rng, 19, blocks),
        groups=rng.integers(0, blocks, depth, np.int32),
        bias=normal(rng, 19),
    )

    assert_matches_reference(model, *({"a": normal(rng, *rows, depth)} for rows in [(1, 1), (2, 9), (2, 0)]))


def test_reordered_blocks_with_packed_zero_points_are_declined(rng):
    model = many_outputs(
        "float[M, 32] a",
        [("float", "com.microsoft.MatMulNBits<K=32, N=1, bits=4, block_size=16>(a, b, scales, zeros, groups)")],
        b=integers(rng, "uint8", 1, 2, 8),
        scales=scales(rng, 1, 2),
        zeros=np.uint8([[0x21]]),
        groups=np.int32([1, 0] * 16),
    )

    assert "g_idx and packed zero points" in declines(model)["MatMulNBits"]


def test_quantized_attention_takes_a_mask_and_a_past(rng):
    model = parse(
        """g (uint8[B, S, 16] x, int32[B, S] mask, float[2, B, 2, P, 8] past) => (float[] y, float[] z, float[] now) {
            y = com.microsoft.QAttention<num_heads=2>(x, w, bias, s, ws, mask, xz, wz)
            z, now = com.microsoft.QAttention<num_heads=2, unidirectional=1>(x, w, bias, s, s, "", xz, "", past)
        }""",
        w=weights(rng, "int8", 16, 48),
        bias=normal(rng, 48),
        s=np.float32(0.007),
        ws=scales(rng, 48) / 4,
        xz=np.uint8(120),
        wz=weights(rng, "int8", 48),
    )
    feeds = [
        {
            "x": integers(rng, "uint8", b, s, 16),
            "mask": 1 - np.eye(b, s, 1, np.int32),
            "past": normal(rng, 2, b, 2, p, 8),
        }
        for b, s, p in [(1, 1, 4), (2, 7, 3)]
    ]

    assert_matches_reference(model, *feeds)


def test_gathering_dequantizes_rows_and_gives_zeros_out_of_range(rng):
    nodes, constants = [], {}

    def add(attributes, *operands):
        names = [f"c{len(nodes)}_{place}" for place in range(len(operands))]
        constants.update(zip(names, operands, strict=True))
        inputs = ", ".join([names[0], "index", *names[1:]])
        output = "float" if operands[1].dtype == np.float32 else "float16"
        nodes.append((output, f"com.microsoft.GatherBlockQuantized<{attributes}>({inputs})"))

    for bits in (2, 4, 8):
        data, zeros = integers(rng, "uint8", 37, 5 * bits), integers(rng, "uint8", 37, -(-3 * bits // 8))
        add(f"block_size=16, bits={bits}", data, scales(rng, 37, 3))
        add(f"block_size=16, bits={bits}", data, scales(rng, 37, 3), zeros)
    for name, width in [("int4", 32), ("uint4", 31)]:
        data = integers(rng, name, 37, width)
        add("block_size=16", data, scales(rng, 37, 2).astype(np.float16))
        for axis in (0, 1):
            for blocked, counts in enumerate([(3, width), (37, 2)]):
                attributes = f"block_size=16, gather_axis={axis}, quantize_axis={blocked}"
                add(attributes, data, scales(rng, *counts), integers(rng, name, *counts))
    add("block_size=0", normal(rng, 37, 20).astype(dtype_of("float8e4m3fn")), scales(rng, 1, 1))
    add("block_size=16", normal(rng, 37, 20).astype(dtype_of("float4e2m1")), scales(rng, 37, 2))
    feeds = [{"index": rng.integers(-45, 45, shape)} for shape in [(1, 1), (3, 20), (0, 2)]]

    assert_same_bits(many_outputs("int64[B, S] index", nodes, **constants), *feeds)
