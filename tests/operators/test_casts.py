import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import declines, our_session, parse
from typed_models import assert_same_bits, dtype_of, element, integers, many_outputs, run

pytestmark = pytest.mark.usefixtures("each_backend")

FLOAT8 = ["float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "float8e8m0"]
FLOATS = ["float", "double", "float16", "bfloat16", *FLOAT8]
PACKED = ["int4", "uint4", "int2", "uint2"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = [*FLOATS, *PACKED, *INTEGERS, "bool"]


def cast(source, target, attributes=""):
    return target, f"Cast<to={element(target).value}{attributes}>({source})"


def every_code(name):
    size = dtype_of(name).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype_of(name))


def rounding_edges():
    """Each float32 with few fraction bits, so every tie of the small types, and its neighbours."""
    coarse = np.arange(2**17, dtype=np.uint32) << 15
    return np.concatenate([coarse - 1, coarse, coarse + 1]).view(np.float32)


def test_float32_rounds_to_small_floats_as_in_the_cpu_provider():
    nodes = [cast("x", "bfloat16"), cast("x", "float16")]
    for saturate in (0, 1):
        nodes += [cast("x", name, f", saturate={saturate}") for name in FLOAT8[:-1]]
        modes = ("up", "down", "nearest")
        nodes += [cast("x", "float8e8m0", f', saturate={saturate}, round_mode="{mode}"') for mode in modes]

    assert_same_bits(many_outputs("float[N] x", nodes), {"x": rounding_edges()})


def test_every_code_of_a_small_float_widens_exactly():
    names = ["float16", "bfloat16", *FLOAT8]
    model = many_outputs(", ".join(f"{n}[?] x_{n}" for n in names), [cast(f"x_{n}", "float") for n in names])

    assert_same_bits(model, {f"x_{name}": every_code(name) for name in names})


def test_a_value_that_passes_through_keeps_its_bits():
    names = ["bfloat16", *FLOAT8[:-1]]
    model = many_outputs(", ".join(f"{n}[?, 16] x_{n}" for n in names), [(n, f"Transpose(x_{n})") for n in names])
    feed = {f"x_{name}": every_code(name).reshape(-1, 16) for name in names}

    for actual, given_bits in zip(run(our_session(model), feed), feed.values(), strict=True):
        assert actual.tobytes() == given_bits.T.tobytes()


def test_float4_holds_its_sixteen_values_and_saturates():
    model = many_outputs("float4e2m1[N] x, float[M] z", [cast("x", "float"), cast("z", "float4e2m1")])
    x = np.arange(16, dtype=np.uint8).view(dtype_of("float4e2m1"))
    z = np.arange(-8, 8.1, 0.125, dtype=np.float32)

    widened, narrowed = run(our_session(model), {"x": x, "z": z})

    assert widened.tobytes() == x.astype(np.float32).tobytes()
    assert narrowed.tobytes() == z.astype(x.dtype).tobytes()


def test_packed_integers_have_any_size(rng):
    nodes = [node for n in PACKED for node in (cast(f"x_{n}", "int32"), cast("wide", n), (n, f"Transpose(x_{n})"))]
    nodes += [cast("constant", "float"), cast("x_int4", "uint2"), cast("x_int2", "uint4")]
    inputs = ", ".join(f"{name}[M, N] x_{name}" for name in PACKED)
    model = many_outputs(f"{inputs}, int16[M, N] wide", nodes, constant=integers(rng, "int4", 33, 35))
    feeds = [
        {"wide": integers(rng, "int16", *shape)} | {f"x_{name}": integers(rng, name, *shape) for name in PACKED}
        for shape in [(1, 1), (3, 5), (2, 3), (0, 3), (8, 17)]
    ]

    assert_same_bits(model, *feeds)


@pytest.mark.parametrize("source", ["float", "double"])
def test_floats_that_do_not_fit_an_integer(source):
    ties = [0.5, 1.5, 2.5, 0.49999997, 7.6, 9, 300, 70000, 2.0**31, 3e9, 1e19, 1e30, np.inf, np.nan]
    x = np.array([*ties, *np.negative(ties), 0, -0.0, 1, -1], dtype_of(source))
    # For uint32 the CPU provider's own answer depends on the element's position.
    targets = [name for name in [*PACKED, *INTEGERS, "bool"] if name != "uint32"]

    assert_same_bits(many_outputs(f"{source}[N] x", [cast("x", name) for name in targets]), {"x": x})


def test_wide_types_round_twice_on_their_way_to_small_floats():
    targets = ["float", "float16", "bfloat16", "float8e4m3fn"]
    model = many_outputs("double[N] x, int64[M] i", [cast(name, target) for name in "xi" for target in targets])
    x = np.array([1 + 2.0**-bits + 2.0**-40 for bits in (4, 8, 11, 24)] * 5 + [1e300, -1e-300])
    i = np.array([2**60 + 2**52 + 1, 2**60 + 2**36 + 1, 2049, -(2**63), 65520] * 4)

    assert_same_bits(model, {"x": x, "i": i})


def test_a_cast_inside_a_partition_really_rounds():
    model = parse("g (float[N] x, bfloat16 like) => (float[N] y) { h = CastLike(x, like)  y = Cast<to=1>(h) }")

    [y] = run(our_session(model), {"x": np.float32([1.001, 257]), "like": np.zeros((), dtype_of("bfloat16"))})

    assert y.tolist() == [1, 256]


def test_two_casts_in_a_row_both_round():
    """The CPU provider skips the first, and gives 48."""
    model = parse("g (double[N] x) => (int8[N] y) { f = Cast<to=1>(x)  y = Cast<to=3>(f) }")

    assert our_session(model).run(None, {"x": np.array([48.99999999])})[0].tolist() == [49]


def test_a_float_that_does_not_fit_uint32_gives_one_answer_at_every_position():
    """It is the one that the CPU provider gives after its last whole vector."""
    model = parse("g (float[M, N] x) => (uint32[M, N] y) { y = Cast<to=12>(x) }")

    [y] = our_session(model).run(None, {"x": np.float32([[np.nan], [-np.inf], [5e9], [-3e9]]).repeat(67, 1)})

    assert y.tolist() == [[value] * 67 for value in (0, 0, 5 * 10**9 % 2**32, -3 * 10**9 % 2**32)]


def test_bit_cast_keeps_the_bits(rng):
    pairs = [("float", "int32"), ("int64", "double"), ("uint16", "bfloat16"), ("bfloat16", "int16"), ("int8", "uint8")]
    nodes = [(target, f"BitCast<to={element(target).value}>(x_{source})") for source, target in pairs]
    model = many_outputs(", ".join(f"{source}[N] x_{source}" for source, _ in pairs), nodes, opset=26)
    feed = {f"x_{name}": np.frombuffer(rng.bytes(999 * dtype_of(name).itemsize), dtype_of(name)) for name, _ in pairs}

    assert_same_bits(model, feed, any_nan=False)


def test_strings_are_declined():
    model = parse("g (float[2] x) => (string[2] y) { y = Cast<to=8>(x) }")

    assert "type string is not supported" in declines(model)["Cast"]


@given(source=st.sampled_from(TYPES), seed=st.integers(0, 2**16))
def test_any_type_casts_to_every_type(source, seed):
    rng = np.random.default_rng(seed)
    if "int" in source:
        x = integers(rng, source, 67)
    else:
        x = (rng.uniform(0, 100, 67) * rng.choice([0.001, 0.1, 1], 67)).astype(dtype_of(source))

    assert_same_bits(many_outputs(f"{source}[N] x", [cast("x", target) for target in TYPES]), {"x": x})
