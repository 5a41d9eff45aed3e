"""Winograd's convolutions give the answers of direct ones, and stay in use for ordinary networks."""

import numpy as np
import pytest

from helpers import assert_matches_reference, assert_same, cpu_session, normal, our_session, parse
from ortkiln.backends.cpu import backend as cpu
from ortkiln.backends.cpu import module
from ortkiln.backends.cpu.kernels.winograd import FROM_WINOGRAD, WINOGRAD
from ortkiln.targets import TARGETS

TUNED = [target.name for target in TARGETS if target.runs_here and target.name in ("x86-64-v4", "x86-64-v3", "aarch64")]
pytestmark = pytest.mark.skipif(not TUNED, reason="this processor has no tuned kernels")

IMAGE = "float[1, 32, 18, 18]"
CONV = "Conv<pads=[1, 1, 1, 1]>"
NUMBERS = {"zero": np.float32(0), "half": np.float32(0.5), "two": np.float32(2)}


@pytest.fixture
def transformed(monkeypatch, request):
    """For each program that is built, how many of its convolutions are Winograd's."""
    if request.config.getoption("--interpret"):
        pytest.skip("the interpreter has no kernels")
    counts, prepare = [], module.prepare

    def counting(g, *args):
        prepare(g, *args)
        counts.append(sum(node.op in (FROM_WINOGRAD, WINOGRAD) for node in g.main.walk()))

    monkeypatch.setattr(module, "prepare", counting)
    return counts


@pytest.fixture
def count_transformed(transformed, monkeypatch):
    """A function that tells that number for a model, without waiting for the compiler."""

    class Unloaded:
        cached, code = False, None

        def __init__(self, backend, program):
            module.prepare(program.graph, backend.target, backend.options)

        def load(self, shared):
            return self

    monkeypatch.setattr(cpu.CpuBackend, "build", lambda backend, program: Unloaded(backend, program))

    def count(model, **options):
        our_session(model, cache=0, **options)
        return transformed[-1]

    return count


def filters(rng, count=32, channels=32):
    return normal(rng, count, channels, 3, 3) / np.float32(3 * channels**0.5)


def convolution(w):
    return parse(f"g (float[N, {w.shape[1]}, H, W] x) => (float[N, {len(w)}, H, W] y) {{ y = {CONV}(x, w) }}", w=w)


def windows(x):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))


def assert_as_accurate_as_direct(session, w, x):
    """The bound of a direct sum: for each term, one rounding of the sum of the terms' sizes. An empty sum is 0."""
    [y] = session.run(None, {"x": x})
    exact, sizes = (
        np.einsum("nchwij,mcij->nmhw", *pair, optimize=True) for pair in [(windows(x), w), (abs(windows(x)), abs(w))]
    )
    assert (abs(y - exact) <= w[0].size * 2.0**-24 * sizes).all()


@pytest.mark.parametrize("target", TUNED)
def test_partial_tiles_and_odd_channels_match(target, rng, transformed):
    model = parse(
        """g (float[N, 35, H, W] x) => (float[N, 35, H, W] y, float[N, 35, P, Q] inner) {
            a = Conv<pads=[1, 1, 1, 1]>(x, w, bias)  b = Add(a, x)  y = Relu(b)
            inner = Conv<pads=[2, 0, 0, 2]>(y, w)
        }""",
        w=filters(rng, 35, 35),
        bias=normal(rng, 35),
    )
    feeds = [{"x": normal(rng, n, 35, h, w)} for n, h, w in [(1, 1, 1), (2, 4, 8), (1, 13, 6), (3, 18, 19), (0, 5, 5)]]
    holed = feeds[3]["x"] * (normal(rng, 3, 1, 18, 19) > 1)
    holed[1, 34, 17, 18] = np.nan

    assert_matches_reference(model, *feeds, {"x": holed}, options={"target_cpu": target}, tolerance=(1e-4, 3e-5))

    assert transformed == [2]


