import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from helpers import assert_matches_reference, assert_same, cpu_session, declines, normal, our_session, parse

pytestmark = pytest.mark.usefixtures("each_backend")

SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, -7, 1e30, -1e30])
INTEGERS = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]


def each(inputs, *calls, opset=21, prelude="", **weights):
    """A model with an output for each call."""
    outputs = ", ".join(f"y{i}" for i in range(len(calls)))
    nodes = "\n".join(f"y{i} = {call}" for i, call in enumerate(calls))
    return parse(f"g ({inputs}) => ({outputs}) {{ {prelude}\n{nodes} }}", opset, **weights)


def pairs(a, b):
    """A feed that broadcasts to every pair of values."""
    return {"a": a[:, None], "b": b}


def extremes(dtype):
    info = np.iinfo(dtype)
    small = [n for n in (-7, -3, -1, 0, 1, 2, 3, 7, 100) if n >= info.min]
    return np.array([info.min, info.min + 1, *small, info.max - 1, info.max], dtype)


def test_unary_mathematics_matches(rng):
    names = "Abs Neg Ceil Floor Round Sqrt Reciprocal Sign Exp Log Erf Sin Cos Tan Asin Acos Atan"
    names += " Sinh Cosh Tanh Asinh Acosh Atanh Identity IsNaN IsInf IsInf<detect_negative=0> IsInf<detect_positive=0>"
    names += " IsInf<detect_negative=0,detect_positive=0>"
    model = each("float[N] x", *(f"{name}(x)" for name in names.split()), opset=22)

    assert_matches_reference(model, {"x": SPECIAL}, {"x": 3 * normal(rng, 101)}, {"x": SPECIAL[:0]})


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("double", "f8")])
def test_binary_operators_match_on_special_floats(name, dtype):
    names = "Add Sub Mul Div Pow Mod<fmod=1> Mod Min Max Sum Equal Less LessOrEqual Greater GreaterOrEqual"
    model = each(f"{name}[M, 1] a, {name}[N] b", *(f"{op}(a, b)" for op in names.split()), opset=28)

    assert_matches_reference(model, pairs(SPECIAL.astype(dtype), SPECIAL.astype(dtype)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators_are_exact_at_the_extremes(dtype):
    names = "Add Sub Mul Div Mod Mod<fmod=1> Min Max Equal Less GreaterOrEqual BitwiseAnd BitwiseOr BitwiseXor"
    names += ' BitShift<direction="LEFT"> BitShift<direction="RIGHT">'
    calls = [f"{op}(a, b)" for op in names.split()] + ["Abs(a)", "Sign(a)", "BitwiseNot(a)"]
    calls += ["Clip(a, low, high)", "Clip(a, low)", 'Clip(a, "", high)']
    values = extremes(dtype)
    model = each(f"{dtype}[M, 1] a, {dtype}[N] b", *calls, opset=28, low=values[1], high=values[-2])

    assert_matches_reference(model, pairs(values, values[(values != 0) & (values != -1)]))


def test_the_least_integer_divided_by_minus_one_wraps():
    """The CPU provider dies of this."""
    session = our_session(each("int32[M, 1] a, int32[N] b", "Div(a, b)", "Mod(a, b)"))

    quotient, rest = session.run(None, pairs(np.int32([-(2**31), 7]), np.int32([-1])))

    assert (quotient.tolist(), rest.tolist()) == ([[-(2**31)], [-7]], [[0], [0]])


def test_logic_matches():
    calls = ["And(a, b)", "Or(a, b)", "Xor(a, b)", "Equal(a, b)", "Not(a)", "Where(a, x, zero)"]
    model = each("bool[M, 1] a, bool[N] b", *calls, x=SPECIAL, zero=np.float32(0))

    assert_matches_reference(model, pairs(np.array([True, False]), np.array([True, False, True])))


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integer_division_by_zero_is_an_error_that_names_the_node(op):
    session = our_session(parse(f"g (int32[N] a, int32[N] b) => (int32[N] y) {{ [halve] y = {op}(a, b) }}"))
    a = np.int32([6, 7])

    with pytest.raises(Exception, match=r"halve.*division by zero"):
        session.run(None, {"a": a, "b": np.int32([2, 0])})

    assert session.run(None, {"a": a, "b": np.int32([2, 2])})[0].tolist() == {"Div": [3, 3], "Mod": [0, 1]}[op]


def test_constant_exponents_keep_the_special_values_of_pow(rng):
    exponents = {f"e{i}": np.float32(e) for i, e in enumerate([-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 5, 1.7])}
    exponents |= {"whole": np.int64(5), "odd": np.int64(2**24 + 1), "wide": np.float64(0.1), "deep": np.int32([[2]])}
    model = each("float[N] x", *(f"Pow(x, {name})" for name in exponents), **exponents)

    assert_matches_reference(model, {"x": SPECIAL}, {"x": normal(rng, 50)}, tolerance=(1e-6, 0))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_powers_truncate_and_overflow_as_on_the_cpu_provider(dtype):
    inputs = f"{dtype}[M, 1] a, int64[N] b, float[K] real, {dtype}[M] row, int64 late"
    model = each(inputs, "Pow(a, b)", "Pow(a, real)", "Pow(row, late)", "Pow(row, three)", three=np.int64(3))
    feed = pairs(np.append(extremes(dtype), [9, 10]).astype(dtype), np.int64([-2, -1, 0, 1, 2, 5, 9, 21, 39, 63, 64]))
    feed |= {"real": np.float32([0.5, 1.5, -1, 2, 7]), "row": feed["a"].ravel()}

    assert_matches_reference(model, *(feed | {"late": np.array(late)} for late in (2, 3, 5)))


def test_clip_treats_nan_infinity_and_crossed_bounds_as_the_cpu_provider():
    calls = ["Clip(x, low, high)", "Clip(x, low)", 'Clip(x, "", high)', "Clip(x)"]
    model = each("float[N] x, float low, float[1] high", *calls)
    bounds = [(-1, 2), (2, -1), (np.nan, 1), (0, np.nan), (-np.inf, np.inf)]

    feeds = [{"x": SPECIAL, "low": np.array(low, "f4"), "high": np.float32([high])} for low, high in bounds]
    assert_matches_reference(model, *feeds)


def test_float16_keeps_its_own_limits():
    model = each("float16[N] x", "Clip(x)", "Sign(x)", "IsInf(x)", "Max(x, one)", one=np.float16(1))

    assert_matches_reference(model, x=SPECIAL[:-2].astype("f2"))


def test_opset_7_forms_match():
    calls = ["Clip<min=-1.0, max=2.0>(x)", "Clip<min=0.0>(x)", "Sum(x, x, x)", "Mean(x, x)", "Max(x)", "Identity(mask)"]
    model = each("float[N] x", *calls, opset=7, prelude="kept, mask = Dropout(x)")

    assert_matches_reference(model, x=SPECIAL)


def test_dropout_passes_everything_and_checks_its_ratio():
    model = parse("g (float[N] x, float ratio) => (y, mask) { [drop] y, mask = Dropout(x, ratio, off) }", off=False)
    session, feed = our_session(model), {"x": SPECIAL, "ratio": np.array(0.5, "f4")}

    with pytest.raises(Exception, match=r"drop.*ratio"):
        session.run(None, feed | {"ratio": np.array(1, "f4")})

    assert_same(session.run(None, feed), cpu_session(model).run(None, feed))


def test_dropout_that_may_train_is_declined():
    model = parse("g (float[N] x, float ratio, bool train) => (float[N] y) { y = Dropout(x, ratio, train) }")

    assert "training_mode must be a constant" in declines(model)["Dropout"]


def test_arithmetic_on_shapes_can_size_a_tensor(rng):
    model = parse(
        """g (float[M, N] x) => (y) {
            shape = Shape(x)
            half = Div(shape, two)
            odd = Mod(shape, two)
            signed = Mod(shape, minus)
            most = Max(half, odd, signed)
            capped = Clip(most, "", two)
            empty = Equal(capped, zero)
            sizes = Where(empty, two, capped)
            y = Expand(two, sizes)
        }""",
        zero=np.int64(0),
        two=np.int64(2),
        minus=np.int64(-3),
    )

    assert_matches_reference(model, *({"x": normal(rng, *shape)} for shape in [(1, 9), (0, 2), (4, 3)]))


@given(mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=5, max_dims=4), st.integers(0, 2**32))
def test_any_shapes_broadcast_with_sizes_known_only_at_run_time(shapes, seed):
    rng = np.random.default_rng(seed)
    feed = {name: normal(rng, *shape) for name, shape in zip("abc", shapes.input_shapes, strict=True)}
    inputs = ", ".join(f"float[{','.join('?' * x.ndim)}] {name}".replace("[]", "") for name, x in feed.items())
    calls = ["Sub(a, b)", "Mean(a, b, c)", "Min(a, b, c)", "Where(less, b, c)"]

    ours = our_session(each(inputs, *calls, prelude="less = Less(a, b)")).run(None, feed)

    a, b, c = feed.values()
    expected = [a - b, (a + b + c) / 3, np.minimum(np.minimum(a, b), c), np.where(a < b, b, c)]
    assert_same(ours, [np.asarray(y, "f4") for y in expected])
