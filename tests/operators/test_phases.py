"""A transform stays on the CPU provider if that provider's rounding noise decides a result."""

import numpy as np
import pytest

from helpers import assert_matches_reference, assert_same, cpu_session, normal, our_session, parse

CONSTANTS = {
    "hop": np.array(5),
    "window": np.hanning(21)[:20].astype(np.float32),
    "first": np.array(0),
    "second": np.array(1),
    "last": np.array([-1]),
    "zero": np.float32(0),
    "two": np.float32(2),
    "pick": np.float32([0, 1]),
    "mix": np.ones((11, 4), np.float32),
}
PARTS = "re = Gather<axis = 3>(z, first)  im = Gather<axis = 3>(z, second)"
SIZE = "size = ReduceL2<keepdims = 0>(z, last)"


def reading(steps):
    """`steps` make `y` from a spectrum's parts."""
    return parse(
        f"g (float[1, T, 1] x) => (float[A, B, C] y) {{ z = STFT(x, hop, window) {PARTS} {steps} }}", **CONSTANTS
    )


def reasons(session):
    return {decline.op_type: decline.reason for decline in session.plan.declined}


@pytest.mark.parametrize(
    ("steps", "reader"),
    [
        ("ratio = Div(im, re)  y = Atan(ratio)", "Div"),
        ("turned = Transpose(im)  flipped = Neg(turned)  y = Sign(flipped)", "Sign"),
        ("cross = Mul(re, im)  above = Greater(cross, zero)  y = Cast<to = 1>(above)", "Greater"),
        ("set = Cast<to = 9>(im)  y = Cast<to = 1>(set)", "Cast"),
        ("y = Floor(im)", "Floor"),
        ("picked = MatMul(z, pick)  y = Sign(picked)", "Sign"),
        ("far = Abs(im)  none = Equal(far, zero)  y = Cast<to = 1>(none)", "Equal"),
        (f"{SIZE}  y = Div(im, size)", "Div"),
        (f"{SIZE}  inverse = Reciprocal(size)  y = Mul(inverse, re)", "Mul"),
        (
            """top = ReduceMax<keepdims = 0>(x)  loud = Greater(top, zero)
            y = If(loud) <then_branch = a () => (float[A, B, C] s) { s = Sign(im) },
                          else_branch = b () => (float[A, B, C] r) { r = Relu(im) }>""",
            "Sign",
        ),
        (
            """shape = Shape(re)  blank = ConstantOfShape(shape)
            y, held = Loop(hop, , blank, blank) <body = b (int64 i, bool go, float[A, B, C] s, float[A, B, C] h)
                => (bool more, float[A, B, C] s2, float[A, B, C] h2) {
                more = Identity(go)  s2 = Sign(h)  h2 = Identity(im)
            }>""",
            "Sign",
        ),
    ],
)
def test_a_transform_whose_phase_or_sign_is_taken_is_left(rng, steps, reader):
    model, feed = reading(steps), {"x": normal(rng, 1, 300, 1)}

    session = our_session(model, fallback=True)

    assert reasons(session)["STFT"].startswith(f"{reader} node")
    assert_same(session.run(None, feed), cpu_session(model).run(None, feed))


def test_what_follows_a_phase_stays_ours_though_its_rank_is_not_declared(rng):
    model = parse(
        f"""g (float[1, T, 1] x, int64[1] batch) => (float[A, B, C] y) {{
            shape = Concat<axis = 0>(batch, last)  rows = Reshape(x, shape)  step = Abs(hop)
            z = STFT(rows, step, window)  {PARTS}  signs = Sign(im)  y = MatMul(signs, mix)
        }}""",
        **CONSTANTS,
    )

    plan = assert_matches_reference(model, x=normal(rng, 1, 300, 1), batch=np.array([2]), options={"fallback": True})

    assert not {"Sign", "MatMul"} & {decline.op_type for decline in plan.declined}


def test_magnitudes_powers_and_mixtures_stay_ours(rng):
    model = reading(
        f"""{SIZE}  a = Mul(re, re)  b = Pow(im, two)  power = Add(a, b)  peak = ReduceMax(power)
        level = Div(power, peak)  loud = Greater(size, two)  gated = Where(loud, level, zero)
        masked = Mul(re, gated)  mixed = MatMul(masked, mix)  y = Atan(mixed)"""
    )

    assert_matches_reference(model, x=normal(rng, 1, 300, 1), tolerance=(1e-3, 1e-3))


@pytest.mark.parametrize(("reader", "is_ours"), [("Sign", False), ("Abs", True)])
def test_a_transform_in_a_body_is_judged_by_what_reads_the_holder(rng, reader, is_ours):
    model = parse(
        f"""g (float[1, T, 1] x, bool taken) => (float[A, B, C, D] y) {{
            z = If(taken) <then_branch = a () => (float[A, B, C, D] s) {{ s = STFT(x, hop, window) }},
                           else_branch = b () => (float[A, B, C, D] n) {{ m = Neg(x)  n = STFT(m, hop, window) }}>
            y = {reader}(z)
        }}""",
        **CONSTANTS,
    )
    feed = {"x": normal(rng, 1, 300, 1), "taken": np.array(True)}

    assert_matches_reference(model, feed, tolerance=(1e-3, 1e-3), options={"fallback": not is_ours})


def test_a_sample_that_is_not_finite_spoils_the_same_frames(rng):
    model = parse("g (float[1, T, 1] x) => (float[A, B, C, D] z) { z = STFT(x, hop, window) }", **CONSTANTS)
    x = normal(rng, 1, 300, 1)
    x[0, [33, 120, 207], 0] = np.nan, np.inf, -np.inf

    assert_matches_reference(model, x=x, tolerance=(1e-3, 1e-3))
