"""The tuned kernels, for each instruction set that runs here, and the portable form that other processors get."""

import numpy as np
import pytest

from helpers import assert_matches_reference, normal, our_session, parse
from ortkiln.backends.cpu import backend as cpu
from ortkiln.models.encoder import build_encoder
from ortkiln.targets import TARGETS, Target, find_target

RUNNABLE = [target.name for target in TARGETS if target.runs_here and target.name != "x86-64-v2"]


@pytest.fixture(params=RUNNABLE)
def options(request):
    return {"target_cpu": request.param}


def test_dense_handles_partial_tiles_and_fuses_what_follows(options, rng):
    model = parse(
        """g (float[B, M, 19] x, float[B, M, 53] skip) => (float[B, M, 53] y) {
            p = MatMul(x, w)  biased = Add(p, bias)  hidden = Gelu(biased)
            q = MatMul(hidden, v)  y = Add(q, skip)
        }""",
        w=normal(rng, 19, 100) / 4,
        bias=normal(rng, 100),
        v=normal(rng, 100, 53) / 10,
    )
    sizes = [(1, rows) for rows in (0, 1, 2, 4, 5, 7, 8, 9, 33)] + [(0, 3), (3, 11), (2, 700)]
    feeds = [{"x": normal(rng, *size, 19), "skip": normal(rng, *size, 53)} for size in sizes]

    plan = assert_matches_reference(model, *feeds, options=options)

    assert plan.fusions == {"Dense+Bias+Activation": 1, "Dense+Residual": 1}


def test_a_deep_product_is_summed_in_chunks(options, rng):
    model = parse("g (float[M, 6000] x) => (float[M, 50] y) { y = MatMul(x, w) }", w=normal(rng, 6000, 50) / 200)

    assert_matches_reference(model, *({"x": normal(rng, rows, 6000)} for rows in (1, 13, 300)), options=options)


def test_a_product_of_two_inputs_takes_any_sizes(options, rng):
    model = parse("g (float[B, M, K] a, float[B, K, N] b) => (float[B, M, N] y) { y = MatMul(a, b) }")
    sizes = [(1, 1, 1, 1), (2, 9, 0, 5), (3, 7, 5, 49), (1, 17, 130, 16), (2, 3, 4, 0), (1, 100, 33, 97)]
    feeds = [{"a": normal(rng, b, m, k), "b": normal(rng, b, k, n)} for b, m, k, n in sizes]

    assert_matches_reference(model, *feeds, options=options)


ATTENTION = """g (float[B, 2, S, 20] q, float[B, 2, T, 20] k, float[B, 2, T, 13] v, float[B, 1, S, T] bias,
                 bool[B, 1, 1, T] visible) => (float[B, 2, S, 13] y) {
    kt = Transpose<perm=[0, 1, 3, 2]>(k)  raw = MatMul(q, kt)  scaled = Div(raw, root)
    biased = Add(scaled, bias)  masked = Where(visible, biased, hidden)
    weights = Softmax(masked)  y = MatMul(weights, v)
}"""


def attention_feed(rng, batch, queries, keys, visible=None):
    return {
        "q": normal(rng, batch, 2, queries, 20),
        "k": normal(rng, batch, 2, keys, 20),
        "v": normal(rng, batch, 2, keys, 13),
        "bias": normal(rng, batch, 1, queries, keys),
        "visible": rng.random((batch, 1, 1, keys)) < 0.8 if visible is None else visible.reshape(batch, 1, 1, keys),
    }


def test_attention_handles_masks_and_partial_blocks(options, rng):
    model = parse(ATTENTION, root=np.float32(20**0.5), hidden=np.float32(-np.inf))
    sizes = [(1, 1, 9), (1, 3, 70), (2, 16, 8), (1, 17, 65), (3, 37, 37), (1, 48, 129), (1, 131, 300), (0, 2, 2)]
    feeds = [attention_feed(rng, *size) for size in sizes]
    # Whole blocks of keys are hidden before the first visible one, and in the second row all are, which gives NaN.
    feeds.append(attention_feed(rng, 2, 5, 200, np.arange(200) >= np.array([[150], [200]])))

    plan = assert_matches_reference(model, *feeds, options=options)

    assert plan.fusions == {"Attention": 1}