@pytest.mark.parametrize("target", TUNED)
@pytest.mark.parametrize("size", ["17, 22", "H, W"])
def test_joined_channels_match_in_three_kernels_and_in_one(target, size, rng, transformed):
    model = parse(
        f"""g (float[2, 5, {size}] x) => (float[2, 83, P, Q] y) {{
            a = Conv(x, few)  b = Conv(x, many)  c = Concat<axis=1>(b, a, b)  y = Conv<pads=[0, 1, 3, 1]>(c, w)
        }}""",
        few=normal(rng, 3, 5, 1, 1) / 2,
        many=normal(rng, 17, 5, 1, 1) / 2,
        w=filters(rng, 83, 37),
    )
    x = normal(rng, 2, 5, 17, 22)
    x[1, :, :9] = 0

    assert_matches_reference(model, x=x, options={"target_cpu": target})
    assert transformed == [1]


@pytest.mark.parametrize("size", ["19, 25", "H, W"])
def test_the_tiles_of_a_dilated_convolution_interleave(size, rng, transformed):
    node = "y = Conv<dilations=[2, 3], pads=[2, 1, 2, 3]>(x, w)"
    text = f"g (float[2, 32, {size}] x) => (float[2, 32, P, Q] y) {{ {node} }}"
    x = normal(rng, 2, 32, 19, 25)
    x[1, :, :9] = 0

    assert_matches_reference(parse(text, w=filters(rng)), x=x)
    assert transformed == [1]


@pytest.mark.parametrize(("target", "channels"), [*((target, 35) for target in TUNED), ("host", 16)])
def test_a_result_depends_on_its_own_window_alone(target, channels, rng, transformed):
    w = filters(rng, channels + 2, channels)
    w[3] = 0
    w[:, 5] = 0
    model = convolution(w)
    ours, reference = our_session(model, target_cpu=target), cpu_session(model)
    x = normal(rng, 2, channels, 19, 22)

    for value in (30, 1e2, 1e3, 1e4, 1e6, 1e20, -3.4e38, np.inf, -np.inf, np.nan):
        spoiled = x.copy()
        for place in [(0, 0, 13, 13), (0, -1, 3, 4), (0, 5, 7, 19), (1, 12, 18, 21), (1, 7, 0, 0), (1, 8, 8, 11)]:
            spoiled[place] = value
        assert_same(ours.run(None, {"x": spoiled}), reference.run(None, {"x": spoiled}), (1e-3, 1e-4))

    hole = np.ones_like(x)
    hole[:, :, 5:12, 6:9] = 0
    for image in (
        hole,
        x * hole,
        x * np.maximum(hole, 1e-4),
        x * (normal(rng, 2, 1, 19, 22) > 1.5),
        x * 10 ** rng.uniform(-6, 6, (2, 1, 19, 22)),
        x * 10 ** rng.uniform(-6, 6, (2, channels, 1, 1)),
        x * np.logspace(-20, 20, 22),
        x * hole * 1e-25,
        x * 1e37,
        x * 0,
    ):
        assert_as_accurate_as_direct(ours, w, image.astype(np.float32))
    assert transformed == [1]


def test_a_large_channel_with_small_weights_hides_no_outlier(rng, transformed):
    w, x = filters(rng), normal(rng, 1, 32, 18, 18)
    w[:, 0] *= 1e-6
    x[:, 0] *= 1e6
    x[0, 1, 9, 9] = 1e5

    assert_as_accurate_as_direct(our_session(convolution(w)), w, x)
    assert transformed == [1]


def test_pruned_weights_leave_exact_zeros_beside_other_filters_results(rng, transformed):
    w = filters(rng) * (rng.random((32, 32, 3, 3)) > 0.5)
    x = np.zeros((1, 32, 24, 24), np.float32)
    x[0, 4, ::3, ::3] = 1 + rng.random((8, 8))  # one in every window
    model = convolution(w)

    [ours], [expected] = (session.run(None, {"x": x}) for session in (our_session(model), cpu_session(model)))

    np.testing.assert_array_equal(np.sign(ours), np.sign(expected))
    assert (expected == 0).any() and transformed == [1]


