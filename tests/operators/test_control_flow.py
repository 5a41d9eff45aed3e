import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, assert_same, cpu_session, declines, normal, our_session, parse
from ortkiln.backends.cpu.backend import CpuBackend
from ortkiln.graph import ops

pytestmark = pytest.mark.usefixtures("each_backend")

YES, NO = np.array(True), np.array(False)


def i64(value):
    return np.array(value, np.int64)


def test_if_picks_a_branch_from_data_or_from_shapes(rng):
    model = parse(
        """g (bool[1] flag, float[N, 3] x) => (float[?, 3] y, float[3] z, float[N, 3] by_size) {
            outer = Neg(x)
            y, z = If(flag) <
                then_branch = twice () => (float[?, 3] a, float[3] b) { a = Concat<axis=0>(x, outer)  b = Identity(w) },
                else_branch = once () => (float[?, 3] c, float[3] d) { c = Mul(outer, w)  d = Add(w, w) }
            >
            size = Size(x)
            large = Greater(size, six)
            by_size = If(large) <
                then_branch = same () => (float[N, 3] e) { e = Identity(x) },
                else_branch = scaled () => (float[N, 3] f) { f = Mul(x, w) }
            >
        }""",
        w=normal(rng, 3),
        six=i64(6),
    )
    feeds = [{"flag": np.array([flag]), "x": normal(rng, rows, 3)} for flag in (True, False) for rows in (2, 0, 5)]

    assert len(assert_matches_reference(model, *feeds).partitions) == 1


def test_sizes_from_different_ifs_share_their_kernels(rng):
    layers = [
        f"""y{n} = If(grows) <
                then_branch = a{n} () => (float[] more{n}) {{ more{n} = Concat<axis=0>(x{n}, w) }},
                else_branch = b{n} () => (float[] same{n}) {{ same{n} = Neg(x{n}) }}>
            x{n + 1} = MatMul(y{n}, w)"""
        for n in range(3)
    ]
    model = parse(f"g (float[N, 5] x0, bool grows) => (float[] x3) {{ {' '.join(layers)} }}", w=normal(rng, 5, 5))

    assert_matches_reference(model, *({"x0": normal(rng, 2, 5), "grows": np.array(way)} for way in (True, False)))


# PyTorch's `x.squeeze(-1)`, in one branch of a choice by data, as in Silero's models.
SQUEEZE = """g (float[N, M] x, bool wanted) => (float[] y) {
    y = If(wanted) <
        then_branch = a () => (float[] total) {
            size = Shape<start=-1>(x)
            is_one = Equal(size, one)
            z = If(is_one) <
                then_branch = b () => (float[] fewer) { fewer = Squeeze(x, one) },
                else_branch = c () => (float[] same) { same = Identity(x) }>
            shape = Shape(z)
            rank = Size(shape)
            factor = Cast<to=1>(rank)
            scaled = Mul(z, factor)
            total = Flatten<axis=1>(scaled)
        },
        else_branch = d () => (float[] negated) { negated = Neg(x) }>
}"""


def test_branches_of_different_ranks_are_compiled_for_the_lower(rng):
    feeds = [{"x": normal(rng, *shape), "wanted": np.array(way)} for shape, way in [((3, 1), True), ((2, 4), False)]]

    assert_matches_reference(parse(SQUEEZE, one=[1]), *feeds)


def test_a_run_that_needs_the_other_rank_gets_its_answer(rng):
    feeds = [{"x": normal(rng, *shape), "wanted": np.array(True)} for shape in [(2, 4), (3, 1), (1, 0)]]

    assert_matches_reference(parse(SQUEEZE, one=[1]), *feeds)


def test_each_choice_of_ranks_gets_its_own_general_variant(rng):
    model = parse(
        """g (float[N] a, float[M] b) => (float[] y, float[] z) {
            y = Add(a, b)
            size = Shape(a)
            is_one = Equal(size, one)
            z = If(is_one) <
                then_branch = b () => (float[] fewer) { fewer = Squeeze(a, zero) },
                else_branch = c () => (float[] same) { same = Identity(a) }>
        }""",
        one=[1],
        zero=[0],
    )
    sizes = [(1, 1), (1, 3), (3, 1), (2, 2), (1, 2)]

    assert_matches_reference(model, *({"a": normal(rng, n), "b": normal(rng, m)} for n, m in sizes))


