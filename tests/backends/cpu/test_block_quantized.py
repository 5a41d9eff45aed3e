"""MatMulNBits with weights that stay packed, against the same product in float64."""

import numpy as np
import pytest

from helpers import assert_same, cpu_session, emulate, normal, our_session, parse
from ortkiln.backends.cpu import backend as cpu
from ortkiln.targets import Target, find_target

DEPTH = 150  # no multiple of any block
# Bits, block size, accuracy level, columns, and whether it has zero points and a bias.
CASES = [
    (4, 32, 4, 67, False),
    (4, 16, 4, 5, True),
    (4, 128, 4, 33, True),
    (8, 32, 4, 35, False),
    (8, 64, 4, 19, True),
    (4, 32, 0, 131, False),
    (4, 64, 1, 19, True),
    (8, 16, 0, 70, True),
    (4, 256, 4, 1, True),
    (8, 128, 0, 9, False),
]


def pack(fields, bits):
    if bits == 8:
        return fields
    fields = np.pad(fields, [(0, 0), (0, fields.shape[1] % 2)])
    return fields[:, ::2] | fields[:, 1::2] << 4


def build(rng, cases):
    """A model with an output for each case, and each one's real weights and bias."""
    nodes, constants, layers = [], {}, []
    for n, (bits, block, level, columns, shifted) in enumerate(cases):
        blocks = -(-DEPTH // block)
        steps = rng.integers(0, 2**bits, (columns, blocks * block), np.uint8)
        steps[-1], steps[0] = 0, 2**bits - 1  # with inputs of one size, sums are as large as they get
        scales, bias = normal(rng, columns, blocks) / 2**bits, normal(rng, columns) * shifted
        # Scales that lose nothing as float16 or bfloat16 are kept so.
        scales = [scales, np.float32(np.float16(scales)), (scales.view("i4") & -(2**16)).view("f4")][n % 3]
        zeros = rng.integers(0, 2**bits, scales.shape, np.uint8) if shifted else np.full(scales.shape, 2 ** (bits - 1))
        constants |= {f"w{n}": pack(steps, bits).reshape(columns, blocks, -1), f"s{n}": scales}
        constants |= {f"z{n}": pack(zeros, bits), f"b{n}": bias} if shifted else {}
        attributes = f"K={DEPTH}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}"
        rest = f', z{n}, "", b{n}' if shifted else ""
        nodes.append(f"y{n} = com.microsoft.MatMulNBits<{attributes}>(a, w{n}, s{n}{rest})")
        real = (steps.astype(float) - zeros.repeat(block, 1)) * scales.repeat(block, 1)
        layers.append((real[:, :DEPTH].T, bias))
    outputs = ", ".join(f"float[] y{n}" for n in range(len(cases)))
    return parse(f"g (float[B, M, {DEPTH}] a) => ({outputs}) {{ {' '.join(nodes)} }}", **constants), layers


def rounded(a, block):
    """Each block as 255 even steps."""
    padded = np.pad(a, [(0, 0), (0, 0), (0, -DEPTH % block)])
    blocks = padded.reshape(*a.shape[:2], padded.shape[2] // block, block)
    top = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(1e-30))
    return (np.rint(blocks * (127 / top)) * (top / 127)).reshape(padded.shape)[..., :DEPTH]


@pytest.fixture
def compiled(request):
    if request.config.getoption("--interpret"):
        pytest.skip("nothing is compiled")


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize(
    ("name", "rounded_bits"),
    [
        ("x86-64-v4", {4}),
        ("x86-64-v3", {4, 8}),
        ("x86-64-v2", set()),
        ("emulated x86-64-v4-vnni", {4, 8}),
        ("emulated aarch64-dot", {4, 8}),
    ],
)
def test_products_are_exact_but_for_the_rounding_of_level_4(rng, monkeypatch, name, rounded_bits):
    if name.startswith("emulated"):
        emulate(monkeypatch, name.split()[1])
        name = "host"
    elif not find_target(name).runs_here:
        pytest.skip(f"this processor cannot run {name}")
    model, layers = build(rng, CASES)
    session = our_session(model, target_cpu=name)
    extremes = np.float32([1, -1, 0]).repeat(DEPTH).reshape(1, 3, DEPTH)

    for a in [*(normal(rng, *rows, DEPTH) for rows in [(1, 1), (2, 0), (1, 6), (3, 53)]), extremes]:
        expected = [
            np.float32((rounded(a, block) if level == 4 and bits in rounded_bits else a) @ weights + bias)
            for (bits, block, level, *_), (weights, bias) in zip(CASES, layers, strict=True)
        ]
        assert_same(session.run(None, {"a": a}), expected, (1e-4, 1e-4))


def test_rounding_costs_no_more_than_in_the_cpu_provider_and_hides_no_nan_or_infinity(rng):
    model, [(weights, _)] = build(rng, CASES[:1])
    ours, a = our_session(model), normal(rng, 1, 40, DEPTH)

    errors = [np.linalg.norm(session.run(None, {"a": a})[0] - a @ weights) for session in (ours, cpu_session(model))]
    a[0, [0, 1, 2], [3, 77, 149]] = np.nan, np.inf, -np.inf
    finite = np.isfinite(ours.run(None, {"a": a})[0][0])

    assert errors[0] <= 1.1 * errors[1]
    assert not finite[:3].any()
    assert finite[3:].all()


@pytest.mark.parametrize("rows", [3, 13])
def test_fixed_rows_need_not_fill_a_group(rng, rows):
    model, _ = build(rng, [CASES[0], CASES[5]])
    for axis, size in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, rows), strict=False):
        axis.dim_value = size
    feed = {"a": normal(rng, 1, rows, DEPTH)}

    assert_same(our_session(model).run(None, feed), cpu_session(model).run(None, feed), (1e-3, 1e-3))