def test_an_empty_window_gives_exactly_the_bias(rng, transformed):
    bias, x = normal(rng, 32), normal(rng, 1, 32, 18, 18)
    x[:, :, 3:10, 6:15] = 0
    model = parse(f"g ({IMAGE} x) => ({IMAGE} y) {{ y = {CONV}(x, w, bias) }}", w=filters(rng), bias=bias)

    [y] = our_session(model).run(None, {"x": x})

    assert (y[0, :, 4:9, 7:14] == bias[:, None, None]).all()
    assert transformed == [1]


def test_only_tiles_that_need_it_are_summed_directly(rng, transformed):
    """Equal windows have equal direct sums, while Winograd's rounding depends on the place in the tile."""
    half = filters(rng, 32, 16)
    w = np.hstack([half, -half])
    session = our_session(convolution(w))
    x = np.tile(normal(rng, 1, 32, 5, 5), (1, 1, 13, 13))  # each window comes again at another place in a tile

    def share_of_direct_vectors(image):
        [y] = session.run(None, {"x": image})
        return (y[..., 1:-6, 1:-6] == y[..., 6:-1, 6:-1]).reshape(4, 8, -1).all(1).mean()

    assert share_of_direct_vectors(x) < 0.01
    assert share_of_direct_vectors(x + 1000) == 1  # the filters cancel this offset
    assert_as_accurate_as_direct(session, w, x + 1000)
    assert transformed == [1]


def test_whole_numbers_stay_whole_in_an_output(rng):
    half = rng.integers(-3, 4, (32, 16, 3, 3)).astype(np.float32)
    images = [rng.integers(low, low + 4, (1, 32, 18, 18)).astype(np.float32) for low in (-2, 0, 10_000)]

    assert_matches_reference(convolution(np.hstack([half, -half])), *({"x": x} for x in images), tolerance=(0, 0))


def test_masks_and_signs_match_after_comparisons_and_casts(rng):
    model = parse(
        f"""g ({IMAGE} x) => (bool[1, 32, 18, 18] hole, int32[1, 32, 18, 18] count, {IMAGE} sign) {{
            seen = {CONV}(x, ones)  hole = Equal(seen, zero)  count = Cast<to=6>(seen)
            votes = {CONV}(x, signs)  sign = Sign(votes)
        }}""",
        ones=np.ones((32, 32, 3, 3), np.float32),
        signs=np.sign(filters(rng)),
        zero=NUMBERS["zero"],
    )
    mask = np.ones((1, 32, 18, 18), np.float32)
    mask[:, :, 3:11, 5:14] = 0

    assert_matches_reference(model, {"x": mask}, {"x": np.sign(normal(rng, 1, 32, 18, 18))}, tolerance=(0, 0))


def with_part(w, place, value):
    w = w.copy()
    w[place] = value
    return w


@pytest.mark.parametrize(
    ("change", "count"),
    [
        pytest.param(lambda w: np.rint(w * 50), 0, id="whole"),
        pytest.param(lambda w: np.rint(w * 1e6), 0, id="large whole"),
        pytest.param(lambda w: np.rint(w * 256) / 256, 0, id="binary fractions"),
        pytest.param(lambda w: np.sign(w) * 2**-30, 0, id="tiny powers of two"),
        pytest.param(lambda w: with_part(w, 7, 1), 0, id="one filter counts"),
        pytest.param(lambda w: w * np.eye(32, dtype=np.float32)[..., None, None], 0, id="separate channels"),
        pytest.param(lambda w: with_part(w, (1, 2, 0, 0), np.inf), 0, id="infinity"),
        pytest.param(lambda w: with_part(w, (1, 2, 0, 0), np.nan), 0, id="NaN"),
        pytest.param(lambda w: w * 1e37, 0, id="huge"),
        pytest.param(lambda w: w.astype(np.float16).astype(np.float32), 1, id="from float16"),
        pytest.param(lambda w: (w.view(np.int32) & -65536).view(np.float32), 1, id="from bfloat16"),
        pytest.param(lambda w: with_part(with_part(w, np.s_[:12], 0), np.s_[:, :12], 0), 1, id="pruned channels"),
        pytest.param(lambda w: with_part(w, 7, 2**-24), 1, id="one filter has faded"),
    ],
)
def test_weights_decide_whether_sums_are_direct(change, count, rng, count_transformed):
    assert count_transformed(convolution(change(filters(rng)))) == count


