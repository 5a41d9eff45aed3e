"""The kinds of fault that users of compiling execution providers run into, under ONNX Runtime's optimizations."""

import numpy as np
import pytest

from helpers import assert_matches_reference, normal, parse

pytestmark = pytest.mark.usefixtures("each_backend")


def i64(value):
    return np.array(value, np.int64)


def assert_right(model, *feeds, fallback=False):
    return assert_matches_reference(model, *feeds, options={"optimize": True, "fallback": fallback})


def test_a_retrained_model_does_not_get_the_old_weights(rng):
    text = """g (float[3, 20] x) => (float[3, 50] y) {
        product = MatMul(x, w)
        shifted = Add(product, bias)
        y = Mul(shifted, gain)
    }"""
    x = normal(rng, 3, 20)

    for _ in range(2):
        assert_right(parse(text, w=normal(rng, 20, 50), bias=normal(rng, 50), gain=normal(rng)), {"x": x})


def test_one_session_serves_sizes_that_grow_shrink_and_broadcast(rng):
    model = parse(
        """g (float[B, Q, 12] query, float[M, K, 12] memory, float[G, 1, 12] gate) => (float[B, Q, 12] y) {
            keys = Transpose<perm=[0, 2, 1]>(memory)
            scores = MatMul(query, keys)
            weights = Softmax(scores)
            read = MatMul(weights, memory)
            gated = Mul(read, gate)
            y = LayerNormalization(gated, scale)
        }""",
        scale=normal(rng, 12),
    )
    sizes = [(2, 5, 2, 7, 2), (1, 1, 1, 50, 1), (4, 17, 1, 3, 4), (3, 2, 3, 1, 1), (2, 5, 2, 7, 2)]
    shapes = [{"query": (b, q, 12), "memory": (m, k, 12), "gate": (g, 1, 12)} for b, q, m, k, g in sizes]

    assert_right(model, *({name: normal(rng, *shape) for name, shape in feed.items()} for feed in shapes))


def test_a_history_may_be_empty_at_first_and_again_later(rng):
    model = parse(
        """g (float[2, OLD, 6] history, float[2, NEW, 6] fresh) => (float[2, ALL, 6] kept, float[2, 6, 6] recalled) {
            kept = Concat<axis=1>(history, fresh)
            turned = Transpose<perm=[0, 2, 1]>(history)
            recalled = MatMul(turned, history)
        }"""
    )
    sizes = [(0, 4), (4, 1), (5, 0), (0, 1)]

    assert_right(model, *({"history": normal(rng, 2, old, 6), "fresh": normal(rng, 2, new, 6)} for old, new in sizes))


def test_a_filter_may_keep_some_none_or_all(rng):
    model = parse(
        """g (int32[H, W] labels, float[H, W, 3] pixels) => (float[?, 5] features, int64[?, 2] places) {
            found = NonZero(labels)
            places = Transpose(found)
            colours = GatherND(pixels, places)
            features = MatMul(colours, w)
        }""",
        w=normal(rng, 3, 5),
    )
    masks = [np.eye(3, 4, dtype=np.int32), np.zeros((3, 4), np.int32), np.ones((5, 7), np.int32)]

    assert_right(model, *({"labels": mask, "pixels": normal(rng, *mask.shape, 3)} for mask in masks))


def test_scalars_stay_scalars(rng):
    model = parse(
        """g (float[N] prices, int64 day, float fee) => (float cost, int64 best, bool cheap) {
            price = Gather(prices, day)
            cost = Add(price, fee)
            best = ArgMin<keepdims=0>(prices)
            cheap = Less(price, fee)
        }"""
    )

    assert_right(model, *({"prices": normal(rng, 9), "day": i64(day), "fee": normal(rng)} for day in (8, -9, 0)))


def test_integers_keep_all_64_bits():
    model = parse(
        """g (int64[N] id) => (int64[N] shard, int64[N] slot, int64[N] bounded, int64[N] distance) {
            shard = Div(id, prime)
            slot = Mod(id, prime)
            bounded = Clip(id, low, high)
            offset = Sub(id, high)
            distance = Abs(offset)
        }""",
        prime=i64(1_000_003),
        low=i64(-(2**60) - 1),
        high=i64(2**61 + 1),
    )

    assert_right(model, {"id": i64([2**53 + 1, 2**61, 2**61 + 2, -(2**60) - 3, -7, 2**62 + 12345])})


def test_float64_between_two_casts_is_not_narrowed(rng):
    model = parse(
        """g (float[N] reading) => (float variance) {
            wide = Cast<to=11>(reading)
            raised = Add(wide, baseline)
            squares = Mul(raised, raised)
            mean_square = ReduceMean<keepdims=0>(squares)
            mean = ReduceMean<keepdims=0>(raised)
            square_mean = Mul(mean, mean)
            difference = Sub(mean_square, square_mean)
            variance = Cast<to=1>(difference)
        }""",
        baseline=np.float64(10_000.1),
    )

    assert_right(model, {"reading": normal(rng, 21)})


def test_a_row_that_is_all_masked_gives_nan_that_the_model_can_see(rng):
    model = parse(
        """g (float[R, C] logits, float[R, C] mask) => (float[R, C] shares, bool[R, C] lost, float[R, C] repaired) {
            hidden = Add(logits, mask)
            shares = Softmax(hidden)
            lost = IsNaN(shares)
            repaired = Where(lost, logits, shares)
        }"""
    )
    mask = np.triu(np.full((4, 19), -np.inf, np.float32))

    assert_right(model, {"logits": normal(rng, 4, 19), "mask": mask})


