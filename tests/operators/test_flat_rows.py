"""Normalizations of data with little or no spread. There, the CPU provider gives noise for all but its layer norms."""

import importlib.util

import numpy as np
import pytest

from helpers import assert_same, cpu_session, normal, our_session, parse
from ortkiln.backends.gpu.discovery import list_gpus
from ortkiln.targets import find_target

ROWS = 6
BACK_ENDS = pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="tuned"),
        pytest.param(
            {"target_cpu": "x86-64"},
            id="portable",
            marks=pytest.mark.skipif(not find_target("x86-64").runs_here, reason="no x86"),
        ),
        pytest.param(
            {"driver": "vulkan"}, id="vulkan", marks=pytest.mark.skipif(not list_gpus("vulkan"), reason="no Vulkan")
        ),
        pytest.param(
            {"driver": "mlx"}, id="mlx", marks=pytest.mark.skipif(not importlib.util.find_spec("mlx"), reason="no MLX")
        ),
    ],
)


def spelled_out(name, x, axes):
    return f"""{name}_mean = ReduceMean({x}, {axes})  {name}_off = Sub({x}, {name}_mean)
        {name}_square = Mul({name}_off, {name}_off)  {name}_variance = ReduceMean({name}_square, {axes})
        {name}_padded = Add({name}_variance, epsilon)  {name}_deviation = Sqrt({name}_padded)
        {name} = Div({name}_off, {name}_deviation)"""


def every_normalization(width):
    """`x`, `again` and `columns` hold the same rows, and each output normalizes those."""
    outputs = ", ".join(f"float[A, B, C] {name}" for name in ("layer", "skip", "instance", "batch", "standard", "row"))
    return parse(
        f"""g (float[1, {ROWS}, {width}] x, float[1, {ROWS}, L] again, float[L, {ROWS}] columns)
            => ({outputs}, float[1, {ROWS}, L] group, float[{ROWS}, L] column) {{
            layer = LayerNormalization<epsilon = 1e-12>(x, gain)
            skip = com.microsoft.SkipLayerNormalization(x, nothing, gain)
            instance = InstanceNormalization<epsilon = 1e-12>(x, ones, zeros)
            batch, m, v = BatchNormalization<training_mode = 1, epsilon = 1e-12>(x, ones, zeros, zeros, ones)
            standard = MeanVarianceNormalization<axes = [0, 2]>(x)
            {spelled_out("row", "x", "last")}
            group = GroupNormalization<epsilon = 1e-12, num_groups = {ROWS}>(again, ones, zeros)
            {spelled_out("down", "columns", "first")}
            column = Transpose(down)
        }}""",
        gain=np.ones(width, np.float32),
        nothing=np.zeros((1, ROWS, width), np.float32),
        ones=np.ones(ROWS, np.float32),
        zeros=np.zeros(ROWS, np.float32),
        epsilon=np.float32(1e-12),
        last=[2],
        first=[0],
    )


@BACK_ENDS
def test_every_normalization_takes_flat_offset_and_extreme_rows(rng, options):
    width = 100
    model = every_normalization(width)
    ours, reference = our_session(model, **options), cpu_session(model)

    def run(session, rows):
        x = np.float32(rows)
        outputs = session.run(None, {"x": x[None], "again": x[None], "columns": x.T.copy()})
        return [output.reshape(x.shape) for output in outputs]

    for output in run(ours, np.tile([[7.3], [1234.567], [-0.1], [0], [1e30], [3e38]], width)):
        np.testing.assert_array_equal(output, 0)

    # Float32 holds these rows' means, so the exact answer is within reach.
    steps = rng.permuted(np.tile(np.arange(width) - (width - 1) / 2, (ROWS, 1)), axis=1)
    for output in run(ours, 2.0**20 + 12345 + steps / 4):
        np.testing.assert_allclose(output, steps / steps.std(), atol=1e-5)

    extreme = normal(rng, ROWS, width)
    extreme[0] *= 1e20  # its squares overflow
    extreme[1:, width // 2] = [np.inf, -np.inf, np.nan, 1e6, -3.4e38]
    layer = run(reference, extreme)[0]
    for output in run(ours, extreme):
        assert_same([output], [layer])


def test_a_long_constant_row_normalizes_to_zero():
    model = parse(
        "g (float[1, 1, N] x) => (float[1, 1, N] y) { y = InstanceNormalization<epsilon = 1e-12>(x, one, zero) }",
        one=np.float32([1]),
        zero=np.float32([0]),
    )
    session = our_session(model)

    for length in (1, 17, 1_000_003):
        assert not session.run(None, {"x": np.full((1, 1, length), 7.3, np.float32)})[0].any()


@BACK_ENDS
def test_centering_takes_empty_axes_and_infinities(options):
    model = parse(
        "g (float[A, B, C] x) => (float[A, B, C] y) { mean = ReduceMean(x, axes)  y = Sub(x, mean) }",
        axes=[0, 2],
    )
    ours, reference = our_session(model, **options), cpu_session(model)

    for x in (np.zeros((2, 3, 0)), np.zeros((0, 3, 2)), [[[1, np.inf, np.inf, np.inf], [1, 2, 3, 4]]]):
        assert_same(ours.run(None, {"x": np.float32(x)}), reference.run(None, {"x": np.float32(x)}))