BRANCHES = "then_branch = t () => (float[] a) { a = Relu(c) }, else_branch = e () => (float[] b) { b = Neg(x) }"
CARRYING = f"""body = b (int64 i, bool go, {IMAGE} last) => (bool on, {IMAGE} next) {{
    on = Identity(go)  whole = Floor(last)  next = {CONV}(whole, w) }}"""


def after_convolution(rng, steps):
    return parse(
        f"g ({IMAGE} x, bool flag) => (float[] y) {{ c = {CONV}(x, w)  {steps}  y = Cast<to=1>(z) }}",
        w=filters(rng),
        mix=normal(rng, 32, 32, 1, 1),
        slope=normal(rng, 32, 1, 1),
        gain=normal(rng, 32),
        trips=np.int64(3),
        one=np.array([1]),
        **NUMBERS,
    )


@pytest.mark.parametrize(
    "steps",
    [
        "z = Equal(c, zero)",
        "z = Greater(c, half)",
        "z = Sign(c)",
        "r = Relu(c)  s = Mul(r, two)  z = Round(s)",
        "t = Transpose(c)  z = Cast<to=6>(t)",
        "z = Cast<to=9>(c)",
        "z = ArgMax<axis=1>(c)",
        "v, z = TopK(c, one)",
        "s = Sigmoid(c)  p = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(s)  z = Equal(s, p)",
        "m = Less(c, zero)  z = Where(m, x, two)",
        "z = Div(x, c)",
        "a = Abs(c)  z = Log(a)",
        f"r = If(flag) <{BRANCHES}>  z = Floor(r)",
        f"z = Loop(trips, flag, c) <{CARRYING}>",
    ],
)
def test_a_result_that_reaches_a_step_or_a_pole_is_summed_directly(steps, rng, count_transformed):
    assert count_transformed(after_convolution(rng, steps)) == 0


ACTIVATIONS = ["Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Gelu", "HardSwish", "Mish", "Softplus", "Softsign", "Tanh"]


@pytest.mark.parametrize(
    "steps",
    [
        *(f"z = {name}(c)" for name in ACTIVATIONS),
        "z = PRelu(c, slope)",
        "s = Sigmoid(c)  z = Mul(c, s)",
        "z = Clip(c, zero, two)",
        "m = Greater(c, zero)  s = Mul(c, slope)  z = Where(m, c, s)",
        "m = Greater(c, zero)  f = Cast<to=1>(m)  z = Mul(c, f)",
        "z = Pow(c, two)",
        "z = IsNaN(c)",
        "z = MaxPool<kernel_shape=[2, 2]>(c)",
        "z = InstanceNormalization(c, gain, gain)",
        "r = Relu(c)  p = GlobalAveragePool(r)  z = ArgMax<axis=1>(p)",
        "r = Relu(c)  m = Conv(r, mix)  s = Sigmoid(m)  z = Greater(s, half)",
        f"z = If(flag) <{BRANCHES}>",
    ],
)
def test_ordinary_networks_keep_winograd(steps, rng, count_transformed):
    assert count_transformed(after_convolution(rng, steps)) == 1


def test_the_option_makes_every_convolution_direct(rng, count_transformed):
    assert count_transformed(convolution(filters(rng)), winograd=0) == 0