def test_a_gated_layer_is_two_kernels(rng):
    product = "com.microsoft.MatMulNBits<K=64, N=40, bits=4, block_size=32>"
    model = parse(
        f"""g (float[3, 64] a) => (float[] y) {{
            gate = {product}(a, w, s)
            up = {product}(a, v, s)
            open = Sigmoid(gate)
            y = Mul(open, up)
        }}""",
        w=rng.integers(0, 256, (40, 2, 16), np.uint8),
        v=rng.integers(0, 256, (40, 2, 16), np.uint8),
        s=normal(rng, 40, 2) / 50,
    )
    ours, feed = our_session(model), {"a": normal(rng, 3, 64)}

    assert_same(ours.run(None, feed), cpu_session(model).run(None, feed))
    assert dict(ours.plan.fusions) == {"Int4Dense+Activation": 2}


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("name", ["x86-64-v4-vnni", "x86-64-v3-vnni", "aarch64", "aarch64-dot"])
def test_kernels_compile_for_other_processors(rng, monkeypatch, name):
    modules = []
    monkeypatch.setattr(Target, "runs_here", True)
    monkeypatch.setattr(cpu.CpuProgram, "load", lambda self, *_: modules.append(self.code.module))

    our_session(build(rng, [CASES[0], CASES[4], CASES[6]])[0], target_cpu=name)

    assert len(modules) == 1


def test_the_left_operand_may_be_a_vector_a_view_a_constant_or_float16(rng):
    product = "com.microsoft.MatMulNBits<K=32, N=9, bits=4, block_size=32>"
    model = parse(
        f"""g (float[32] vector, float[32, M] columns, float16[M, 32] halves)
            => (float[] a, float[] b, float[] c, float16[] d) {{
            a = {product}(vector, w, s)
            rows = Transpose(columns)
            b = {product}(rows, w, s)
            c = {product}(fixed, w, s)
            d = {product}(halves, w, half_s)
        }}""",
        w=rng.integers(0, 256, (9, 1, 16), np.uint8),
        s=normal(rng, 9, 1),
        half_s=normal(rng, 9, 1, dtype=np.float16) / 8,
        fixed=normal(rng, 3, 32),
    )
    feed = {"vector": normal(rng, 32), "columns": normal(rng, 32, 5), "halves": normal(rng, 5, 32, dtype=np.float16)}

    assert_same(our_session(model).run(None, feed), cpu_session(model).run(None, feed), (1e-2, 1e-2))
