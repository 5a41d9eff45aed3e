"""Graphs deeper than Python's stack, and with more partitions than pay."""

import pytest

from helpers import assert_matches_reference, declines, normal, our_session, parse
from limits import long_models
from limits.long_models import EYE, ONES
from ortkiln.graph.core import MAX_RANK
from ortkiln.planner import worth

WITH_FALLBACK = {"fallback": True}


@pytest.mark.parametrize(
    ("form", "count"),
    [("chain", 1200), ("fan", 600), ("layers", 900), ("shape_arithmetic", 600), ("views", 1200), ("constants", 1200)],
)
def test_a_long_graph_is_one_partition(form, count, rng):
    plan = assert_matches_reference(getattr(long_models, form)(count), x=normal(rng, 5, 8), tolerance=(1e-3, 1e-4))

    assert len(plan.partitions) == 1


@pytest.mark.parametrize("form", ["fan", "branches"])
def test_tensors_outlive_the_host_program_s_basic_blocks(form, monkeypatch, rng, iree_runtime):
    monkeypatch.setattr("ortkiln.backends.iree.host._STEPS_PER_BLOCK", 2)
    model = getattr(long_models, form)(12)

    assert_matches_reference(model, x=normal(rng, 5, 8), options=WITH_FALLBACK | {"cache": 0})


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(worth, "MOST_PARTITIONS", 5)
    monkeypatch.setattr(worth, "MOST_PROGRAMS", 2)


@pytest.mark.parametrize(("form", "kept"), [("alternating", 5), ("alternating_unlike", 2)])
def test_partitions_past_the_limits_stay_on_the_cpu_provider(low_limits, form, kept, rng):
    plan = assert_matches_reference(getattr(long_models, form)(40), x=normal(rng, 5, 8), options=WITH_FALLBACK)

    assert len(plan.partitions) == kept
    assert {decline.reason for decline in plan.declined if decline.op_type == "MatMul"} == {worth.TOO_MANY}


def test_the_partitions_with_the_most_work_are_kept(monkeypatch, rng):
    monkeypatch.setattr(worth, "MOST_PARTITIONS", 1)
    model = parse(
        f"g (float[n, 8] x) => (float[n, 64] y) {{ p = MatMul(x, w)  r = {ONES}(p)  y = MatMul(r, wide) }}",
        w=EYE,
        wide=normal(rng, 8, 64),
    )

    assert [partition.nodes for partition in our_session(model, fallback=True).plan.partitions] == [("y",)]


def test_a_program_with_too_many_kernels_is_declined_before_any_is_generated(monkeypatch):
    monkeypatch.setattr("ortkiln.backends.codegen.library.MOST_KERNELS", 3)
    monkeypatch.delattr("ortkiln.backends.codegen.library.Library.calls")

    assert "4 distinct kernels; the limit is 3" in declines(long_models.unlike_layers(8))["MatMul"]


def test_a_rank_past_the_limit_is_declined():
    shape = ", ".join("1" * (MAX_RANK + 1))

    assert "rank" in declines(parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}"))["Neg"]


@pytest.mark.usefixtures("iree_runtime")
def test_a_product_with_many_residuals_stays_within_the_buffers_of_a_kernel(rng):
    names = [f"r{at}" for at in range(40)]
    inputs = ", ".join(f"float[3, 8] {name}" for name in ["x", *names])
    model = parse(
        f"g ({inputs}) => (float[3, 8] y) {{ p = MatMul(x, w)  y = Sum(p, {', '.join(names)}) }}", w=normal(rng, 8, 8)
    )

    assert_matches_reference(model, {name: normal(rng, 3, 8) for name in ["x", *names]})
