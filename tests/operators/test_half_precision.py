"""16-bit floats are rounded between nodes just where the CPU provider rounds them."""

import numpy as np

from everyday_data import sample
from helpers import assert_matches_reference, cpu_session, normal, our_session, parse
from typed_models import dtype_of, run

# Each makes `y#` from the square `s#`, which is inexact in float16 and may overflow it.
AFTER_A_SQUARE = [
    ("float16", "y# = Div(s#, x)"),
    ("bool", "y# = Equal(s#, near)"),
    ("bool", "y# = IsInf(s#)"),
    ("int32", "y# = Cast<to=6>(s#)"),
    ("int32", "y# = Cast<to=6>(s#)  unused# = Shape(s#)"),
    ("float", "f# = Cast<to=1>(s#)  y# = Neg(f#)"),
    ("float16", "y# = Round(s#)"),
    ("float16", "nan# = Sub(s#, near)  d# = Div(nan#, nan#)  t# = Sign(d#)  y# = Neg(t#)"),
    ("float16", "t# = Transpose(s#)  y# = Sub(t#, near)"),
    ("float16", "t# = Transpose(s#)  u# = Transpose(t#)  y# = Sub(u#, near)"),
    ("float16", "m# = Max(s#, x)  y# = Sub(m#, near)"),
    ("float16", "f# = Cast<to=1>(x)  p# = Mul(f#, f#)  h# = Cast<to=10>(p#)  y# = Sub(h#, s#)"),
    (
        "float16",
        """y# = If(yes) <then_branch = a () => (float16[N] a#) { a# = Sub(s#, near) },
                         else_branch = b () => (float16[N] b#) { b# = Neg(s#) }>""",
    ),
]


def test_float16_is_rounded_where_the_cpu_provider_rounds(rng):
    outputs = ", ".join(f"{kind}[N] y{n}" for n, (kind, _) in enumerate(AFTER_A_SQUARE))
    body = "\n".join(f"s# = Mul(x, x)  {text}".replace("#", str(n)) for n, (_, text) in enumerate(AFTER_A_SQUARE))
    model = parse(f"g (float16[N] x, float16[N] near, bool yes) => ({outputs}) {{ {body} }}")
    x = sample(rng, "wide range", (999,), np.float16) * np.float16(rng.choice([1, 100], 999))
    with np.errstate(over="ignore"):
        assert_matches_reference(model, x=x, near=x * x, yes=np.array(True), tolerance=(0, 0))


def test_an_operator_with_a_bfloat16_kernel_rounds_its_result(rng):
    model = parse(
        "g (bfloat16[M, 8] x, bfloat16[8] w) => (float[M, 8] y) { n = LayerNormalization(x, w)  y = Cast<to=1>(n) }"
    )
    feed = {"x": normal(rng, 5, 8, dtype=dtype_of("bfloat16")), "w": normal(rng, 8, dtype=dtype_of("bfloat16"))}

    np.testing.assert_array_equal(run(our_session(model), feed), run(cpu_session(model), feed))
