"""The GPU kernels, on whatever Vulkan device there is. Sizes straddle tiles and workgroups."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from helpers import assert_matches_reference, assert_same, cpu_session, normal, our_session, parse
from ortkiln.backends.gpu import backend, targets
from ortkiln.backends.gpu.discovery import list_gpus
from ortkiln.backends.gpu.kernels import kernel, products, tiles
from ortkiln.backends.gpu.kernels.code import ThreadCode
from ortkiln.graph.core import F16, F32

pytestmark = pytest.mark.skipif(not list_gpus("vulkan"), reason="there is no Vulkan device")

SUMS = (1e-4, 1e-4)


def matches(model, *feeds, tolerance=None, **options):
    return assert_matches_reference(model, *feeds, tolerance=tolerance, options={"driver": "vulkan", **options})


def test_a_recurrent_layer_runs_as_a_loop(rng):
    model = parse(
        """g (float[T, N, 3] x, int32[N] lengths) => (float[] y, float[] h, float[] c) {
            y, h, c = LSTM<hidden_size=5, direction="bidirectional">(x, w, r, , lengths)
        }""",
        w=normal(rng, 2, 20, 3),
        r=normal(rng, 2, 20, 5),
    )

    assert_matches_reference(model, x=normal(rng, 5, 2, 3), lengths=np.int32([2, 4]), options={"driver": "vulkan"})


def test_functions_keep_their_special_values(rng):
    names = ["Exp", "Log", "Tanh", "Erf", "Sin", "Cos", "Tan", "Round", "Sqrt", "Relu", "Sign"]
    model = parse(
        f"""g (float[N] x) => (float[M] y, bool[N] nan) {{
            {" ".join(f"{name.lower()} = {name}(x)" for name in names)}
            power = Pow(x, x)
            y = Concat<axis = 0>({", ".join(map(str.lower, names))}, power)
            nan = IsNaN(x)
        }}"""
    )
    special = [0, -0.0, 0.5, 1.5, 2.5, -3, 80, -80, 1e4, 1e20, -3e38, np.inf, -np.inf, np.nan]

    matches(model, {"x": np.append(special, 3 * normal(rng, 200)).astype(np.float32)}, tolerance=(1e-5, 1e-6))


def test_quotients_and_halves_are_rounded_exactly(rng):
    model = parse(
        """g (float[N] a, float[N] b, float16[M] h) => (float[N] q, float16[N] narrow, float[M] wide) {
            q = Div(a, b)  narrow = Cast<to = 10>(a)  wide = Cast<to = 1>(h)
        }"""
    )
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)].astype(np.float32))
    a = np.concatenate([(finite[1:] + finite[:-1]) / 2, [65520, 1e9, np.inf, np.nan], normal(rng, 999)], dtype="f4")

    matches(model, {"a": a, "b": normal(rng, a.size), "h": halves}, tolerance=(0, 0))


def test_an_operand_does_not_cancel_itself():
    model = parse("g (float[N] x) => (float[N] zero, float[N] one) { zero = Sub(x, x)  one = Div(x, x) }")

    matches(model, {"x": np.float32([np.nan, np.inf, -np.inf, 0, 3])})


def test_an_approximate_square_root_is_corrected(monkeypatch, rng):
    exact = ThreadCode.apply
    monkeypatch.setattr(
        ThreadCode,
        "apply",
        lambda code, op, *x: exact(code, op, *x) * (1 - 2e-7) if op == "sqrt" else exact(code, op, *x),
    )
    x = np.concatenate([np.arange(4000) ** 2, [np.inf, np.nan, -1], np.exp(9 * normal(rng, 99))], dtype="f4")

    matches(parse("g (float[N] x) => (float[N] y) { y = Sqrt(x) }"), {"x": x}, tolerance=(0, 0), cache=0)


def test_the_remainder_of_the_least_integer_keeps_its_sign():
    model = parse("g (int32[N] a, int32[N] b) => (int32[N] y) { y = Mod(a, b) }")

    matches(model, {"a": np.int32([-(2**31), -(2**31), -7, 7]), "b": np.int32([7, -7, 3, -(2**31)])})


def test_int64_and_float64_keep_all_their_bits():
    model = parse(
        """g (int64[N] n, double[N] d, int64 start) => (int64[N] q, double[N] e, int64[M] r) {
            q = Div(n, three)  e = Exp(d)  stop = Add(start, three)  r = Range(start, stop, one)
        }""",
        three=np.int64(3),
        one=np.int64(1),
    )

    matches(
        model, {"n": np.array([2**62 + 1, -(2**40) - 7]), "d": np.array([1 / 3, -700]), "start": np.array(-(2**45))}
    )


def test_products_of_any_size_share_one_program(rng):
    model = parse(
        "g (float[B, M, K] a, float[B, K, N] b, float[N] c) => (float[B, M, N] y) { p = MatMul(a, b)  y = Add(p, c) }"
    )
    sizes = [(1, 1, 300, 70), (2, 65, 17, 130), (1, 64, 16, 64), (1, 70, 33, 2), (1, 30, 0, 30), (2, 0, 5, 5)]
    feeds = [{"a": normal(rng, b, m, k), "b": normal(rng, b, k, n), "c": normal(rng, n)} for b, m, k, n in sizes]

    matches(model, *feeds, tolerance=SUMS)


def test_padded_convolution_and_pooling(rng):
    model = parse(
        """g (float[2, 5, 17, 19] x) => (float[2, 9, 4, 5] y) {
            c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w, b)  r = Relu(c)
            y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        }""",
        w=normal(rng, 9, 5, 3, 3),
        b=normal(rng, 9),
    )

    matches(model, {"x": normal(rng, 2, 5, 17, 19)}, tolerance=SUMS)


def test_tall_tiles_load_runs_of_padded_channels(monkeypatch, rng):
    monkeypatch.setattr(products, "_BUSY_TILES", 1)
    model = parse(
        """g (float[1, 13, 11, 12] x) => (float[1, 68, 13, 11] y) {
            t = Transpose<perm = [0, 3, 1, 2]>(x)  y = Conv<pads = [1, 1, 1, 1]>(t, w)
        }""",
        w=normal(rng, 68, 12, 3, 3),
    )
    x = normal(rng, 1, 13, 11, 12)
    x[0, 4, 4, 11] = np.inf  # which the end of the last slab repeats

    matches(model, {"x": x}, tolerance=SUMS, cache=0)


@pytest.mark.parametrize(("bits", "depth", "columns"), [(4, 40, 4099), (8, 64, 5), (4, 21, 3)])
def test_one_row_reads_packed_weights_by_the_word(rng, bits, depth, columns):
    blocks = -(-depth // 16)
    model = parse(
        f"""g (float[1, {depth}] a) => (float[1, {columns}] y) {{
            y = com.microsoft.MatMulNBits<K = {depth}, N = {columns}, bits = {bits}, block_size = 16>(a, w, s, z, , b)
        }}""",
        w=rng.integers(0, 256, (columns, blocks, 2 * bits), np.uint8),
        s=normal(rng, columns * blocks) / 2**bits,
        z=rng.integers(0, 256, columns * -(-blocks * bits // 8), np.uint8),
        b=normal(rng, columns),
    )

    matches(model, {"a": normal(rng, 1, depth)}, tolerance=SUMS)


def test_quantized_weights_stay_packed(rng):
    model = parse(
        """g (float[M, 96] a) => (float[M, 70] y) {
            y = com.microsoft.MatMulNBits<K = 96, N = 70, bits = 4, block_size = 32>(a, steps, scales)
        }""",
        steps=rng.integers(0, 256, (70, 3, 16), np.uint8),
        scales=normal(rng, 210),
    )

    plan = matches(model, {"a": normal(rng, 1, 96)}, {"a": normal(rng, 9, 96)}, tolerance=(1e-4, 1e-3))

    assert plan.share == 1


def test_reductions_and_scans_of_short_and_long_lines(rng):
    model = parse(
        """g (float[M, N] x) => (float total, float[1, N] top, float[M, N] running, float[M, N] weights) {
            total = ReduceSum<keepdims = 0>(x)  top = ReduceMax(x, first)
            running = CumSum(x, last)  weights = Softmax(x)
        }""",
        first=[0],
        last=np.int64(1),
    )
    feeds = [{"x": rng.integers(-4, 5, shape).astype(np.float32)} for shape in [(1, 1), (37, 130), (3, 9001)]]

    matches(model, *feeds)


def test_branches_that_differ_only_in_an_offset_stay_apart(rng):
    model = parse(
        """g (float[3, 4, 5] x) => (float[3, 6, 7] y, bool[3, 6, 7] z) {
            y = Pad<mode = "wrap">(x, pads)  b = Cast<to = 9>(x)  z = Pad<mode = "edge">(b, pads)
        }""",
        pads=[0, 1, 1, 0, 1, 1],
    )

    matches(model, {"x": rng.integers(0, 3, (3, 4, 5)).astype(np.float32)})


def test_sorting_is_stable_within_and_across_runs(rng):
    model = parse("g (float[M, N] x, int64[1] k) => (float[M, K] best, int64[M, K] at) { best, at = TopK(x, k) }")
    sizes = [(1, 5, 5), (3, 203, 5), (2, 1024, 1024), (2, 1025, 1), (2, 3077, 50), (1, 3077, 1500), (2, 2050, 2050)]

    matches(model, *({"x": rng.integers(0, 99, (m, n)).astype("f4"), "k": np.int64([k])} for m, n, k in sizes))


def test_updates_that_meet_are_applied_in_order(rng):
    model = parse(
        """g (float[7, 3] x, int64[N, 3] at, float[N, 3] new) => (float[7, 3] last, float[7, 3] sum) {
            last = ScatterElements(x, at, new)  sum = ScatterElements<reduction = "add">(x, at, new)
        }"""
    )
    feeds = [{"x": normal(rng, 7, 3), "at": rng.integers(-7, 7, (n, 3)), "new": normal(rng, n, 3)} for n in (0, 2, 300)]

    matches(model, *feeds)


def test_a_kernel_may_read_an_empty_intermediate(rng):
    model = parse("g (float[N] x) => (float[1] y) { sums = CumSum(x, axis)  y = ReduceSum(sums) }", axis=np.int64(0))

    matches(model, {"x": normal(rng, 0)}, {"x": normal(rng, 3)})


def test_a_bad_index_names_its_node_and_spoils_no_later_run(rng):
    model = parse("g (float[5] x, int64[N] at) => (float[N] y) { [lookup] y = Gather(x, at) }")
    session, x = our_session(model, driver="vulkan"), normal(rng, 5)

    with pytest.raises(Exception, match="lookup"):
        session.run(None, {"x": x, "at": np.array([0, 2**32 + 1])})

    assert_same(session.run(None, {"x": x, "at": np.array([-1, 0])}), [x[[-1, 0]]])


def test_loops_and_sizes_that_depend_on_data(rng):
    model = parse(
        """g (float[N] x, int64 trips) => (int64[1, K] at, float[T, N] all) {
            last, all = Loop<body = step (int64 i, bool go, float[N] v) => (bool on, float[N] next, float[N] seen) {
                on = Identity(go)  next = Add(v, x)  seen = Identity(v)
            }>(trips, yes, x)
            positive = Relu(last)  at = NonZero(positive)
        }""",
        yes=True,
    )

    matches(model, *({"x": normal(rng, n), "trips": np.array(trips)} for n, trips in [(3, 1), (200, 5)]))


def test_more_operands_and_sizes_than_a_dispatch_takes(rng):
    names = [f"x{at}" for at in range(16)]
    inputs = ", ".join(f"float[A{name}, B{name}, 1] {name}" for name in names)
    shapes = " ".join(f"s{name} = Shape({name})  f{name} = Reshape({name}, flat)" for name in names)
    model = parse(
        f"""g ({inputs}) => (float[N] y, int64[48] sizes) {{
            {shapes}  y = Concat<axis = 0>(f{", f".join(names)})  sizes = Concat<axis = 0>(s{", s".join(names)})
        }}""",
        flat=[-1],
    )

    matches(model, {name: normal(rng, at + 1, 17 - at, 1) for at, name in enumerate(names)})


def test_more_workgroups_than_one_axis_takes():
    model = parse("g (uint8[N] x) => (uint8[N] y) { y = BitwiseNot(x) }")

    matches(model, {"x": np.arange(targets.MOST_WORKGROUPS * targets.WORKGROUP_SIZE + 300).astype(np.uint8)})


def test_sizes_past_the_limit_are_an_error():
    model = parse("g (float[1] x, int64[1] n) => (float y) { all = Expand(x, n)  y = ReduceMax<keepdims = 0>(all) }")

    with pytest.raises(Exception, match="too large for"):
        our_session(model, driver="vulkan").run(None, {"x": np.ones(1, np.float32), "n": np.array([2**32 + 1])})


def test_a_loop_that_the_software_driver_would_cut_short_is_an_error():
    if not list_gpus("vulkan")[0].is_software:
        pytest.skip("only Mesa's software driver limits loops")
    model = parse(
        """g (float[1] x, int64[N] at, float[N] new) => (float[1] y) {
            y = ScatterElements<reduction = "add">(x, at, new)
        }"""
    )
    session = our_session(model, driver="vulkan")

    def run(count):
        return session.run(None, {"x": np.zeros(1, "f4"), "at": np.zeros(count, "i8"), "new": np.ones(count, "f4")})

    assert run(64_000)[0] == 64_000
    with pytest.raises(Exception, match="cuts short"):
        run(70_000)


def test_threads_share_a_session(rng):
    model = parse("g (float[N] x) => (float[N] y) { y = Softmax(x) }")
    ours, reference = our_session(model, driver="vulkan"), cpu_session(model)
    feeds = [{"x": normal(rng, size)} for size in range(1, 400, 13)]

    with ThreadPoolExecutor(4) as pool:
        for feed, outputs in zip(feeds, pool.map(lambda feed: ours.run(None, feed), feeds), strict=True):
            assert_same(outputs, reference.run(None, feed))


def test_a_type_that_the_target_lacks_is_declined():
    model = parse("g (double[3] x) => (double[3] y) { y = Neg(x) }")

    [decline] = our_session(model, driver="vulkan", fallback=True, target_arch="portable").plan.declined

    assert "float64, which this device lacks" in decline.reason


def emulated_exchange(k):
    """What a shuffle does, by way of shared memory."""

    def exchange(x, distance, lanes):
        assert distance < lanes
        board, thread = k.shared(x.dtype, targets.WORKGROUP_SIZE), k.size(k.thread)
        board.store(x, thread)
        k.code.barrier()
        return board.load(thread ^ distance)

    return exchange


@pytest.mark.parametrize("lanes", [32, 64])
def test_teams_join_within_subgroups_first(monkeypatch, rng, lanes):
    start = kernel.GpuKernel.__init__

    def start_with_shuffles(k, target, stored):
        start(k, dataclasses.replace(target, subgroup_size=lanes), stored)
        k.code.exchange = emulated_exchange(k)

    monkeypatch.setattr(targets.GpuTarget, "has_shuffles", property(lambda target: target.driver == "vulkan"))
    monkeypatch.setattr(kernel.GpuKernel, "__init__", start_with_shuffles)
    model = parse(
        """g (float[70, 600] x, int32[9, 40] n) => (float[70, 1] rows, float[1, 600] columns, int32[9, 1] top) {
            rows = ReduceSum(x, last)  columns = ReduceMin(x, first)  top = ReduceMax(n, last)
        }""",
        first=[0],
        last=[1],
    )

    matches(model, {"x": normal(rng, 70, 600), "n": rng.integers(-999, 999, (9, 40), "i4")}, tolerance=SUMS, cache=0)


def emulated_instruction(k, precision, a, b, sums):
    """What a matrix unit does, by way of shared memory."""
    unit, lanes = k.target.matrix_units[precision], k.target.subgroup_size
    board = vars(k).get("board") or vars(k).setdefault("board", k.shared(a[0].dtype, 4 * 512))
    lane, start = k.thread % lanes, k.thread // lanes * 512
    for side, values, layout in [(0, a, unit.left), (256, b, unit.right)]:
        for value, (line, depth) in zip(values, layout(lane), strict=True):
            board.store(value, k.size(start + side + line * 16 + depth))
    k.code.barrier()

    def read(offset):
        bits = board.load(k.size(start + offset))
        if precision == "tf32":
            return k.code.bitcast(bits & -(2**13), F32)
        if precision == "fp16":
            return k.code.cast(k.code.bitcast(bits, F16), F32)
        return k.code.bitcast(k.code.cast(bits, "i4") << 16, F32)

    def step(counter, *sums):
        depth = k.let(counter)
        lefts, rights = ({at: read(side + at * 16 + depth) for at in dict.fromkeys(lines)} for side, lines in sides)
        return [k.code.add_product(lefts[r], rights[c], total) for (r, c), total in zip(places, sums, strict=True)]

    places = unit.sums(lane)
    sides = list(zip((0, 256), zip(*places, strict=True), strict=True))
    sums = k.code.loop(
        0, k.argument(0) + 8 * unit.per_word, 1, step, sums
    )  # Unrolled, it takes a driver half a minute.
    k.code.barrier()
    return sums


def emulate_matrix_units(monkeypatch, driver, arch):
    real = targets.find_target(driver, arch)
    traits = {name: getattr(real, name) for name in ("matrix_units", "subgroup_size")}
    monkeypatch.setattr(backend, "find_target", lambda *name: dataclasses.replace(targets.find_target(*name), **traits))
    monkeypatch.setattr(tiles, "multiply_blocks", emulated_instruction)
    monkeypatch.setattr(kernel, "SHARED_BYTES", 2**15)
    monkeypatch.setattr("ortkiln.backends.gpu.library.SHARED_BYTES", 2**15)


@pytest.mark.parametrize(
    ("driver", "arch", "precision"), [("cuda", "sm_80", "fp16"), ("cuda", "sm_80", "tf32"), ("hip", "gfx942", "bf16")]
)
def test_tiles_for_matrix_units_sum_in_float32(monkeypatch, rng, driver, arch, precision):
    emulate_matrix_units(monkeypatch, driver, arch)
    # The operands are exact in 16 bits. Neither the sums nor the mask are.
    w, x = (rng.integers(-100, 100, shape).astype(np.float32) for shape in [(40, 70), (67, 40)])
    mask = np.where(rng.random(70) < 0.3, np.finfo(np.float32).min, 0).astype(np.float32)
    model = parse("g (float[67, 40] x) => (float[67, 70] y) { p = MatMul(x, w)  y = Add(p, mask) }", w=w, mask=mask)

    [y] = our_session(model, driver="vulkan", precision=precision, cache=0).run(None, {"x": x * (1 - 2**-13)})

    np.testing.assert_array_equal(y, x @ w + mask)


def test_attention_runs_on_matrix_units(monkeypatch, rng):
    emulate_matrix_units(monkeypatch, "hip", "gfx942")
    model = parse("g (float[1, 1, 70, 24] x) => (float[1, 1, 70, 24] y) { y = Attention<is_causal = 1>(x, x, x) }", 23)
    feed = {"x": normal(rng, 1, 1, 70, 24)}

    [y] = our_session(model, driver="vulkan", precision="fp16", cache=0).run(None, feed)

    assert 1e-5 < abs(y - cpu_session(model).run(None, feed)[0]).max() < 5e-3
