"""The generated maths functions, against NumPy's in a wider type."""

import math
import platform

import numpy as np
import pytest

from helpers import our_session, parse

TYPES = pytest.mark.parametrize(("element", "dtype"), [("float", np.dtype("f4")), ("double", np.dtype("f8"))])
# The oldest x86-64 has no fused multiply-add and no rounding instruction.
TARGETS = pytest.mark.parametrize("target", ["host", *(["x86-64"] if platform.machine() == "x86_64" else [])])
COUNT = 20_000
WIDE = np.longdouble
# Where long double is float64, the reference has an error of its own.
SLACK = 0 if np.finfo(WIDE).nmant > 52 else 1

# The reference, and the most ulps of error.
UNARY = {
    "Exp": (np.exp, 1.5),
    "Log": (np.log, 1),
    "Erf": (np.vectorize(math.erf, otypes=[WIDE]), 4),
    "Sin": (np.sin, 3),
    "Cos": (np.cos, 3),
    "Tan": (np.tan, 5),
    "Asin": (np.arcsin, 3),
    "Acos": (np.arccos, 2),
    "Atan": (np.arctan, 2.5),
    "Sinh": (np.sinh, 2),
    "Cosh": (np.cosh, 2),
    "Tanh": (np.tanh, 4),
    "Asinh": (np.arcsinh, 2.5),
    "Acosh": (np.arccosh, 2.5),
    "Atanh": (np.arctanh, 2.5),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), 2),
    "Softplus": (lambda x: np.logaddexp(x, 0), 3),
}


@pytest.fixture(autouse=True)
def _compiled_and_quiet(request):
    if request.config.getoption("--interpret"):
        pytest.skip("the interpreter uses NumPy's functions")
    with np.errstate(all="ignore"):
        yield


def special(dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, np.inf, np.nan, 0.5, 1, 2, 3, 1 + info.eps, 1 - info.epsneg, info.max, 4 * info.tiny], dtype)
    return np.concatenate([sizes, -sizes])


def any_size(rng, dtype):
    """Floats with every exponent."""
    x = np.frombuffer(rng.bytes(COUNT * dtype.itemsize), dtype)
    return np.where(np.isnan(x), 1, x)


def sweep(rng, dtype):
    widths = [0.5, 1, 2, 7, 1.2 * math.log(np.finfo(dtype).max), 1e6, 1e9]
    parts = [rng.uniform(-width, width, COUNT) for width in widths]
    near_one, near_axes = 1 + rng.uniform(-1, 1, COUNT) ** 9, np.arange(COUNT) * (np.pi / 2)
    nearest_to_an_axis = [6381956970095103 * 2.0**797]  # of all float64s
    return np.concatenate([special(dtype), any_size(rng, dtype), *parts, near_one, near_axes, nearest_to_an_axis])


def assert_within(ulps, actual, exact, name, *inputs):
    """Also compares NaNs, infinities and the signs of zeros."""
    info, rounded = np.finfo(actual.dtype), exact.astype(actual.dtype)
    close = abs(actual - exact) <= (ulps + SLACK) * np.spacing(np.minimum(abs(rounded), info.max / 1.5)).astype(WIDE)
    right = (close | (actual == rounded)) & (np.signbit(actual) == np.signbit(rounded))
    wrong = ~np.where(np.isnan(rounded), np.isnan(actual), right)
    assert not wrong.any(), f"{name}{[x[wrong][:4] for x in inputs]} is {actual[wrong][:4]}, not {rounded[wrong][:4]}"


@TYPES
@TARGETS
def test_unary_functions_are_accurate_over_the_whole_range(rng, element, dtype, target):
    nodes = "\n".join(f"{op.lower()} = {op}(x)" for op in UNARY)
    model = parse(f"g ({element}[N] x) => ({', '.join(UNARY).lower()}) {{ {nodes} }}", opset=22)
    session = our_session(model, target_cpu=target)
    x = sweep(rng, dtype).astype(dtype)

    for actual, (op, (reference, ulps)) in zip(session.run(None, {"x": x}), UNARY.items(), strict=True):
        assert_within(ulps, actual, reference(x.astype(WIDE)), op, x)


@TYPES
@TARGETS
def test_sigmoid_is_accurate_until_its_exponential_overflows(rng, element, dtype, target):
    session = our_session(parse(f"g ({element}[N] x) => (y) {{ y = Sigmoid(x) }}"), target_cpu=target)
    x = sweep(rng, dtype).astype(dtype)
    grown = np.exp(-x.astype(WIDE))

    [y] = session.run(None, {"x": x})

    assert_within(4, y, np.where(grown > np.finfo(dtype).max, 0, 1 / (1 + grown)), "Sigmoid", x)


@TYPES
@TARGETS
def test_pow_is_accurate_and_fmod_is_exact(rng, element, dtype, target):
    model = parse(f"g ({element}[N] x, {element}[N] y) => (p, m) {{ p = Pow(x, y)  m = Mod<fmod=1>(x, y) }}")
    bases = np.concatenate([abs(any_size(rng, dtype)), rng.uniform(0.5, 1.5, COUNT)]).astype(dtype)
    results_of_any_size = rng.uniform(-1.1, 1.1, bases.size) * math.log(np.finfo(dtype).max) / np.log(bases)
    cases = [
        [grid.ravel() for grid in np.meshgrid(special(dtype), special(dtype))],
        [bases, results_of_any_size],
        [any_size(rng, dtype), any_size(rng, dtype)],
        rng.uniform(-9, 9, (2, COUNT)),
        rng.integers(-12, 12, (2, COUNT)),
    ]
    x, y = np.concatenate(cases, axis=1).astype(dtype)

    power, rest = our_session(model, target_cpu=target).run(None, {"x": x, "y": y})

    assert_within(1, power, np.power(x.astype(WIDE), y), "Pow", x, y)
    assert_within(0, rest, np.fmod(x, y).astype(WIDE), "Mod", x, y)


def test_powers_that_float64_can_hold_are_exact():
    cases = [(base, n) for base in range(2, 200) for n in range(53) if base**n < 2**53]
    x, y = np.array(cases, "f8").T.copy()
    session = our_session(parse("g (double[N] x, double[N] y) => (p) { p = Pow(x, y) }"))

    assert session.run(None, {"x": x, "y": y})[0].tolist() == [base**n for base, n in cases]


@TYPES
def test_log_reads_subnormals(element, dtype):
    x = np.finfo(dtype).smallest_subnormal * np.array([1, 3, 1000, 2**22 + 1], dtype)

    [y] = our_session(parse(f"g ({element}[N] x) => (y) {{ y = Log(x) }}")).run(None, {"x": x})

    assert_within(1, y, np.log(x.astype(WIDE)), "Log", x)


def test_saturating_functions_reach_one_and_never_pass_it():
    session = our_session(parse("g (float[N] x) => (e, t) { e = Erf(x)  t = Tanh(x) }"))

    for y in session.run(None, {"x": np.linspace(2, 30, 200_000, dtype="f4")}):
        assert y.max() == y[-100_000:].min() == 1


@TYPES
def test_functions_work_on_scalars(element, dtype):
    model = parse(f"g ({element} x, {element} y) => (s, p, m) {{ s = Sin(x)  p = Pow(x, y)  m = Mod<fmod=1>(x, y) }}")
    x, y = np.array(1e22, dtype), np.array(0.3, dtype)

    actual = our_session(model).run(None, {"x": x, "y": y})

    np.testing.assert_allclose(actual, [np.sin(x), x**y, np.fmod(x, y)], rtol=4 * np.finfo(dtype).eps)
