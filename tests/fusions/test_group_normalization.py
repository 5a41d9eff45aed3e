"""Group and instance normalization between convolutions keeps the channels last."""

import numpy as np
import pytest

from helpers import assert_same, cpu_session, normal, our_session, parse
from ortkiln.targets import TARGETS

SPELLINGS = {
    "instance": "b = InstanceNormalization(a, gain, bias)",
    "group": "b = GroupNormalization<num_groups=4>(a, gain, bias)",
    "spelled": """rows = Reshape(a, lines)  mean = ReduceMean(rows, last)  c = Sub(rows, mean)  d = Mul(c, c)
        variance = ReduceMean(d, last)  e = Add(variance, tiny)  deviation = Sqrt(e)  f = Div(c, deviation)
        shape = Shape(a)  b = Reshape(f, shape)""",
    "pytorch": """rows = Reshape(a, grouped)  c = InstanceNormalization(rows, four, four)  shape = Shape(a)
        d = Reshape(c, shape)  b = Mul(d, column)""",
}


def network(rng, spelling, channels=20, batch="N"):
    return parse(
        f"""g (float[{batch}, {channels}, H, W] x) => (float[{batch}, {channels}, H, W] y) {{
            a = Conv(x, same)  {SPELLINGS[spelling]}  y = Conv(b, same)
        }}""",
        same=np.eye(channels, dtype=np.float32)[..., None, None],
        gain=normal(rng, channels),
        bias=normal(rng, channels),
        four=normal(rng, 4),
        column=normal(rng, channels, 1, 1),
        lines=np.array([0, 0, -1]),
        last=np.array([2]),
        tiny=np.float32(1e-3),
        grouped=np.array([0, 4, -1]),
    )


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("batch", ["N", "1"])
def test_no_transpose_is_left_inside_the_network(spelling, batch, rng):
    model, timeline = network(rng, spelling, batch=batch), []
    ours, reference = our_session(model, timeline=timeline), cpu_session(model)

    for shape in [(1, 20, 1, 3), (3 if batch == "N" else 1, 20, 29, 31)]:
        feed = {"x": normal(rng, *shape) + normal(rng, shape[0], 20, 1, 1)}
        assert_same(ours.run(None, feed), reference.run(None, feed), (1e-4, 1e-4))

    kinds = [kernel.kind for kernel in timeline[-1].kernels()]
    assert "GroupStatistics" in kinds
    assert "Transpose" not in kinds[:-1]


@pytest.mark.parametrize(
    "target", ["host", *[target.name for target in TARGETS if target.runs_here and not target.isa][:1]]
)
def test_constant_and_offset_groups_lose_nothing(target, rng):
    model = network(rng, "group", channels=32)
    weights = {tensor.name: np.frombuffer(tensor.raw_data, "f4") for tensor in model.graph.initializer}
    gain, bias = (weights[name].reshape(32, 1, 1) for name in ("gain", "bias"))
    x = normal(rng, 2, 32, 24, 25)
    x[0, :8], x[1, 8:16], x[1, 16, 0, 0] = 1234.567, x[1, 8:16] + 3000, 1e6
    rows = x.astype(np.float64).reshape(2, 4, -1)
    exact = ((rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)).reshape(x.shape)

    [y] = our_session(model, target_cpu=target).run(None, {"x": x})

    np.testing.assert_array_equal(y[0, :8], np.broadcast_to(bias[:8], (8, 24, 25)))
    np.testing.assert_allclose(y, exact * gain + bias, 1e-4, 5e-4)
