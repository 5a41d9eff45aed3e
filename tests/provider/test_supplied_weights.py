"""Weights that come from the session's options, and not from the model's file."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortkiln
from helpers import assert_same, normal, parse, planned_session
from ortkiln.backends.gpu import discovery
from ortkiln.provider.registration import has_mlx
from provider.support import needs_ort, session_options

needs_vulkan = pytest.mark.skipif(not discovery.list_gpus("vulkan"), reason="there is no Vulkan device")
needs_mlx = pytest.mark.skipif(not has_mlx(), reason="MLX is not installed")
needs_captures = needs_ort(27, "a fused node does not get the outer values that its bodies read")
DRIVERS = ["local-task", pytest.param("vulkan", marks=needs_vulkan), pytest.param("mlx", marks=needs_mlx)]
DENSE = "g (float[N, 24] x) => (float[N, M] y) { y = MatMul(x, w) }"
BRANCHES = """g (float[N, 24] x, bool c) => (float[N, 16] y) {
    y = If(c) <then_branch = t () => (float[N, 16] a) { a = MatMul(x, w) },
               else_branch = e () => (float[N, 16] b) <float own = {2}> { h = MatMul(x, w)  b = Mul(h, own) }>
}"""


@pytest.fixture
def dense(rng):
    return parse(DENSE, w=normal(rng, 24, 16))


def supply(options, weights):
    values = {name: ort.OrtValue.ortvalue_from_numpy(np.asarray(weight)) for name, weight in weights.items()}
    for name, value in values.items():
        options.add_initializer(name, value)
    return values


def open_session(model, weights, options=None, providers=None):
    options = options or session_options()
    values = supply(options, weights)
    session = planned_session(model, options, providers)
    session.kept = values
    return session


def assert_answers_with(session, model, weights, *feeds):
    options = ort.SessionOptions()
    # Higher levels fuse some of the file's weights into nodes, and so lose the supplied ones.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    reference = open_session(model, weights, options, ["CPUExecutionProvider"])
    for feed in feeds:
        assert_same(session.run(None, feed), reference.run(None, feed))


def options_for(driver, **arguments):
    ortkiln.register("mlx" if driver == "mlx" else "iree")
    return session_options(driver, **arguments)


@pytest.mark.parametrize("driver", DRIVERS)
def test_supplied_matrices_scalars_and_indices_replace_external_ones(rng, tmp_path, driver):
    model = parse(
        """g (float[N, 24] x) => (float[N, ?] y) {
            h = MatMul(x, w)  s = Mul(h, scale)  b = Add(s, bias)  y = Gather<axis=1>(b, picked)
        }""",
        w=normal(rng, 24, 16),
        scale=np.float32(2),
        bias=normal(rng, 16),
        picked=np.int64([0, 1]),
    )
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=100)
    weights = {"w": normal(rng, 24, 16), "scale": np.float32(-3), "picked": np.int64([5, 2]), "absent": np.ones(1)}

    assert_answers_with(open_session(path, weights, options_for(driver)), path, weights, {"x": normal(rng, 3, 24)})


def test_a_supplied_shape_and_a_weight_of_another_size_change_the_output_s_shape(rng):
    model = parse(
        "g (float[N, 24] x) => (float[?, ?] y) { h = MatMul(x, w)  y = Reshape(h, shape) }",
        w=normal(rng, 24, 16),
        shape=np.int64([-1, 4]),
    )
    weights, x = {"w": normal(rng, 24, 10), "shape": np.int64([5, -1])}, normal(rng, 3, 24)

    assert_same(open_session(model, weights).run(None, {"x": x}), [(x @ weights["w"]).reshape(5, 6)])


@needs_captures
@pytest.mark.parametrize("driver", DRIVERS)
def test_bodies_read_supplied_weights_of_the_outer_graph_and_of_their_own(rng, driver):
    model, weights = parse(BRANCHES, w=normal(rng, 24, 16)), {"w": normal(rng, 24, 16), "own": np.float32(7)}
    feeds = [{"x": normal(rng, 3, 24), "c": np.array(c)} for c in (True, False)]

    assert_answers_with(open_session(model, weights, options_for(driver)), model, weights, *feeds)


@needs_ort(25, "the short form does not exist")
def test_the_short_form_takes_supplied_weights_and_writes_one_profile(rng, dense, tmp_path):
    ortkiln.register()
    options, weights = ort.SessionOptions(), {"w": normal(rng, 24, 16)}
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")

    session = open_session(dense, weights, options, ["IREE"])

    assert_answers_with(session, dense, weights, {"x": normal(rng, 3, 24)})
    session.end_profiling()
    assert len(list(tmp_path.glob("profile*"))) == 1


def test_a_cached_plan_serves_only_the_weights_that_it_was_made_with(rng, monkeypatch):
    monkeypatch.setattr("ortkiln.store.plan_cache._FEWEST_NODES", 0)
    model, x = parse("g (float[N] x) => (float[N] y) { y = Mul(x, scale) }", scale=np.float32(2)), normal(rng, 5)

    for weights in ({}, {"scale": np.float32(3)}, {}):
        assert_same(open_session(model, weights).run(None, {"x": x}), [x * weights.get("scale", 2)])


def test_external_initializers_serve_beside_supplied_weights(rng, tmp_path):
    model = parse(
        "g (float[N, 24] x) => (float[N, 16] y) { h = MatMul(x, w)  y = Add(h, bias) }",
        w=normal(rng, 24, 16),
        bias=normal(rng, 16),
    )
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    x, w, bias, options = normal(rng, 3, 24), normal(rng, 24, 16), normal(rng, 16), session_options()
    options.add_external_initializers(["w"], [value := ort.OrtValue.ortvalue_from_numpy(w)])

    assert_same(open_session(path, {"bias": bias}, options).run(None, {"x": x}), [x @ value.numpy() + bias])


@needs_vulkan
def test_a_supplied_default_of_an_input_keeps_its_readers_off_a_gpu(rng):
    model = parse("g (float[N, 24] x, float[24, 16] w) => (float[N, 16] y) { y = MatMul(x, w) }", w=normal(rng, 24, 16))
    weights = {"w": normal(rng, 24, 16)}

    session = open_session(model, weights, session_options("vulkan", fallback=True))

    assert "add_initializer" in session.plan.declined[0].reason
    assert_answers_with(session, model, weights, {"x": normal(rng, 3, 24)})


@pytest.mark.parametrize("inputs", ["float[N, 24] x", "float[N, 24] x, float[24, 16] w"])
def test_a_supplied_weight_of_another_type_is_an_error(rng, inputs):
    model = parse(f"g ({inputs}) => (float[N, 16] y) {{ y = MatMul(x, w) }}", w=normal(rng, 24, 16))

    with pytest.raises(Exception, match=r"(?i)type mismatch|model's type|fallback to CPU EP has been explicitly"):
        open_session(model, {"w": np.ones((24, 16), np.float16)}).run(None, {"x": normal(rng, 3, 24)})


def test_a_compiled_model_takes_supplied_weights(rng, dense, tmp_path):
    ortkiln.compile(dense, path := tmp_path / "c.onnx")
    weights = {"w": normal(rng, 24, 16)}

    assert_answers_with(open_session(path, weights), dense, weights, {"x": normal(rng, 3, 24)})


def test_a_compiled_model_keeps_its_code_if_the_supplied_weights_are_its_own(rng, dense, tmp_path, monkeypatch):
    ortkiln.compile(dense, path := tmp_path / "c.onnx")
    monkeypatch.delattr("ortkiln.provider.substitution.compile_partition")
    weights = {"w": onnx.numpy_helper.to_array(dense.graph.initializer[0]).copy()}

    assert_answers_with(open_session(path, weights), dense, weights, {"x": normal(rng, 3, 24)})


@needs_captures
def test_a_model_compiled_with_supplied_weights_stores_its_own_and_takes_others(rng, tmp_path):
    model, path, weights = parse(BRANCHES, w=normal(rng, 24, 16)), tmp_path / "c.onnx", {"w": normal(rng, 24, 16)}
    feed = {"x": normal(rng, 3, 24), "c": np.array(False)}
    options = session_options(entries={"ep.context_enable": "1", "ep.context_file_path": str(path)})

    assert_answers_with(open_session(model, weights, options), model, weights, feed)
    for given in ({}, weights):
        assert_answers_with(open_session(path, given), model, given, feed)