def test_row_kernels_handle_any_length_and_large_means(options, rng):
    model = parse(
        """g (float[M, N] x, float[N] gain) => (float[M, N] normalized, float[M, N] weights) {
            mean = ReduceMean(x, last)  centered = Sub(x, mean)  squares = Pow(centered, two)
            variance = ReduceMean(squares, last)  padded = Add(variance, epsilon)  deviation = Sqrt(padded)
            unit = Div(centered, deviation)  normalized = Mul(unit, gain)
            weights = Softmax(x)
        }""",
        last=[-1],
        two=np.float32(2),
        epsilon=np.float32(1e-5),
    )
    sizes = [(3, 1), (1, 7), (5, 16), (2, 17), (0, 4), (300, 131)]
    feeds = [{"x": normal(rng, *size) * 3 + 100, "gain": normal(rng, size[1])} for size in sizes]

    plan = assert_matches_reference(model, *feeds, options=options, tolerance=(1e-4, 1e-4))

    assert plan.fusions == {"LayerNorm": 1, "Softmax": 1}


def test_work_divides_among_any_number_of_threads(rng):
    model = build_encoder(layers=1, hidden=48, heads=3, intermediate=80, vocabulary=50, positions=400)
    tokens = rng.integers(0, 50, (3, 333))
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}

    for options in ({"threads": 1}, {"threads": 3}, {"threads": 16}, {"driver": "local-sync"}):
        assert_matches_reference(model, feed, options=options)


@pytest.mark.parametrize("name", ["aarch64", "riscv64"])
def test_kernels_compile_for_other_architectures(name, monkeypatch, request):
    if request.config.getoption("--interpret"):
        pytest.skip("nothing is compiled")
    modules = []
    monkeypatch.setattr(Target, "runs_here", True)
    monkeypatch.setattr(cpu.CpuProgram, "load", lambda self, *_: modules.append(self.code.module))

    our_session(build_encoder(layers=1, hidden=48, heads=3, intermediate=80), target_cpu=name)

    [module] = modules
    machine = module[module.index(b"\x7fELF") + 18]
    assert machine == {"aarch64": 183, "riscv64": 243}[find_target(name).architecture]


@pytest.mark.parametrize(
    ("queries", "vectors", "perm"),
    [("2, 40", "M, 40", [1, 0]), ("1, 3, 40", "70, 40", [1, 0]), ("2, 1, 40", "2, M, 40", [0, 2, 1])],
)
def test_a_few_queries_meet_many_vectors_that_come_at_run_time(rng, queries, vectors, perm):
    model = parse(
        f"""g (float[{queries}] q, float[{vectors}] v) => (float[] y, float[] z) {{
            t = Transpose <perm = {perm}> (v)  y = MatMul(q, t)  n = Neg(q)  p = MatMul(n, t)  z = Relu(p)
        }}"""
    )

    def feed(count):
        return {
            name: normal(rng, *map(int, shape.replace("M", str(count)).split(",")))
            for name, shape in [("q", queries), ("v", vectors)]
        }

    assert_matches_reference(model, feed(70), feed(1), feed(0))


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax"])
def test_a_long_fold_takes_several_vectors_of_results(rng, op):
    model = parse(f"g (float[N, M, 192] x) => (float[] y) {{ y = {op}(x, axes) }}", axes=[1])

    assert_matches_reference(model, *({"x": normal(rng, *shape, 192)} for shape in [(3, 70), (1, 1), (0, 5)]))


def test_a_stored_view_of_an_expression_has_its_own_buffer(rng):
    """A product of depth 1 becomes a reshaped multiplication, which is stored so that Flatten need not divide."""
    model = parse(
        """g (double[N, 8, 1] a, double[N, 1, 16] b) => (double[] y) {
            p = MatMul(a, b)  f = Flatten <axis = 1> (p)  y = CumSum(f, axis)
        }""",
        axis=1,
    )

    assert_matches_reference(model, a=normal(rng, 2, 8, 1, dtype="f8"), b=normal(rng, 2, 1, 16, dtype="f8"))
