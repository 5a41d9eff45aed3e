import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import our_session
from typed_models import assert_same_bits, integers, many_outputs, scales

TYPES = ["uint8", "int8"]


def parameters(rng, name, steps):
    names = ["a", "b", "y"]
    zeros = {f"{each}z": integers(rng, name) for each in names}
    return zeros | {f"{each}s": np.float32(step) for each, step in zip(names, steps, strict=True)}


# Round scales make many ties.
@given(name=st.sampled_from(TYPES), steps=st.tuples(*[st.integers(1, 12)] * 3), seed=st.integers(0, 99))
def test_every_pair_of_operands_rounds_as_in_the_cpu_provider(name, steps, seed):
    rng = np.random.default_rng(seed)
    operands = [("a", "b"), ("column", "row"), ("row", "column")]
    nodes = [f"QLinear{op}({a}, as, az, {b}, bs, bz, ys, yz)" for op in ("Add", "Mul") for a, b in operands]
    nodes += [
        "QLinearAdd(a, as, az, b, bs, bz, ys)",
        "QLinearSigmoid(row, as, az, fine, yz)",
        "QLinearLeakyRelu<alpha=0.3>(row, as, az, ys, yz)",
        "QLinearConcat<axis=-2>(ys, yz, a, as, az, b, bs, bz, a, ys, yz)",
        "QLinearWhere(condition, a, as, az, b, bs, bz, ys, yz)",
    ]
    model = many_outputs(
        f"{name}[M, N] a, {name}[M, N] b, {name}[M, 1] column, {name}[N] row, bool[N] condition",
        [(name, f"com.microsoft.{node}") for node in nodes],
        fine=np.float32(1 / 256),
        **parameters(rng, name, np.divide(steps, 100)),
    )
    row = np.arange(256).astype(name)
    a, b = np.meshgrid(row, row)

    assert_same_bits(model, {"a": a, "b": b, "column": row[:, None], "row": row, "condition": rng.random(256) < 0.5})


@pytest.mark.parametrize("name", TYPES)
def test_softmax_follows_the_opset_that_it_names(rng, name):
    variants = ["opset=13", "opset=13, axis=1", "opset=11, axis=1"]
    model = many_outputs(
        f"{name}[B, M, N] x",
        [(name, f"com.microsoft.QLinearSoftmax<{each}>(x, xs, zero, ys, zero)") for each in variants],
        xs=np.float32(0.02),
        ys=np.float32(1 / 256),
        zero=np.array(np.iinfo(name).min, name),
    )

    assert_same_bits(model, *({"x": integers(rng, name, *shape)} for shape in [(2, 3, 4), (3, 9, 33)]))


def test_softmax_breaks_ties_as_in_the_cpu_provider(rng):
    """Each of 512 equal elements gets half a step."""
    model = many_outputs(
        "uint8[M, N] x, float xs",
        [("uint8", "com.microsoft.QLinearSoftmax<opset=13>(x, xs, zero, ys, zero)")],
        ys=np.float32(1 / 256),
        zero=np.uint8(0),
    )
    rows = [np.full((2, 512), 7, np.uint8), integers(rng, "uint8", 3, 1), integers(rng, "uint8", 300, 1000)]

    assert_same_bits(model, *({"x": x, "xs": scales(rng)} for x in rows * 12))


def test_a_sigmoid_near_a_tie_is_rounded_correctly():
    """Each scale puts one input within a rounding error of the middle between two steps."""
    middles = (np.arange(130, 250, 5) + 0.5) / 256
    steps = np.float32(np.log(middles / (1 - middles)) / 64)
    nodes = [("uint8", f"com.microsoft.QLinearSigmoid(x, s{n}, zero, ys, zero)") for n in range(len(steps))]
    constants = {f"s{n}": step for n, step in enumerate(steps)}
    model = many_outputs("uint8[1] x", nodes, ys=np.float32(1 / 256), zero=np.uint8(0), **constants)

    actual = np.concatenate(our_session(model).run(None, {"x": np.uint8([64])}))

    np.testing.assert_array_equal(actual, np.rint(np.float32(1 / (1 + np.exp(-64 * np.float64(steps)))) * 256))