def test_ranks_that_depend_on_data_are_declined():
    model = parse(
        """g (float[N, 1] x, bool wanted) => (float[] y) {
            y = If(wanted) <
                then_branch = a () => (float[] fewer) { fewer = Squeeze(x, one) },
                else_branch = b () => (float[] same) { same = Identity(x) }>
        }""",
        one=[1],
    )

    assert "its branches give ranks 1 and 2" in declines(model)["If"]


def test_only_the_branch_that_runs_can_fail(rng):
    model = parse(
        """g (bool flag, float[N] x, int64 at) => (float y) {
            y = If(flag) <
                then_branch = pick () => (float a) { a = Gather(x, at) },
                else_branch = total () => (float b) { b = ReduceSum<keepdims=0>(x) }
            >
        }"""
    )
    session, feed = our_session(model), {"x": np.ones(3, np.float32), "at": i64(7)}

    with pytest.raises(Exception, match="Gather node 'a'"):
        session.run(None, feed | {"flag": YES})
    assert session.run(None, feed | {"flag": NO}) == [3]


COUNTED = """g (int64 trips, bool go, float[B, 4] start) => (float[B, 4] last, float[?, B, 4] all, int64[?] indices) {
    last, all, indices = Loop(trips, go, start) <
        body = step (int64 i, bool on, float[B, 4] h) => (bool more, float[B, 4] next, float[B, 4] seen, int64 index) {
            more = Identity(on)
            mixed = MatMul(h, w)
            next = Add(mixed, start)
            seen = Identity(h)
            index = Mul(i, i)
        }
    >
}"""


def test_a_loop_may_run_no_iteration(rng):
    runs = [(3, YES), (0, YES), (1, YES), (-2, YES), (4, NO), (2, YES)]
    feeds = [{"trips": i64(trips), "go": go, "start": normal(rng, 2, 4)} for trips, go in runs]

    assert_matches_reference(parse(COUNTED, w=normal(rng, 4, 4)), *feeds)


@pytest.mark.parametrize("each_backend", ["local-task"], indirect=True)
def test_a_condition_that_is_passed_through_costs_no_wait(rng, monkeypatch):
    programs, build = [], CpuBackend.build
    monkeypatch.setattr(CpuBackend, "build", lambda *args: programs.append(args[1]) or build(*args))

    our_session(parse(COUNTED, w=normal(rng, 4, 4)))

    [loop] = [node for node in programs[-1].graph.main.nodes if node.op is ops.LOOP]
    assert ops.READ not in [node.op for node in loop.bodies[0].walk()]


def test_a_loop_without_a_trip_count_grows_a_value_until_its_body_stops_it():
    model = parse(
        """g (float[N] seed, float limit) => (float[?] grown, float[?] totals) {
            grown, totals = Loop("", yes, seed) <
                body = step (int64 i, bool on, float[?] list) => (bool more, float[?] longer, float total) {
                    sum = ReduceSum(list)
                    longer = Concat<axis=0>(list, sum)
                    total = ReduceSum<keepdims=0>(longer)
                    more = Less(total, limit)
                }
            >
        }""",
        yes=YES,
    )
    runs = [(1, 100), (3, 0), (2, 2**22)]

    assert_matches_reference(model, *({"seed": np.ones(n, "f4"), "limit": np.array(top, "f4")} for n, top in runs))


def test_nested_bodies_read_values_of_every_enclosing_graph(rng):
    model = parse(
        """g (int64 trips, float[N] x) => (float[N] y) {
            half = Mul(x, w)
            y = Loop(trips, "", x) <
                body = outer (int64 i, bool on, float[N] a) => (bool more, float[N] b) {
                    more = Less(i, three)
                    b = Loop(i, "", a) <
                        body = inner (int64[1] j, bool also, float[N] c) => (bool again, float[N] d) {
                            again = Identity(also)
                            first = Less(j, one)
                            d = If(first) <
                                then_branch = add () => (float[N] e) { e = Add(c, half) },
                                else_branch = mix () => (float[N] f) { scaled = Mul(a, w)  f = Sub(c, scaled) }
                            >
                        }
                    >
                }
            >
        }""",
        w=np.float32(0.5),
        one=i64(1),
        three=i64(3),
    )

    plan = assert_matches_reference(model, *({"trips": i64(n), "x": normal(rng, n + 1)} for n in (0, 1, 3, 9)))

    assert len(plan.partitions) == 1


