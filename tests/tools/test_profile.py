from dataclasses import replace

import numpy as np
import pytest

from helpers import normal, parse
from ortkiln.backends.cpu.peaks import Peaks, measure_peaks
from ortkiln.backends.timeline import MODELLED_THREADS
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.models.model import load_model
from ortkiln.options import parse_options
from ortkiln.targets import Dot, find_target
from ortkiln.tools.profile import KernelTime, Profile, measure_profile, with_limits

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


def test_a_kernel_counts_the_bytes_that_it_touches_and_not_its_whole_table(rng):
    model = parse(
        "g (int64[N] ids) => (float[N, 32] y) { rows = Gather(table, ids)  y = MatMul(rows, w) }",
        table=normal(rng, 1000, 64),
        w=normal(rng, 64, 32),
    )

    kernels = {kernel.kind: kernel for kernel in profile(model, ids=np.arange(5)).kernels}

    gather, dense = kernels["Gather"], kernels["Dense"]
    assert (gather.weight_bytes, gather.bytes, gather.arithmetic) == (5 * 64 * 4, 5 * (2 * 64 * 4 + 8), "")
    assert (dense.bytes - dense.weight_bytes, dense.arithmetic) == (5 * (64 + 32) * 4, "float")
    assert dense.weight_bytes >= 64 * 32 * 4
    assert gather.start > 0


def test_a_profile_tells_how_each_kernel_would_divide_among_more_threads(rng):
    model = parse("g (float[N, 512] x) => (float[N, 512] y) { y = Softmax(x) }")

    def tasks(rows):
        [[division]] = [span.kernel.divisions for span in profile(model, x=normal(rng, rows, 512)).spans if span.kernel]
        return division.tasks

    assert tasks(1) == (1, 1, 1)
    assert all(count >= threads for count, threads in zip(tasks(4096), MODELLED_THREADS, strict=True))


def test_weights_are_held_against_the_memory_that_holds_them_all(monkeypatch):
    peaks = Peaks({"float": 100.0}, {10: 50.0, 1000: 5.0})
    monkeypatch.setattr("ortkiln.tools.profile.measure_peaks", lambda options, threads, kinds: peaks)
    product = KernelTime("a", "Dense", (), 1, 1, 400, 9.0, arithmetic="float", bytes=700, weight_bytes=600)
    looped = replace(product, calls=10, bytes=7000, weight_bytes=6000)

    result = with_limits(Profile(1, (product, looped), 0, ()), select_engines(DEFAULT_BACKEND, {}))

    assert [(kernel.arithmetic_seconds, kernel.memory_seconds) for kernel in result.kernels] == [(4, 122), (4, 248)]


@pytest.mark.parametrize("target", ["host", "x86-64-v3"])
def test_every_instruction_of_a_processor_has_a_measured_peak(monkeypatch, target):
    if not find_target(target).runs_here:
        pytest.skip("this processor lacks AVX2")
    monkeypatch.setattr("ortkiln.backends.cpu.peaks._LARGEST", 17)
    isa = find_target(target).isa
    kinds = {dot.name.lower() for dot in (Dot.FLOAT, Dot.UINT8_INT8, *(isa.dots if isa else ()))}

    peaks = measure_peaks(parse_options({"target_cpu": target}), 1, kinds)

    # No core comes near the upper bounds, which a loop that the compiler had removed would pass.
    assert peaks.arithmetic.keys() == kinds
    assert all(0 < rate < 2e13 for rate in peaks.arithmetic.values())
    assert 0 < peaks.bandwidth[2**17] <= peaks.bandwidth[2**16] < 2e12


def test_a_kernel_that_runs_in_rounds_counts_its_operations_once(rng):
    model = parse(
        "g (float[T, 1, 8] x) => (float[T, 1, 1, 256] y) { y = LSTM<hidden_size = 256>(x, w, r) }",
        w=normal(rng, 1, 1024, 8) / 4,
        r=normal(rng, 1, 1024, 256) / 16,
    )

    assert sum(kernel.operations for kernel in profile(model, x=normal(rng, 20, 1, 8)).kernels) == 2 * 20 * 1024 * 264
