import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import assert_matches_reference, normal, parse
from ortkiln.graph.source import SourceGraph, SourceNode
from ortkiln.planner.partitioning import group_nodes

# RandomUniformLike stays on the CPU provider. With equal limits its result is known.
ONES = "RandomUniformLike<low=1.0, high=1.0>"


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sets(st.integers(0, 20), max_size=3), st.sampled_from("ocf")), max_size=20))
def test_partitions_can_run_in_some_order(specification):
    nodes = [
        SourceNode(at, "", "", "Op", 1, tuple(str(source % at) for source in sources if at), (str(at),))
        for at, (sources, _) in enumerate(specification)
    ]
    claimed = {at for at, (_, kind) in enumerate(specification) if kind != "o"}
    free = {at for at, (_, kind) in enumerate(specification) if kind == "f"}

    groups = group_nodes(SourceGraph(tuple(nodes), (), (), {}, {}, {}), claimed, free)

    assert sorted(node.id for group in groups for node in group) == sorted(claimed)
    waiting, done = groups + [[node] for node in nodes if node.id not in claimed], set()
    while waiting:
        ready = next(g for g in waiting if {n for node in g for n in node.inputs} <= done | {str(n.id) for n in g})
        waiting.remove(ready)
        done |= {str(node.id) for node in ready}


def test_a_declined_node_splits_the_graph_and_shapes_stay_symbolic(rng):
    model = parse(
        f"""g (float[M, 8] x) => (float[M, 2, 4] y) {{
            rows = Shape<end=1>(x)  split = Concat<axis=0>(rows, heads)
            a = MatMul(x, w)  ones = {ONES}(a)  b = Add(a, ones)  c = MatMul(b, w)  y = Reshape(c, split)
        }}""",
        w=normal(rng, 8, 8),
        heads=[2, 4],
    )

    plan = assert_matches_reference(model, x=normal(rng, 3, 8), options={"fallback": True})

    assert [sorted(p.op_types) for p in plan.partitions] == [
        ["MatMul"],
        ["Add", "Concat", "MatMul", "Reshape", "Shape"],
    ]
    assert [decline.op_type for decline in plan.declined] == ["RandomUniformLike"]


def test_a_small_island_is_handed_back(rng):
    model = parse(f"g (float[4] x) => (float[4] y) {{ ones = {ONES}(x)  y = Add(x, ones) }}")

    plan = assert_matches_reference(model, x=normal(rng, 4), options={"fallback": True})

    assert not plan.partitions
    assert "too small" in plan.declined[-1].reason


@pytest.mark.parametrize(
    ("size", "operator", "count", "is_taken"),
    [(16384, "Erf", 1, True), (4, "Erf", 20, True), (4, "Erf", 2, False), (16384, "Flatten<axis = 0>", 1, False)],
)
@pytest.mark.skipif(sys.platform == "win32", reason="a partition is entered through Python there")
def test_the_executor_takes_an_island_that_saves_some_microseconds(rng, size, operator, count, is_taken):
    chain = "  ".join(f"t{at + 1} = {operator}(t{at})" for at in range(count))
    model = parse(f"g (float[1, 1, {size}] x) => (float[] t{count}) {{ t0 = {ONES}(x)  {chain} }}")

    plan = assert_matches_reference(model, x=normal(rng, 1, 1, size), options={"fallback": True})

    assert bool(plan.partitions) == is_taken


def test_a_model_s_own_text_stays_text():
    model = parse("g (float[N] a, float[N] b) => (float[N] y) { y = Sub(a, b) }")
    names = ['x"} %0 {0}\n', 'x"} %0 {0}\t']
    model.graph.node[0].name = '{}\\"é'
    for position, name in enumerate(names):
        model.graph.input[position].name = model.graph.node[0].input[position] = name
        model.graph.input[position].type.tensor_type.shape.dim[0].dim_param = "exit()#" + name

    assert_matches_reference(model, dict(zip(names, np.float32([[1, 2], [5, 3]]), strict=True)))


@pytest.mark.parametrize(
    ("rows", "fallback", "is_taken"), [(64, True, False), ("N", True, False), (1, True, True), (64, False, True)]
)
def test_a_large_float64_product_is_left_to_the_cpu_provider(rng, rows, fallback, is_taken):
    text = f"g (double[{rows}, 512] x) => (double[{rows}, 512] y) {{ y = MatMul(x, w) }}"
    model, x = parse(text, w=normal(rng, 512, 512, dtype="f8")), normal(rng, 1 if rows == 1 else 64, 512, dtype="f8")

    plan = assert_matches_reference(model, x=x, options={"fallback": fallback})

    assert bool(plan.partitions) == is_taken
    assert is_taken or "faster" in plan.declined[0].reason
