"""Shapes that are awkward or wrongly declared, and data that no answer exists for."""

import numpy as np
import pytest

from helpers import assert_matches_reference, assert_same, cpu_session, normal, our_session, parse
from ortkiln.runtime.fallback import CpuRunner

pytestmark = pytest.mark.usefixtures("each_backend")


def i64(value):
    return np.array(value, np.int64)


def test_scalars_and_empty_tensors_pass_through_a_graph(rng):
    model = parse(
        """g (float[R, C] x, float k) => (float[R, R] gram, float total, float[C] sums, float[?] flat, float root) {
            scaled = Mul(x, k)
            turned = Transpose(scaled)
            gram = MatMul(scaled, turned)
            total = ReduceSum<keepdims=0>(gram)
            sums = ReduceSum<keepdims=0>(scaled, rows)
            flat = Reshape(turned, all)
            root = Sqrt(k)
        }""",
        rows=i64([0]),
        all=i64([-1]),
    )
    shapes = [(0, 3), (2, 3), (3, 0), (0, 0), (1, 1)]

    assert_matches_reference(model, *({"x": normal(rng, *shape), "k": normal(rng)} for shape in shapes))


def test_a_dynamic_axis_broadcasts_when_it_is_one(rng):
    model = parse("g (float[N, M] a, float[N, M] b) => (float[N, M] y) { y = Sub(a, b) }")
    pairs = [((3, 4), (3, 4)), ((1, 4), (3, 4)), ((3, 1), (1, 17)), ((1, 1), (0, 2)), ((3, 4), (3, 4))]

    assert_matches_reference(model, *({"a": normal(rng, *a), "b": normal(rng, *b)} for a, b in pairs))


def test_sizes_may_come_from_data(rng):
    model = parse(
        """g (float[N] x, int64[2] shape, int64 end) => (float[?, ?] folded, int64[?] steps, int64[2, ?] positive) {
            folded = Reshape(x, shape)
            steps = Range(one, end, three)
            kept = Relu(folded)
            positive = NonZero(kept)
        }""",
        one=i64(1),
        three=i64(3),
    )
    runs = [(12, [3, -1], 11), (1, [1, 1], 1), (34, [17, 2], -4)]

    assert_matches_reference(model, *({"x": normal(rng, n), "shape": i64(s), "end": i64(e)} for n, s, e in runs))


def after_a_cpu_node(declared, rest, **weights):
    """`rest` reads `h`, which the CPU provider makes with the shape that `x` is reshaped to, whatever is declared."""
    return parse(
        f"""g (float[N] x, int64[?] shape) => (float[] y) <float[{declared}] h> {{
            folded = Reshape(x, shape)
            list = SequenceConstruct(folded)
            h = SequenceAt(list, zero)
            {rest}
        }}""",
        zero=i64(0),
        **weights,
    )


def folded(rng, *shape):
    return {"x": normal(rng, np.prod(shape)), "shape": i64(shape)}


@pytest.mark.parametrize("shape", [(5, 4), (2, 3, 4), (4,)], ids=["size", "higher rank", "lower rank"])
def test_a_wrongly_declared_shape_gives_the_right_answer(rng, shape):
    model = after_a_cpu_node("2, 4", "y = MatMul(h, w)", w=normal(rng, 4, 3))
    feeds = folded(rng, *shape), folded(rng, 2, 4), folded(rng, *shape)

    plan = assert_matches_reference(model, *feeds, options={"fallback": True})

    assert [partition.op_types for partition in plan.partitions] == [("MatMul",)]


def test_a_wrongly_declared_output_gets_its_true_shape(rng):
    model = parse("g (float[N] x) => (float[N] y) { y = Concat<axis=0>(x, x) }")

    assert_matches_reference(model, x=normal(rng, 3))


# Sizes of one name are taken to be equal at first, which settles the branch. In the other, data decides a rank.
RANK_DEPENDS_ON_SIZES = """g (float[N] a, float[N] b) => (float[] y) {
    left = Size(a)
    right = Size(b)
    alike = Equal(left, right)
    y = If(alike) <
        then_branch = dot () => (float[] p) { p = MatMul(a, b) },
        else_branch = pick () => (float[] q) {
            total = ReduceSum<keepdims=0>(b)
            is_set = Cast<to=9>(total)
            q = If(is_set) <
                then_branch = sum () => (float[] s) { s = Identity(total) },
                else_branch = join () => (float[] j) { j = Concat<axis=0>(a, b) }>
        }
    >
}"""


def test_a_nested_cpu_session_runs_what_no_program_can(rng, monkeypatch):
    runs, run = [], CpuRunner.run
    monkeypatch.setattr(CpuRunner, "run", lambda *args: runs.append(run(*args)))
    feeds = [{"a": normal(rng, 3), "b": normal(rng, size)} for size in (3, 2, 3)]

    assert_matches_reference(parse(RANK_DEPENDS_ON_SIZES), *feeds, options={"fallback": True})

    assert len(runs) == 1


