"""Bodies that read an outer graph's weights from external data."""

import numpy as np
import onnx
import pytest

import ortkiln
from helpers import assert_same, normal, parse
from ortkiln.backends.gpu import discovery
from provider.support import create, needs_ort, run_on_cpu

pytestmark = needs_ort(27, "a fused node does not get the outer values that its bodies read")
needs_vulkan = pytest.mark.skipif(not discovery.list_gpus("vulkan"), reason="there is no Vulkan device")
NESTED = """g (float[N, 24] x, bool c, bool d) => (float[N, 24] y) {
    y = If(c) <
        then_branch = t () => (float[N, 24] a) { a = MatMul(x, w) },
        else_branch = e () => (float[N, 24] b) {
            b = If(d) <then_branch = tt () => (float[N, 24] p) { h = MatMul(x, w)  p = MatMul(h, v) },
                       else_branch = ee () => (float[N, 24] q) { q = MatMul(x, v) }>
        }>
}"""


@pytest.fixture
def saved(rng, tmp_path):
    """The path of a model with its weights beside it, and a function that checks a session of it."""
    weights = {"w": normal(rng, 24, 24) / 5, "v": normal(rng, 24, 24) / 5}
    onnx.save(parse(NESTED, **weights), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")

    def check(session):
        for c, d in [(True, True), (False, True), (False, False)]:
            feed = {"x": normal(rng, 3, 24), "c": np.array(c), "d": np.array(d)}
            assert_same(session.run(None, feed), run_on_cpu(parse(NESTED, **weights), feed))

    return tmp_path / "m.onnx", check


@pytest.mark.parametrize("driver", ["local-task", pytest.param("vulkan", marks=needs_vulkan)])
def test_nested_bodies_run_as_one_partition(saved, driver, capfd):
    path, check = saved

    check(session := create(path, driver=driver))

    assert [partition.op_types for partition in session.plan.partitions] == [("If",)]
    assert "ortkiln" not in capfd.readouterr().err


def test_the_weights_may_lie_in_the_folder_that_the_session_names(saved, tmp_path):
    (path, check), folder = saved, tmp_path / "weights"
    folder.mkdir()
    (tmp_path / "m.data").rename(folder / "m.data")
    entries = {"session.model_external_initializers_file_folder_path": str(folder)}

    check(create(path.read_bytes(), entries=entries))


def test_a_weight_that_cannot_be_mapped_comes_from_the_outer_graph(saved, provider_module, monkeypatch):
    monkeypatch.setattr("ortkiln.provider.reader.map_external", lambda *_: None)
    path, check = saved

    check(create(path))


def test_explain_counts_every_node_of_a_graph_that_cannot_be_read(saved, provider_module, monkeypatch):
    monkeypatch.setattr(provider_module, "read_offer", lambda _: 1 / 0)

    plan = ortkiln.explain(saved[0])

    assert (plan.share, sorted(node.op_type for node in plan.declined)) == (0, ["If"] * 2 + ["MatMul"] * 4)
    assert all("ZeroDivisionError" in node.reason for node in plan.declined)


def test_explain_counts_the_nodes_of_a_graph_that_is_never_offered(saved, provider_module, monkeypatch):
    monkeypatch.setattr(provider_module.Provider, "claim", lambda *_: None)

    assert ortkiln.explain(saved[0]).share == 0
