import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from compiled_models import attributes, compile_to_bytes, compile_to_file, embedded_archive, load, session_options
from helpers import assert_same, cpu_session, normal, parse
from provider.support import needs_ort

W = np.arange(64 * 300, dtype=np.float32).reshape(64, 300) % 7 - 3
DENSE = parse("g (float[N, 64] x) => (float[N, 300] y) { p = MatMul(x, w)  y = Relu(p) }", w=W)
ADD = parse("g (float[N] a, float[M] b) => (float[?] y) { y = Add(a, b) }")


def mixed(text, **weights):
    """No rule takes an operator of ai.onnx.ml, so Binarizer stays on the CPU provider."""
    model = parse(text, **weights)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    return model


def assert_runs_as(session, model, *feeds):
    for feed in feeds:
        assert_same(session.run(None, feed), cpu_session(model).run(None, feed))


def assert_runs_dense(session, rng):
    assert_runs_as(session, DENSE, *({"x": normal(rng, rows, 64)} for rows in (0, 1, 9)))


def op_types(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("embed", [False, True])
@pytest.mark.parametrize("way", ["ModelCompiler", "ep.context_enable"])
def test_a_compiled_model_moves_and_loads_without_the_compiler(rng, tmp_path, remove_compiler, capfd, way, embed):
    (made := tmp_path / "made").mkdir()
    onnx.save(DENSE, source := made / "dense ü.onnx")
    if way == "ModelCompiler":
        compile_to_file(source, made / "dense ü_ctx.onnx", embed=embed)
    else:
        assert_runs_dense(load(source, {"ep.context_enable": 1, "ep.context_embed_mode": int(embed)}), rng)
    source.unlink()
    moved = made.rename(tmp_path / "moved")
    remove_compiler()

    assert_runs_dense(load(moved / "dense ü_ctx.onnx"), rng)
    assert len(list(moved.iterdir())) == (1 if embed else 2)
    assert W.nbytes < sum(file.stat().st_size for file in moved.iterdir()) < 1.5 * W.nbytes
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("embed", [False, True])
def test_from_bytes_to_bytes_there_is_no_side_file(rng, tmp_path, monkeypatch, embed):
    monkeypatch.chdir(tmp_path)

    data = ort.ModelCompiler(session_options(), DENSE.SerializeToString(), embed).compile_to_bytes()

    assert_runs_dense(load(data), rng)
    assert not list(tmp_path.iterdir())


def test_a_model_in_bytes_finds_its_side_file_through_a_session_entry(rng, tmp_path):
    load(DENSE, {"ep.context_enable": 1, "ep.context_file_path": (path := tmp_path / "out.onnx")})

    assert_runs_dense(load(path.read_bytes(), {"ep.context_file_path": path}), rng)
    with pytest.raises(Exception, match=r"set the session entry 'ep\.context_file_path'"):
        load(path.read_bytes())


@pytest.mark.parametrize("embed", [False, True])
def test_partitions_share_weights_across_cpu_nodes_and_keep_their_types(rng, tmp_path, remove_compiler, embed):
    model = mixed(
        """g (float[N, 64] x) => (float[N, 300] y) {
            p = MatMul(x, w)  b = ai.onnx.ml.Binarizer(p)  s = Slice(b, start, end, axis)  y = MatMul(s, w) }""",
        w=W,
        start=[0],
        end=[64],
        axis=[1],
    )
    path = compile_to_file(model, tmp_path / "out.onnx", embed=embed, fallback=True)
    remove_compiler()

    written = onnx.load(path)
    assert sorted(op_types(written)) == ["Binarizer", "EPContext", "EPContext"]
    declared = {value.name: value.type for value in written.graph.value_info}
    assert declared["p"] == onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, ["N", 300])
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 2 * W.nbytes
    assert_runs_as(session := load(path, fallback=True), model, {"x": normal(rng, 5, 64).round()})
    assert (len(session.plan.partitions), len(session.plan.declined)) == (2, 1)


@needs_ort(27, "a node whose body reads outer values is declined")
def test_control_flow_is_stored_whole(rng, remove_compiler):
    model = parse(
        """g (int64 n, float[N] x) => (float[N] y) {
            y = Loop(n, , x) <body = b (int64 i, bool c, float[N] v) => (bool d, float[N] u) {
                d = Identity(c)  t = Mul(v, x)  u = Add(t, k) }> }""",
        k=np.float32(0.5),
    )
    data = compile_to_bytes(model)
    feeds = [{"n": np.array(n), "x": normal(rng, 5)} for n in (0, 3)]

    assert op_types(onnx.load_from_string(data)) == ["EPContext"]
    assert_runs_as(load(data, load_compiled=0), model, *feeds)
    remove_compiler()
    assert_runs_as(load(data), model, *feeds)