def test_the_last_resort_is_an_error_when_fallback_is_disabled(rng):
    model = parse(RANK_DEPENDS_ON_SIZES)
    session, good = our_session(model), {"a": normal(rng, 3), "b": normal(rng, 3)}

    with pytest.raises(Exception, match=r"ranks 0 and 1.*fallback to the CPU provider is disabled"):
        session.run(None, good | {"b": normal(rng, 2)})
    assert_same(session.run(None, good), cpu_session(model).run(None, good))


def test_a_feed_overrides_an_initializer(rng):
    model = parse(
        """g (float[2, 6] x, float[6, N] w, int64[2] shape) => (float[?, ?] y) {
            product = MatMul(x, w)
            y = Reshape(product, shape)
        }""",
        w=normal(rng, 6, 4),
        shape=i64([-1, 2]),
    )
    x = {"x": normal(rng, 2, 6)}

    assert_matches_reference(model, x, x | {"w": normal(rng, 6, 4)}, x | {"shape": i64([1, 8])}, x)


def test_outputs_share_no_memory_with_inputs_constants_or_each_other(rng):
    model = parse(
        """g (float[N] x) => (float[N] copy, float[1, N] view, float[70] weights, float[N] y, float[N] twin) {
            copy = Identity(x)
            view = Unsqueeze(x, first)
            weights = Identity(w)
            y = Neg(x)
            twin = Neg(x)
        }""",
        first=i64([0]),
        w=normal(rng, 70),
    )
    session, feed = our_session(model), {"x": normal(rng, 5)}
    expected = [array.copy() for array in cpu_session(model).run(None, feed)]

    for _ in range(2):
        for output, wanted in zip(session.run(None, feed), expected, strict=True):
            assert_same([output], [wanted])
            output[...] = np.nan


@pytest.fixture(scope="module")
def fragile(each_backend):
    """A session in which each input can make one node fail, a feed that is good, and the answer to it."""
    model = parse(
        """g (float[N, 4] x, int64[2] rows, int64[1, 1] place, float[M] bias, float[K, 2] w, int64[2] shape)
            => (float[?, 4] picked, float[N, 4] patched, float[?, ?] shifted, float[N, 2] product, float[?, ?] folded) {
            picked = Gather(x, rows)
            patched = ScatterND(x, place, patch)
            shifted = Add(x, bias)
            product = MatMul(x, w)
            folded = Reshape(x, shape)
        }""",
        patch=np.ones((1, 4), np.float32),
    )
    rng = np.random.default_rng(0)
    feed = {"x": normal(rng, 3, 4), "bias": normal(rng, 4), "w": normal(rng, 4, 2)}
    feed |= {"rows": i64([2, -3]), "place": i64([[1]]), "shape": i64([2, 6])}
    return our_session(model), feed, cpu_session(model).run(None, feed)


@pytest.mark.parametrize(
    ("name", "value", "node"),
    [
        *(("rows", i64([0, row]), "Gather node 'picked'") for row in (3, -4, 2**32, 2**63 - 1, -(2**63))),
        *(("place", i64([[row]]), "ScatterND node 'patched'") for row in (3, -(2**40))),
        ("bias", np.ones(3, np.float32), "Add node 'shifted'"),
        ("w", np.ones((5, 2), np.float32), "MatMul node 'product'"),
        *(
            ("shape", i64(shape), "Reshape node 'folded'")
            for shape in ([5, 2], [5, -1], [-1, -1], [-2, -6], [2**62 + 3, 4])
        ),
    ],
)
def test_bad_data_names_the_node_and_leaves_the_session_usable(fragile, name, value, node):
    session, feed, expected = fragile

    with pytest.raises(Exception, match=node):
        session.run(None, feed | {name: value})
    assert_same(session.run(None, feed), expected)


def test_integer_division_never_kills_the_process():
    model = parse("g (int32[N] a, int32[N] b) => (int32[N] q, int32[N] r) { q = Div(a, b)  r = Mod(a, b) }")
    session = our_session(model)

    assert_same(session.run(None, {"a": np.int32([-(2**31)]), "b": np.int32([-1])}), [*np.int32([[-(2**31)], [0]])])
    with pytest.raises(Exception, match=r"(Div|Mod) node"):
        session.run(None, {"a": np.int32([7, 1]), "b": np.int32([2, 0])})
    assert_same(session.run(None, {"a": np.int32([7]), "b": np.int32([2])}), [*np.int32([[3], [1]])])


def test_nan_and_infinities_travel_as_on_the_cpu_provider(rng):
    model = parse(
        """g (float[N, 3] x) => (float[N, 3] zero, float[N, 3] one, float[N, 3] bent, float[N, 20] y, float[N] sum) {
            zero = Sub(x, x)
            one = Div(x, x)
            bent = Tanh(x)
            y = MatMul(x, w)
            sum = ReduceSum<keepdims=0>(x, last)
        }""",
        w=normal(rng, 3, 20),
        last=i64([1]),
    )

    assert_matches_reference(model, x=np.float32([[np.nan, 1, 2], [np.inf, 0, 1], [np.inf, -np.inf, 1], [1, 2, 3]]))