def test_the_body_of_a_declined_loop_is_claimed(rng):
    model = parse(
        """g (int64 trips, float[2, 8] x) => (float[?, 8] y) {
            none = SequenceEmpty()
            last, list = Loop(trips, "", x, none) <
                body = step (int64 i, bool on, float[2, 8] h, seq(float[2, 8]) kept)
                    => (bool more, float[2, 8] next, seq(float[2, 8]) longer) {
                    more = Identity(on)
                    next = MatMul(h, w)
                    longer = SequenceInsert(kept, next)
                }
            >
            y = ConcatFromSequence<axis=0>(list)
        }""",
        w=normal(rng, 8, 8) / 3,
    )

    plan = assert_matches_reference(model, trips=i64(3), x=normal(rng, 2, 8), options={"fallback": True})

    assert "Loop" in [decline.op_type for decline in plan.declined]
    assert any("MatMul" in partition.op_types for partition in plan.partitions)


def test_a_loop_whose_steps_differ_in_shape_is_declined():
    model = parse(
        """g (int64 trips, float[N] x) => (float[?, ?] all) {
            last, all = Loop(trips, "", x) <
                body = step (int64 i, bool on, float[?] a) => (bool more, float[?] b, float[?] seen) {
                    more = Identity(on)
                    b = Concat<axis=0>(a, a)
                    seen = Identity(a)
                }
            >
        }"""
    )

    assert "may change between iterations" in declines(model)["Loop"]


def scan_model(input_axes=(0, 0), input_directions=(0, 0), output_axis=0, output_direction=0):
    return parse(
        f"""g (float[?, ?] start, float[?, ?, ?] a, float[?, ?, ?] b) => (float[?, ?] last, float[?, ?, ?] all) {{
            last, all = Scan(start, a, b) <
                num_scan_inputs = 2,
                scan_input_axes = {list(input_axes)}, scan_input_directions = {list(input_directions)},
                scan_output_axes = [{output_axis}], scan_output_directions = [{output_direction}],
                body = step (float[?, ?] state, float[?, ?] p, float[?, ?] q) => (float[?, ?] next, float[?, ?] seen) {{
                    decayed = Mul(state, p)
                    next = Add(decayed, q)
                    seen = Sub(next, start)
                }}
            >
        }}"""
    )


AXES, DIRECTIONS = st.integers(-3, 2), st.integers(0, 1)


@given(st.tuples(AXES, AXES), st.tuples(DIRECTIONS, DIRECTIONS), AXES, DIRECTIONS)
def test_scan_follows_its_axes_and_directions(input_axes, input_directions, output_axis, output_direction):
    rng = np.random.default_rng(0)

    def feed(steps, *shape):
        a, b = (np.moveaxis(normal(rng, steps, *shape), 0, axis) for axis in input_axes)
        return {"start": normal(rng, *shape), "a": a, "b": b}

    model = scan_model(input_axes, input_directions, output_axis, output_direction)

    assert_matches_reference(model, feed(4, 2, 3), feed(1, 1, 17))


def test_scan_refuses_sequences_of_different_lengths(rng):
    session = our_session(scan_model())
    feed = {"start": normal(rng, 2, 2), "a": normal(rng, 3, 2, 2), "b": normal(rng, 3, 2, 2)}

    with pytest.raises(Exception, match=r"Scan node 'last'.*lengths 3 and 4"):
        session.run(None, feed | {"b": normal(rng, 4, 2, 2)})
    assert_same(session.run(None, feed), cpu_session(scan_model()).run(None, feed))


@pytest.mark.parametrize("optimize", [False, True])
def test_local_functions_and_function_operators_run_whole(rng, optimize):
    model = parse(
        """g (float[N, 4] x, bool flag) => (float[N, 4] y, float[?, ?] cropped) {
            once = local.Block<gain=2.0>(x, flag)
            y = local.Block<gain=0.5>(once, flag)
            cropped = CenterCropPad(y, size)
        }
        <domain: "local", opset_import: ["" : 21, "local" : 1]>
        Block <gain> (a, flag) => (b) {
            k = Constant<value_float: float = @gain>()
            b = If(flag) <
                then_branch = scale () => (float[] c) { c = Mul(a, k) },
                else_branch = call () => (float[] d) { d = local.Square(a) }
            >
        }
        <domain: "local", opset_import: ["" : 21]>
        Square (a) => (b) { b = Mul(a, a) }""",
        size=i64([3, 2]),
    )
    model.opset_import.add(domain="local", version=1)
    feeds = {"x": normal(rng, 5, 4), "flag": YES}, {"x": normal(rng, 2, 4), "flag": NO}

    assert len(assert_matches_reference(model, *feeds, options={"optimize": optimize}).partitions) == 1
