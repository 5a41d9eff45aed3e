import numpy as np
import pytest

from helpers import normal, parse
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.models.model import load_model
from ortkiln.tools.profile import measure_profile

LOOP = """g (float[N] x, int64 trips) => (float[M] y) {
    y = Loop(trips, , x) <body = b (int64 i, bool go, float[K] a) => (bool on, float[L] twice) {
        on = Identity(go)
        twice = Concat<axis = 0>(a, a)
    }>
}"""


def profile(model, threads=2, **feeds):
    engines, loaded, timeline = select_engines(DEFAULT_BACKEND, {"threads": threads}), load_model(model), []
    ours = engines.ours(loaded, quiet=True, timeline=timeline)
    result = measure_profile(ours, timeline, feeds)
    for name, expected in engines.reference(loaded).run(feeds).items():
        np.testing.assert_allclose(ours.run(feeds)[name], expected, rtol=1e-3, atol=1e-2)
    return result


@pytest.mark.parametrize("threads", [1, 2])
def test_nodes_that_share_a_kernel_are_timed_apart(rng, threads):
    model = parse(
        "g (float[A, 256] a, float[B, 256] b) => (float[A, 256] x, float[B, 256] y)"
        "{ x = MatMul(a, w)  y = MatMul(b, w) }",
        w=normal(rng, 256, 256),
    )

    result = profile(model, threads, a=normal(rng, 2048, 256), b=normal(rng, 1, 256))

    large, small = sorted(result.kernels, key=lambda kernel: kernel.node)
    assert (large.shape, large.operations, small.shape) == ((2048, 256), 2 * 2048 * 256 * 256, (1, 256))
    assert large.seconds > small.seconds
    run = result.spans[0]
    assert 0 < sum(span.seconds for span in result.spans if span.kernel) < 1.2 * run.seconds


def test_partitions_around_a_cpu_node_are_all_timed(rng):
    model = parse(
        """g (float[N, 8] x) => (float[N, 8] y) {
            a = MatMul(x, w)  text = Cast<to = 8>(a)  b = Cast<to = 1>(text)  y = MatMul(b, w)
        }""",
        w=normal(rng, 8, 8),
    )

    result = profile(model, x=normal(rng, 3, 8))

    assert [kernel.node for kernel in result.kernels] == ["MatMul node 'a'", "MatMul node 'y'"]
    assert [span.name for span in result.spans] == ["Run", "Partition", "Dense", "Partition", "Dense"]


def test_a_loop_records_each_iteration_with_its_sizes(rng):
    result = profile(parse(LOOP), x=normal(rng, 3), trips=np.array(4))

    [kernel] = [kernel for kernel in result.kernels if kernel.kind == "Concat"]
    assert kernel.calls == 4
    assert [span.kernel.shape for span in result.spans if span.name == "Concat"] == [(6,), (12,), (24,), (48,)]


def test_a_size_that_comes_from_data_is_recorded():
    model = parse("g (float[N] x) => (int64[1, K] y) { y = NonZero(x) }")

    assert profile(model, x=np.array([0, 1, 0, 2, 3], np.float32)).kernels[-1].shape[-1] == 3


def test_a_profiled_program_is_cached_apart_from_the_ordinary_one(tmp_path):
    model = load_model(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"))
    engines = select_engines(DEFAULT_BACKEND, {"cache_dir": tmp_path})

    plans = [engines.ours(model, timeline=timeline).plan for timeline in ([], None, [])]

    assert [plan.partitions[0].cached for plan in plans] == [False, False, True]


def test_a_product_with_4_bit_weights_counts_its_operations(rng):
    model = parse(
        """g (float[M, 64] x) => (float[M, 16] y) {
            y = com.microsoft.MatMulNBits<K = 64, N = 16, bits = 4, block_size = 32>(x, w, scales)
        }""",
        w=rng.integers(0, 256, (16, 2, 16), np.uint8),
        scales=normal(rng, 32),
    )

    assert sum(kernel.operations for kernel in profile(model, x=normal(rng, 3, 64)).kernels) == 2 * 3 * 64 * 16


def test_a_node_with_two_kernels_counts_as_one_call(rng):
    model = parse("g (float[N] x, int64[K] at, float[K] new) => (float[N] y) { y = ScatterElements(x, at, new) }")

    kernels = profile(model, x=normal(rng, 9), at=np.array([1, 4]), new=normal(rng, 2)).kernels

    assert [kernel.calls for kernel in kernels if kernel.kind == "Scatter"] == [1]
