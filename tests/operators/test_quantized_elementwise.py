import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from typed_models import assert_same_bits, integers, many_outputs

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