def test_a_body_that_was_left_out_is_not_compiled_at_load(rng, remove_compiler, capfd):
    model = mixed(
        """g (bool c, float[N, 64] x) => (float[N, 300] y) { m = MatMul(x, w)  p = Neg(m)
            y = If(c) <then_branch = t () => (float[N, 300] a) { q = MatMul(x, w)  a = Add(q, p) },
                       else_branch = e () => (float[N, 300] b) { b = ai.onnx.ml.Binarizer(p) }> }""",
        w=W,
    )
    data = compile_to_bytes(model, fallback=True)
    remove_compiler()

    session = load(data, fallback=True)

    assert_runs_as(session, model, *({"c": np.array(c), "x": normal(rng, 2, 64).round()} for c in (True, False)))
    assert {decline.reason for decline in session.plan.declined} == {"it was left out when the model was compiled"}
    assert "could not compile" not in capfd.readouterr().err


def test_a_function_that_is_expanded_late_does_not_lose_the_partitions(rng, monkeypatch):
    from ortkiln.operators import tracer

    def find_rule(node, find=tracer.find_rule):
        tracer.require(node.op_type != "HardSwish", "a test declines it")
        return find(node)

    monkeypatch.setattr(tracer, "find_rule", find_rule)
    model = parse("g (float[N, 64] x) => (float[N, 300] y) { p = MatMul(x, w)  y = HardSwish(p) }", w=W)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 400  # enough work to claim the expansion

    session = load(compile_to_bytes(model, fallback=True), fallback=True)

    assert_runs_as(session, model, {"x": normal(rng, 400, 64).round()})
    assert [partition.op_types for partition in session.plan.partitions] == [("MatMul",)]


def test_a_type_that_epcontext_lacks_keeps_its_node_outside(rng):
    model = parse("g (float[N, 64] x) => (float8e5m2[N, 300] y) { p = MatMul(x, w)  y = Cast<to = 19>(p) }", w=W)

    assert op_types(onnx.load_from_string(compile_to_bytes(model, fallback=True))) == ["EPContext", "Cast"]


def test_errors_of_a_run_still_name_the_node(remove_compiler):
    model = parse(
        "g (float[N] x, int64[K] i) => (float[K] y) { [pick] g = Gather(x, i)  [fit] y = Reshape(g, s) }", s=[2]
    )
    data = compile_to_bytes(model)
    remove_compiler()
    session, x = load(data), np.float32([1, 2, 3])

    assert session.run(None, {"x": x, "i": np.array([2, 0])})[0].tolist() == [3, 1]
    with pytest.raises(Exception, match="Gather node 'pick'"):
        session.run(None, {"x": x, "i": np.array([3, 0])})
    with pytest.raises(Exception, match=r"Reshape node 'fit'.*3"):
        session.run(None, {"x": x, "i": np.array([0, 1, 2])})


def test_a_broken_assumption_compiles_a_general_program_or_runs_on_the_cpu(remove_compiler, capfd):
    data, feed = compile_to_bytes(ADD), {"a": np.float32([1, 2, 3]), "b": np.float32([10])}

    assert_runs_as(load(data), ADD, feed)
    assert capfd.readouterr().err == ""
    remove_compiler()
    assert_runs_as(load(data, fallback=True), ADD, feed)
    assert "iree-base-compiler is not installed); the CPU provider runs it" in capfd.readouterr().err
    with pytest.raises(Exception, match="fallback to the CPU provider is disabled"):
        load(data).run(None, feed)


def test_variants_are_stored_and_the_weights_once(rng, remove_compiler):
    data = compile_to_bytes(DENSE, dim_specs="N(1,1)")
    remove_compiler()

    assert_runs_dense(session := load(data), rng)
    assert session.plan.partitions[0].variants == 2
    assert [len(buffer) for buffer in embedded_archive(data).buffers].count(W.nbytes) == 1
    assert len(data) < 2 * W.nbytes


def test_a_compiled_model_can_be_compiled_again_for_another_target(rng, tmp_path):
    foreign = compile_to_file(DENSE, tmp_path / "first" / "out.onnx", target_cpu="riscv64", dim_specs="N(1,1)")

    data = compile_to_bytes(foreign)
    shutil.rmtree(foreign.parent)

    [node] = onnx.load_from_string(data).graph.node
    assert b"riscv64" not in attributes(node)["hardware_architecture"].s
    assert_runs_dense(session := load(data), rng)
    assert session.plan.partitions[0].variants == 2


def test_onnx_runtime_can_ask_whether_a_model_fits():
    from onnxruntime.capi import _pybind_state as api

    def verdict(**options):
        text = onnx.load_from_string(compile_to_bytes(ADD, **options)).metadata_props
        devices = [d for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == "local-task"]
        [info] = [entry.value for entry in text if entry.key == "ep_compatibility_info.IREE"]
        return api.get_model_compatibility_for_ep_devices(devices, info).name

    assert verdict() == "EP_SUPPORTED_OPTIMAL"
    assert verdict(target_cpu="riscv64") == "EP_SUPPORTED_PREFER_RECOMPILATION"


def test_a_weight_that_onnx_runtime_has_copied_is_stored_once(rng):
    text = "g (float[N, 64] x) => (float[N, 300] y) { p = MatMul(x, w)  q = MatMul(x, tied)  y = Max(p, q) }"
    data = compile_to_bytes(model := parse(text, w=W, tied=W.copy()))

    assert len(data) < 1.5 * W.nbytes
    assert_runs_as(load(data), model, {"x": normal(rng, 2, 64).round()})
