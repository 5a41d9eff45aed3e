"""What a model can do, its compiled model can."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortkiln
from compiled_models import compile_to_file, load
from helpers import assert_same, cpu_session, normal, parse

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def dense(rng):
    return parse("g (float[N, 64] x) => (float[N, 300] y) { y = MatMul(x, w) }", w=normal(rng, 64, 300))


@pytest.mark.parametrize("side_file", [False, True])
def test_a_lora_adapter_sets_the_inputs_that_have_defaults(rng, tmp_path, side_file):
    model = parse(
        """g (float[N, 64] x, float[64, R] a, float[R, 300] b) => (float[N, 300] y) {
            p = MatMul(x, w)  low = MatMul(x, a)  q = MatMul(low, b)  y = Add(p, q) }""",
        w=normal(rng, 64, 300),
        a=np.zeros((64, 0), "f4"),
        b=np.zeros((0, 300), "f4"),
    )
    feed, parameters = {"x": normal(rng, 3, 64)}, {"a": normal(rng, 64, 4), "b": normal(rng, 4, 300)}
    file = ort.AdapterFormat()
    file.set_parameters({name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in parameters.items()})
    file.export_adapter(str(tmp_path / "lora.onnx_adapter"))
    (adapter := ort.LoraAdapter()).Load(str(tmp_path / "lora.onnx_adapter"))
    (adapted := ort.RunOptions()).add_active_adapter(adapter)

    session = load(ortkiln.compile(model, tmp_path / "out.onnx", side_file=side_file).output)

    assert [value.name for value in session.get_inputs()] == ["x"]
    assert_same(session.run(None, feed, adapted), cpu_session(model).run(None, feed | parameters))
    assert_same(session.run(None, feed), cpu_session(model).run(None, feed))


def test_defaults_of_cpu_nodes_and_bodies_and_unread_ones_can_be_overridden(rng, tmp_path):
    model = parse(
        """g (float[N, 64] x, bool c, float[K] k, float[64] inner, float[2] unread)
            => (float[N, 300] p, int64[1] count, float[] y) {
            p = MatMul(x, w)  flags = ai.onnx.ml.Binarizer(k)  count = Shape(flags)
            y = If(c) <then_branch = t () => (float[64] a) { a = Neg(inner) },
                       else_branch = e () => (float[N, 300] b) { b = Relu(p) }> }""",
        w=normal(rng, 64, 300),
        k=normal(rng, 3),
        inner=normal(rng, 64),
        unread=normal(rng, 2),
    )
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    feed = {"x": normal(rng, 2, 64), "c": np.array(True)}

    session = load(ortkiln.compile(model, tmp_path / "out.onnx").output, fallback=True)

    assert session.plan.partitions
    for overrides in ({}, {"k": normal(rng, 7), "inner": normal(rng, 64), "unread": normal(rng, 2)}):
        assert_same(session.run(None, feed | overrides), cpu_session(model).run(None, feed | overrides))


@pytest.mark.parametrize("place", ["main graph", "body", "body, as numbers", "Constant node"])
def test_a_body_on_the_cpu_provider_may_hold_and_fold_large_weights(rng, tmp_path, place):
    model = parse(
        """g (float[N, 64] x, bool c) => (float[] y) { h = MatMul(x, w)
            y = If(c) <then_branch = t () => (float[1, N, 64] a) { u = Unsqueeze(v, axis)  a = MatMul(h, u) },
                       else_branch = e () => (float[N, 64] b) { b = Relu(h) }> }""",
        w=np.eye(64, dtype="f4"),
        axis=[0],
    )
    v, body = normal(rng, 64, 64), model.graph.node[1].attribute[0].g
    tensor = onnx.helper.make_tensor("v", 1, v.shape, v) if "numbers" in place else onnx.numpy_helper.from_array(v, "v")
    if place == "Constant node":
        body.node.insert(0, onnx.helper.make_node("Constant", [], ["v"], value=tensor))
    else:
        (model.graph if place == "main graph" else body).initializer.append(tensor)

    report = ortkiln.compile(model, tmp_path / "out.onnx")

    assert list(tmp_path.iterdir()) == [report.output]
    session = load(report.output, fallback=True)
    for c in (True, False):
        feed = {"x": normal(rng, 2, 64), "c": np.array(c)}
        assert_same(session.run(None, feed), cpu_session(model).run(None, feed))


@pytest.mark.parametrize("names_path", [False, True])
def test_a_model_that_was_compiled_with_a_weights_folder_loads_with_it(rng, tmp_path, names_path):
    model, feed, path = dense(rng), {"x": normal(rng, 2, 64)}, tmp_path / "out.onnx"
    expected = cpu_session(model).run(None, feed)
    (weights := tmp_path / "weights").mkdir()
    onnx.save(model, weights / "source.onnx", save_as_external_data=True)
    source, before = (weights / "source.onnx").rename(tmp_path / "source.onnx"), set(weights.iterdir())
    load(source, {"ep.context_enable": 1, "ep.context_file_path": path, WEIGHTS_FOLDER: weights})

    session = load(path, {WEIGHTS_FOLDER: weights} | ({"ep.context_file_path": path} if names_path else {}))

    assert_same(session.run(None, feed), expected)
    assert set(weights.iterdir()) == before


def test_with_a_weights_folder_a_side_file_is_found_there_or_by_the_named_path(rng, tmp_path):
    model, feed = dense(rng), {"x": normal(rng, 2, 64)}
    path, expected = compile_to_file(model, tmp_path / "out.onnx"), cpu_session(model).run(None, feed)
    (weights := tmp_path / "weights").mkdir()

    assert_same(load(path, {WEIGHTS_FOLDER: weights, "ep.context_file_path": path}).run(None, feed), expected)
    try:
        assert_same(load(path, {WEIGHTS_FOLDER: weights}).run(None, feed), expected)
    except ort.capi.onnxruntime_pybind11_state.Fail as error:  # Only some releases hide the model's own path.
        assert "set the session entry 'ep.context_file_path'" in str(error)
        [side_file] = tmp_path.glob("*.bin")
        side_file.rename(weights / side_file.name)
        assert_same(load(path, {WEIGHTS_FOLDER: weights}).run(None, feed), expected)
