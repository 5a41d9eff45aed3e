"""Graphs that strain the schedule, the size arithmetic and the limits of kernels."""

import numpy as np
import pytest

from helpers import assert_matches_reference, normal, parse

pytestmark = pytest.mark.usefixtures("each_backend")

INT64_MAX = 2**63 - 1


def ints(*values):
    return np.array(values, np.int64)


def test_tensor_stored_for_one_reader_lives_until_the_others_have_run(rng):
    """`part` is stored only for the Reshape, which Size puts after the Neg. The Add then reads it through the Neg."""
    model = parse(
        """g (float[8,5] x) => (float[8,4] y) {
            part = Slice(x, one, five, one)
            negated = Neg(part)
            size = Size(negated)
            shape = Reshape(size, one)
            flat = Reshape(part, shape)
            a = CumSum(flat, axis)
            b = CumSum(a, axis)
            c = Reshape(b, back)
            y = Add(negated, c)
        }""",
        one=ints(1),
        five=ints(5),
        back=ints(8, 4),
        axis=np.int64(0),
    )
    assert_matches_reference(model, x=normal(rng, 8, 5), tolerance=(1e-4, 1e-3))


def test_kernel_may_depend_on_more_sizes_than_a_dispatch_has_arguments(rng):
    names = [f"x{number}" for number in range(40)]
    model = parse(
        f"""g ({", ".join(f"float[2,n{name}] {name}" for name in names)}) => (float[2,?] y, float[2,?] z) {{
            joined = Concat<axis=1>({", ".join(names)})
            y = Softmax(joined)
            z = Neg(y)
        }}"""
    )
    feeds = [{name: normal(rng, 2, rng.integers(4)) for name in names} for _ in range(2)]
    assert_matches_reference(model, *feeds)


def test_size_may_be_a_deep_expression(rng):
    steps = "\n".join(f"x{number + 1} = Slice(x{number}, one, last)" for number in range(150))
    model = parse(f"g (float[n] x0) => (float[?] x150) {{ {steps} }}", one=ints(1), last=ints(-1))
    assert_matches_reference(model, {"x0": normal(rng, 320)}, {"x0": normal(rng, 7)})


def test_long_chain_of_concats(rng):
    steps = "\n".join(f"x{number + 1} = Concat<axis=0>(x{number}{', w' * 8})" for number in range(39))
    model = parse(f"g (float[2] x0, float[1] w) => (float[?] x39) {{ {steps} }}")
    assert_matches_reference(model, x0=normal(rng, 2), w=normal(rng, 1))


def test_arithmetic_on_sizes_wraps(rng):
    model = parse(
        """g (float[n] x) => (int64[2] narrowed, int64[1] hashed, bool[1] negative) {
            size = Shape(x)
            pair = Concat<axis=0>(size, most)
            pair32 = Cast<to=6>(pair)
            narrowed = Cast<to=7>(pair32)
            size32 = Cast<to=6>(size)
            product = Mul(size32, prime)
            hashed = Cast<to=7>(product)
            beyond = Add(size, most)
            negative = Less(beyond, size)
        }""",
        most=ints(INT64_MAX),
        prime=np.int32([2**31 - 1]),
    )
    assert_matches_reference(model, x=normal(rng, 6))


def test_attention_whose_nan_guard_adds_an_axis(rng):
    model = parse(
        """g (float[5,8] q, float[8,7] k, float[1,7,8] v) => (float[1,5,8] y) {
            scores = MatMul(q, k)
            p = Softmax(scores)
            bad = IsNaN(p)
            weights = Where(bad, zero, p)
            mixed = MatMul(weights, v)
            y = Relu(mixed)
        }""",
        zero=np.zeros((1, 1, 1), np.float32),
    )
    assert_matches_reference(model, q=normal(rng, 5, 8), k=normal(rng, 8, 7), v=normal(rng, 1, 7, 8))


def test_extreme_slices_from_data(rng):
    model = parse(
        "g (float[n] x, int64[1] a, int64[1] b, int64[1] s) => (float[?] y) { y = Slice(x, a, b, axes, s) }",
        axes=ints(0),
    )
    cases = [
        (0, INT64_MAX, INT64_MAX),
        (-1, -INT64_MAX - 1, -INT64_MAX),
        (-INT64_MAX - 1, 2**32, 2**32),
        (2**32, -(2**32), -1),
        (1, 2**31, 2),
    ]
    x = normal(rng, 7)
    assert_matches_reference(model, *({"x": x, "a": ints(a), "b": ints(b), "s": ints(s)} for a, b, s in cases))


def test_partition_without_outputs(rng):
    model = parse(
        """g (float[n,n] x) => (float y) {
            y = Det(x)
            dead = MatMul(x, x)
        }"""
    )
    assert_matches_reference(model, x=normal(rng, 3, 3), options={"fallback": True})


def test_body_input_hides_an_outer_constant(rng):
    model = parse(
        """g (float[3] x, int64 trips) => (float[3] y) {
            start = Add(x, w)
            y = Loop(trips, , start) <body = b (int64 i, bool c, float[3] w) => (bool go, float[3] next) {
                go = Identity(c)
                next = Add(w, w)
            }>
        }""",
        w=normal(rng, 3),
    )
    assert_matches_reference(model, x=normal(rng, 3), trips=np.array(3))


def test_nested_loops_that_swap_grow_and_branch(rng):
    """More iterations than one submission holds, and numbers beyond 32 bits in the host's arithmetic."""
    model = parse(
        """g (float[n] a, float[m] b, int64 trips, int64 big) => (float[?] p, float[?] q, int64[?] log, float[?] w2) {
            p, q, w2, log = Loop(trips, , a, b, w) <body = outer (int64 i, bool c, float[?] u, float[?] v, float[?] k)
                    => (bool go, float[?] v2, float[?] u2, float[?] k2, int64 entry) {
                go = Identity(c)
                v2 = Identity(v)
                shifted = Sub(big, i)
                entry = Div(shifted, seven)
                rest = Mod(shifted, seven)
                some = Less(rest, two)
                u2, k2 = If(some) <
                    then_branch = yes () => (float[?] grown, float[?] same) {
                        grown = Loop(rest, , u) <body = inner (int64 j, bool d, float[?] t) => (bool on, float[?] t2) {
                            on = Identity(d)
                            top = ReduceMax(k)
                            t2 = Concat<axis=0>(top, t)
                        }>
                        same = Neg(w)
                    },
                    else_branch = no () => (float[?] negated, float[?] kept) {
                        negated = Neg(u)
                        kept = Identity(k)
                    }>
            }>
        }""",
        w=normal(rng, 100),
        seven=np.int64(7),
        two=np.int64(2),
    )
    cases = [(300, -(2**40) + 3, 3), (0, 0, 2), (9, 2**31 + 4, 0), (1, 2**32, 1)]
    feeds = [{"a": normal(rng, n), "b": normal(rng, 2), "trips": np.array(t), "big": np.array(b)} for t, b, n in cases]
    assert_matches_reference(model, *feeds)
