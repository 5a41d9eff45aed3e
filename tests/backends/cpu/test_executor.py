import multiprocessing

import numpy as np
import pytest

import ortkiln
from helpers import assert_matches_reference, assert_same, cpu_session, normal, our_session, parse
from provider.support import needs_ort

REVERSE = "g (float[N] x) => (float[N] y) { r = Slice(x, last, first, axis, last)  y = Add(r, x) }"


@pytest.fixture(scope="module")
def mirror():
    return our_session(parse(REVERSE, last=[-1], first=[-(2**62)], axis=[0]))


@pytest.mark.parametrize("offset", [0, 1, 4, 36])
def test_inputs_may_lie_anywhere(mirror, rng, offset):
    x = np.zeros(4000 + offset, np.uint8)[offset:].view(np.float32)
    x[:] = normal(rng, 1000)
    x.flags.writeable = False

    np.testing.assert_array_equal(mirror.run(None, {"x": x})[0], x + x[::-1])


def test_an_output_may_be_bound_to_an_input_s_memory(mirror, rng):
    x = normal(rng, 1000)
    expected = x + x[::-1]
    binding = mirror.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, x.shape, x.ctypes.data)

    mirror.run_with_iobinding(binding)

    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("offset", [0, 1])
def test_runs_on_the_same_memory_see_its_new_contents(mirror, rng, offset):
    x = np.zeros(4000 + offset, np.uint8)[offset:].view(np.float32)
    y = np.empty_like(x)
    binding = mirror.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, x.shape, y.ctypes.data)

    for _ in range(3):
        x[:] = normal(rng, 1000)
        mirror.run_with_iobinding(binding)
        np.testing.assert_array_equal(y, x + x[::-1])


@pytest.fixture
def without_python(monkeypatch):
    ortkiln.register()
    monkeypatch.delattr("ortkiln.provider.kernel.PartitionKernel.compute")


@needs_ort(27, "a node whose body reads outer values is declined")
def test_no_run_that_fits_enters_python_whatever_its_sizes(rng, without_python):
    model = parse(
        """g (float[N, 8] x, int64 trips, bool c) => (int64[2, K] found, float[?, 8] grown, float[T, N, 8] all) {
            positive = Relu(x)  found = NonZero(positive)
            start = If(c) <then_branch = a () => (float[?, 8] p) { p = Concat<axis=0>(x, x) },
                           else_branch = b () => (float[?, 8] q) { q = Neg(x) }>
            grown, all = Loop(trips, , start) <body = step (int64 i, bool go, float[?, 8] v) =>
                (bool again, float[?, 8] longer, float[N, 8] each) {
                again = Identity(go)  longer = Concat<axis=0>(v, x)  f = Cast<to=1>(i)  each = Mul(x, f)
            }>
        }"""
    )
    runs = [(3, 2, True), (1, 1, False), (700, 40, True), (5, 1500, False)]

    assert_matches_reference(
        model, *({"x": normal(rng, n, 8), "trips": np.array(t), "c": np.array(c)} for n, t, c in runs)
    )


def test_a_general_variant_serves_later_runs_without_python(rng, request):
    model = parse("g (float[A] a, float[B] b) => (float[C] y) { y = Add(a, b) }")
    session = our_session(model)
    session.run(None, {"a": normal(rng, 3), "b": normal(rng, 1)})
    request.getfixturevalue("without_python")

    for a, b in [(1, 7), (4, 4), (9, 1)]:
        feed = {"a": normal(rng, a), "b": normal(rng, b)}
        np.testing.assert_array_equal(session.run(None, feed)[0], feed["a"] + feed["b"])


def test_a_kernel_takes_its_further_sizes_from_a_table(rng, monkeypatch):
    monkeypatch.setattr("ortkiln.backends.codegen.library.MOST_ARGUMENTS", 1)
    monkeypatch.setattr("ortkiln.backends.cpu.kernels.kernel.MOST_ARGUMENTS", 1)
    model = parse("g (float[A, B, C] x) => (float[C, A, B] y) { y = Transpose<perm=[2, 0, 1]>(x) }")

    assert_matches_reference(model, x=normal(rng, 3, 50, 70), options={"cache": 0})


def test_one_long_reduction_is_right_when_workers_share_it(rng):
    model = parse(
        "g (float[M, 384] x) => (float[1, 1] top, float[1, 1] sum) { top = ReduceMax(x)  sum = ReduceSum(x) }"
    )

    assert_matches_reference(model, *({"x": abs(normal(rng, rows, 384))} for rows in (0, 1, 1001)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_can_use_an_inherited_session(mirror, rng):
    x = normal(rng, 1_000_000)
    mirror.run(None, {"x": x})
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    child = context.Process(target=lambda: answers.put(mirror.run(None, {"x": x})[0][0]), daemon=True)

    child.start()
    child.join(60)

    assert child.exitcode == 0
    assert answers.get() == x[0] + x[-1]


def test_an_impossibly_large_tensor_is_an_error():
    session = our_session(parse("g (int64[2] shape) => (float[A, B] y) { y = ConstantOfShape(shape) }"))

    for shape, message in [([2**32, 2**32], "too large"), ([2**23, 2**23], "not enough memory")]:
        with pytest.raises(Exception, match=message):
            session.run(None, {"shape": np.array(shape)})
    assert session.run(None, {"shape": np.array([2, 3])})[0].shape == (2, 3)


def test_long_chains_and_many_operands_are_split_into_kernels(rng):
    names = [f"x{i}" for i in range(70)]
    chain = " ".join(f"c{i + 1} = {'Neg' if i % 2 else 'Abs'}(c{i})" for i in range(600))
    inputs = ", ".join(f"float[N] {name}" for name in names)
    model = parse(
        f"""g ({inputs}) => (float[N] c600, float[M] joined) {{
            c0 = Sum({", ".join(names)})  {chain}  joined = Concat<axis=0>({", ".join(names)})
        }}"""
    )

    assert_matches_reference(model, {name: normal(rng, 21) for name in names})


@pytest.mark.parametrize("threads", [2, 5])
def test_workers_claim_each_part_once_in_kernels_that_overlap(rng, threads):
    """On new data each time so that a missed part shows."""
    names = [f"y{number}" for number in range(17)]
    outputs = ", ".join(f"float[N, 96] {name}" for name in names)
    nodes = "  ".join(f"{name} = MatMul(x, {name}w)" for name in names)
    model = parse(f"g (float[N, 8] x) => ({outputs}) {{ {nodes} }}", **{f"{n}w": normal(rng, 8, 96) for n in names})
    feeds = [{"x": normal(rng, rows, 8)} for rows in (1, 0, *rng.integers(100, 3000, 12))]

    assert_matches_reference(model, *feeds, options={"threads": threads})


def test_sizes_are_kept_only_from_a_run_that_passed_the_guard(rng):
    model = parse("g (float[N, K] a, float[K, M] b) => (float[N, M] y) { y = MatMul(a, b) }")
    session, reference = our_session(model), cpu_session(model)
    first, second = ({"a": normal(rng, n, 3), "b": normal(rng, 3, 4)} for n in (2, 9))

    for feed in (first, first, second, first):
        assert_same(session.run(None, feed), reference.run(None, feed))
        for _ in range(2):
            with pytest.raises(Exception, match="MatMul"):
                session.run(None, feed | {"b": normal(rng, 5, 7)})
        assert_same(session.run(None, feed), reference.run(None, feed))
