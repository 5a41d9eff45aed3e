import numpy as np
import pytest

from provider.support import DECLINED, SUPPORTED, SUPPORTED_RESULT, X, create, needs_ort, parse, run_on_cpu

BRANCHES = """g (float[N] x, bool c) => (float[N] y) {{
    y = If(c) <
        then_branch = yes () => (float[N] u) {{ p = Add(x, w)  u = Relu(p) }},
        else_branch = no () => (float[N] v) {{ v = {operator}(x) }}
    >
}}"""


def warnings(capfd):
    return [line for line in capfd.readouterr().err.splitlines() if "ortkiln" in line]


def test_a_wholly_claimed_model_gives_no_warning(capfd):
    create(SUPPORTED, fallback=True).run(None, {"x": X})

    assert warnings(capfd) == []


def test_one_warning_counts_the_declined_nodes(capfd):
    session = create(DECLINED, fallback=True)
    plan = session.plan
    for _ in range(2):
        session.run(None, {"x": X})

    [warning] = warnings(capfd)
    assert "2 of 2 nodes" in warning and plan.declined[0].reason in warning and "ortkiln explain" in warning


def test_partitions_exchange_tensors_with_the_cpu_provider(capfd):
    rng = np.random.default_rng(0)
    text = """g (float[N, 512] x) => (float[N, 512] y, float[N, 512] p) {
        p = MatMul(x, w)  b = ai.onnx.ml.Binarizer(p)  q = MatMul(b, w)  y = Sub(q, x)
    }"""
    model = parse(text, w=rng.integers(-2, 3, (512, 512)).astype(np.float32))
    feeds = {"x": rng.integers(-2, 3, (3, 512)).astype(np.float32)}

    session = create(model, fallback=True)
    plan = session.plan

    assert len(warnings(capfd)) == 1
    assert (len(plan.partitions), [decline.op_type for decline in plan.declined]) == (2, ["Binarizer"])
    np.testing.assert_array_equal(session.run(None, feeds), run_on_cpu(model, feeds))


def test_a_feed_overrides_an_initializer():
    session = create(parse("g (float[4] x, float[4] w) => (float[4] y) { y = Sub(x, w) }", w=X))

    assert session.run(None, {"x": X})[0].tolist() == [0, 0, 0, 0]
    assert session.run(None, {"x": X, "w": -X})[0].tolist() == (2 * X).tolist()


@needs_ort(27, "a fused node lacks the outer values of its bodies")
@pytest.mark.parametrize("condition", [True, False])
def test_branches_run_without_fallback(condition):
    model = parse(BRANCHES.format(operator="Neg"), w=X)
    feeds = {"x": X, "c": np.array(condition)}

    session = create(model)
    plan = session.plan

    assert ([partition.op_types for partition in plan.partitions], plan.declined) == ([("If",)], [])
    np.testing.assert_array_equal(session.run(None, feeds), run_on_cpu(model, feeds))


@pytest.mark.parametrize("condition", [True, False])
def test_nodes_inside_a_declined_branch_are_counted_once(condition):
    model = parse(BRANCHES.format(operator="ai.onnx.ml.Binarizer"), w=X)
    feeds = {"x": X, "c": np.array(condition)}

    session = create(model, fallback=True)
    plan = session.plan

    claimed = [op_type for partition in plan.partitions for op_type in partition.op_types]
    assert sorted(claimed + [decline.op_type for decline in plan.declined]) == ["Add", "Binarizer", "If", "Relu"]
    np.testing.assert_array_equal(session.run(None, feeds), run_on_cpu(model, feeds))


def test_local_functions_are_planned_once_after_inlining(offers):
    text = """g (float[N] x) => (float[N] y) { y = local.twice(x) }
        <domain: "local", opset_import: ["": 21]> twice (a) => (b) { s = Softmax(a)  b = Add(s, s) }"""

    create(text, fallback=True)

    assert [[node.op_type for node in offer.graph.nodes] for offer in offers] == [["Softmax", "Add"]]


def test_a_later_round_offers_only_the_inlined_nodes(offers):
    # The CPU provider has no kernel for HardSwish, so ONNX Runtime inlines it and partitions again.
    plan = create("g (float[N] x) => (float[N] y) { a = Neg(x)  y = HardSwish(a) }", fallback=True).plan

    last = offers[-1]
    assert [node.op_type for node in last.graph.nodes if node.id in last.taken] == ["Neg"]
    assert [decline.op_type for decline in plan.declined] == ["Neg", "HardSigmoid", "Mul"]


def test_a_bug_in_the_planner_leaves_the_model_on_the_cpu(provider_module, monkeypatch, capfd):
    monkeypatch.setattr(provider_module, "find_plan", lambda *_: 1 / 0)

    session = create(SUPPORTED, fallback=True)

    assert "ZeroDivisionError" in capfd.readouterr().err
    assert session.run(None, {"x": X})[0].tolist() == SUPPORTED_RESULT