def test_outputs_that_only_hand_a_value_on_are_filled(rng):
    model = parse(
        """g (float[N] signal, int64[2] counts) => (int64[2] counts, float[N] raw, float[N] a, float[N] b, float k) {
            raw = Identity(signal)
            a = Mul(signal, gain)
            b = Identity(a)
            k = Identity(gain)
        }""",
        gain=np.float32(3),
    )

    assert_right(model, *({"signal": normal(rng, n), "counts": i64([n, -n])} for n in (3, 3, 20)))


def test_a_result_whose_rank_depends_on_a_branch_is_right(rng):
    model = parse(
        """g (float[N, 8] x, bool pooled) => (float[] y) {
            features = MatMul(x, w)
            chosen = If(pooled) <
                then_branch = pool () => (float[4] a) { a = ReduceMax<keepdims=0>(features, rows) },
                else_branch = each () => (float[N, 4] b) { b = Neg(features) }
            >
            y = Tanh(chosen)
        }""",
        w=normal(rng, 8, 4),
        rows=i64([0]),
    )
    feeds = [{"x": normal(rng, 3, 8), "pooled": np.array(pooled)} for pooled in (True, False, True)]

    plan = assert_right(model, *feeds, fallback=True)

    assert any("MatMul" in partition.op_types for partition in plan.partitions)


def test_a_loop_gives_as_many_steps_as_each_run_asks_for(rng):
    model = parse(
        """g (int64 horizon, float[5] shares) => (float[5] settled, float[?] leaders) {
            settled, leaders = Loop(horizon, "", shares) <
                body = year (int64 i, bool on, float[5] before) => (bool more, float[5] after, float leader) {
                    more = Identity(on)
                    after = MatMul(before, transitions)
                    leader = ReduceMax<keepdims=0>(after)
                }
            >
        }""",
        transitions=rng.dirichlet(np.ones(5), 5).astype(np.float32),
    )

    assert_right(model, *({"horizon": i64(years), "shares": normal(rng, 5)} for years in (2, 40, 0, 1)))


def test_slices_may_run_backwards(rng):
    model = parse(
        """g (float[H, W] image) => (float[H, W] mirrored, float[?, ?] thinned) {
            bright = Abs(image)
            mirrored = Slice(bright, last, before_first, columns, last)
            thinned = Slice(bright, starts, ends, both, steps)
        }""",
        last=i64([-1]),
        before_first=i64([-(2**63)]),
        columns=i64([1]),
        both=i64([0, 1]),
        starts=i64([99, -2]),
        ends=i64([0, -99]),
        steps=i64([-3, -2]),
    )

    assert_right(model, *({"image": normal(rng, *shape)} for shape in [(8, 37), (1, 2), (3, 16)]))


def test_windows_that_hang_over_the_edge_are_averaged_by_their_true_size(rng):
    window = "kernel_shape=[4, 3], strides=[3, 2], pads=[1, 0, 1, 1], ceil_mode=1"
    model = parse(
        f"""g (float[1, 3, H, W] x) => (float[1, 3, ?, ?] with_padding, float[1, 3, ?, ?] without) {{
            with_padding = AveragePool<{window}, count_include_pad=1>(x)
            without = AveragePool<{window}>(x)
        }}"""
    )

    assert_right(model, *({"x": normal(rng, 1, 3, *size)} for size in [(9, 7), (7, 8), (8, 19)]))


def test_nearest_neighbours_stop_at_the_border(rng):
    model = parse(
        """g (float[1, 2, H, W] x) => (float[1, 2, ?, ?] down, float[1, 2, ?, ?] up) {
            down = Resize<nearest_mode="floor">(x, "", scales)
            up = Resize<nearest_mode="ceil", coordinate_transformation_mode="asymmetric">(x, "", scales)
        }""",
        scales=np.float32([1, 1, 3, 1.5]),
    )

    assert_right(model, *({"x": normal(rng, 1, 2, *size)} for size in [(3, 4), (1, 13)]))


def test_one_rare_operator_does_not_cost_the_rest_of_the_model(rng):
    model = parse(
        """g (float[N, 6] x) => (float[N, 6] y) <float[N, 6] rare> {
            before = MatMul(x, w)
            rare = ai.onnx.ml.Normalizer<norm="MAX">(before)
            y = MatMul(rare, w)
        }""",
        w=normal(rng, 6, 6),
    )
    model.opset_import.add(domain="ai.onnx.ml", version=3)

    plan = assert_right(model, {"x": normal(rng, 2, 6)}, {"x": normal(rng, 11, 6)}, fallback=True)

    assert [decline.op_type for decline in plan.declined] == ["Normalizer"]


def test_a_short_time_transform_follows_the_length_of_its_signal(rng):
    model = parse(
        """g (float[2, L, 1] wave) => (float[2, ?, 7] magnitude) {
            limited = Tanh(wave)
            bins = STFT(limited, stride, taper)
            magnitude = ReduceL2<keepdims=0>(bins, parts)
        }""",
        stride=i64(5),
        taper=np.hamming(12).astype(np.float32),
        parts=i64([3]),
    )

    assert_right(model, *({"wave": normal(rng, 2, length, 1)} for length in (40, 12, 73)))
