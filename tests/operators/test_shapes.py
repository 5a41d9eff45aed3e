import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from helpers import assert_matches_reference, declines, normal, our_session, parse
from ortkiln.runtime.runner import Runner


@pytest.fixture
def one_program(monkeypatch):
    """Fails a run that breaks an assumption of the first program."""
    monkeypatch.delattr(Runner, "_run_general")


@pytest.mark.usefixtures("one_program")
def test_exported_shape_arithmetic_serves_an_empty_cache_with_one_program(rng):
    model = parse(
        """g (float[B, S, 8] x, float[B, 2, P, 4] past) => (float[] heads, float[] rows, float[] wide, int64[] at) {
            shape = Shape(x)
            b = Gather(shape, zero)  s = Gather(shape, one)
            bs = Unsqueeze(b, first)  ss = Unsqueeze(s, first)
            split = Concat <axis = 0> (bs, ss, infer, four)
            parts = Reshape(x, split)
            new = Transpose <perm = [0, 2, 1, 3]> (parts)
            heads = Concat <axis = 2> (past, new)
            rows = Reshape(heads, keep)

            ps = Shape <start = 2, end = 3> (past)
            p = Squeeze(ps)
            total = Add(p, s)
            at = Range(p, total, one)

            wanted = Concat <axis = 0> (bs, four, infer, infer)
            rank = Shape(wanted)
            ones = ConstantOfShape <value = int64[1] {1}> (rank)
            minus = Mul(ones, infer)
            is_kept = Equal(wanted, minus)
            sizes = Where(is_kept, ones, wanted)
            column = Unsqueeze(x, second)
            wide = Expand(column, sizes)
        }""",
        zero=0,
        one=1,
        first=[0],
        second=[1],
        infer=[-1],
        four=[4],
        keep=[0, 0, -1],
    )
    sizes = [(2, 3, 0), (1, 1, 5)]

    assert_matches_reference(
        model, *({"x": normal(rng, b, s, 8), "past": normal(rng, b, 2, p, 4)} for b, s, p in sizes)
    )


@pytest.mark.usefixtures("one_program")
def test_rearranging_serves_an_empty_batch_with_one_program(rng):
    model = parse(
        """g (float[B, 8, H, 4] x) => (float[] a, float[] b, float[] c, float[] d, float[] e, float[] f, int64[] n) {
            a = DepthToSpace <blocksize = 2> (x)
            b = DepthToSpace <blocksize = 2, mode = "CRD"> (x)
            c = SpaceToDepth <blocksize = 2> (x)
            d = Tile(x, repeats)
            e = Flatten <axis = -1> (x)
            shape = Shape(e)
            f = Reshape(x, shape)
            n = Size(x)
        }""",
        repeats=[2, 1, 1, 3],
    )

    assert_matches_reference(model, *({"x": normal(rng, b, 8, h, 4)} for b, h in [(2, 6), (0, 2)]))


def test_reshape_copies_a_size_where_another_tensor_is_empty(rng):
    model = parse("g (float[A, B] x, float[C, D] like) => (float[] y) { shape = Shape(like)  y = Reshape(x, shape) }")

    assert_matches_reference(model, *({"x": normal(rng, 2, 3), "like": normal(rng, *s)} for s in [(3, 2), (0, 3)]))


def test_shapes_may_come_from_data(rng):
    model = parse(
        """g (float[N, 6] x, int64[2] shape, int64[3] wide) => (float[] y, float[] z, float[] zeros) {
            y = Reshape(x, shape)  z = Expand(x, wide)  zeros = ConstantOfShape(wide)
        }"""
    )
    x, wide = normal(rng, 2, 6), np.array([3, 2, 1])
    feeds = [{"x": x, "shape": np.array(shape), "wide": wide} for shape in [(3, 4), (0, -1), (-1, 4), (-1, 0)]]
    assert_matches_reference(model, *feeds)

    session = our_session(model)
    for shape in [(5, -1), (-1, -1), (-2, -6), (2**62, 4)]:
        with pytest.raises(Exception, match="Reshape node"):
            session.run(None, feeds[0] | {"shape": np.array(shape)})
    assert session.run(None, feeds[0])[0].shape == (3, 4)


def test_concat_overlooks_the_other_sizes_of_an_empty_part(rng):
    model = parse("g (float[A, P] past, float[B, S] new) => (float[] y) { y = Concat <axis = 1> (past, new) }")

    assert_matches_reference(model, past=normal(rng, 1, 0), new=normal(rng, 3, 2))


def test_a_rank_that_is_known_only_at_run_time_is_declined():
    reasons = declines(
        parse("g (float[N, 1] x, int64[1] axes) => (float[] y, float[] z) { y = Squeeze(x)  z = Unsqueeze(x, axes) }")
    )

    assert "its rank depends on the size of axis 0" in reasons["Squeeze"]
    assert "axes is computed at run time" in reasons["Unsqueeze"]


def test_ranges_and_indicators(rng):
    model = parse(
        """g (float start, float limit, float step, int32 by, int64[N, M] indices)
            => (float[] reals, int32[] whole, float[] counted, float[] hot, double[] eye) {
            reals = Range(start, limit, step)
            first = Cast <to = 6> (start)  last = Cast <to = 6> (limit)
            whole = Range(first, last, by)
            size = Size(indices)  end = Cast <to = 1> (size)
            counted = Range(zero, end, two)
            hot = OneHot <axis = 1> (indices, depth, values)
            eye = EyeLike <k = -1, dtype = 11> (indices)
        }""",
        zero=np.float32(0),
        two=np.float32(2),
        depth=3,
        values=np.float32([2, 7]),
    )
    feeds = [
        dict(zip(["start", "limit", "step"], map(np.asarray, np.float32(reals)), strict=True))
        | {"by": np.array(by, np.int32), "indices": rng.integers(-5, 5, (rows, 3))}
        for reals, by, rows in [((0, 1000, 0.1), 7, 4), ((5, -3, -1.5), -3, 1), ((5, 2, 1), 1, 0)]
    ]

    assert_matches_reference(model, *feeds, tolerance=(1e-6, 0))


@hypothesis.settings(max_examples=max(hypothesis.settings().max_examples // 2, 2))
@hypothesis.given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_transposed_tiles_reshape_with_copied_and_inferred_sizes(shape, data):
    perm = data.draw(st.permutations(range(len(shape))))
    model = parse(
        f"""g (float[{", ".join("ABCD"[: len(shape)])}] x) => (float[] y) {{
            turned = Transpose <perm = {perm}> (x)  tiled = Tile(turned, repeats)  y = Reshape(tiled, sizes)
        }}""",
        repeats=[data.draw(st.integers(1, 3)) for _ in shape],
        sizes=[0] * data.draw(st.integers(0, len(shape))) + [-1],
    )

    assert_matches_reference(model, x=normal(np.random.default_rng(0), *shape))
