"""Stored code that cannot serve is replaced from the source graph."""

import numpy as np
import onnxruntime as ort
import pytest

from compiled_models import compile_to_bytes, load, only_variant, rewrite_archive
from helpers import assert_same, cpu_session, normal, parse
from ortkiln import ArtifactError, Session, targets
from ortkiln.operators import tracer

MODEL = parse("g (float[N] x) => (float[N] y) { a = Mul(x, w)  y = Relu(a) }", w=np.float32([2]))


@pytest.fixture(scope="module")
def compiled():
    return compile_to_bytes(MODEL)


def assert_works(session):
    assert session.run(None, {"x": np.float32([-1, 3])})[0].tolist() == [0, 6]


def another_convention(content, buffers):
    content["code"] = {"version": 0, "anything": "else"}


def break_the_module(content, buffers):
    buffers[only_variant(content)["module"]] = bytes(1000)


def made_for(**identity):
    return lambda content, buffers: content["code"]["targets"][0].update(identity)


STALE = {
    "its code is of version 0": another_convention,
    "it was made for IREE 3.0.0, and this is the executor": made_for(runtime="IREE 3.0.0"),
    "it was made for x86-64-v9, and the target here is": made_for(target="x86-64-v9"),
    "it was made for the back end iree-hip, and this session uses iree-cpu": made_for(backend="iree-hip"),
    "its code does not load": break_the_module,
    "its code cannot be read": lambda content, buffers: only_variant(content).pop("guard"),
}


@pytest.mark.parametrize("reason", STALE)
def test_stale_code_is_replaced_or_left_to_the_cpu_provider(compiled, remove_compiler, capfd, reason):
    stale = rewrite_archive(compiled, STALE[reason])

    assert_works(load(stale))
    assert f"again, because {reason}" in capfd.readouterr().err
    remove_compiler()
    with pytest.raises(Exception, match=f"(?s){reason}.*iree-base-compiler is not installed.*disabled"):
        load(stale)
    capfd.readouterr()
    assert_works(load(stale, fallback=True))
    [warning] = [line for line in capfd.readouterr().err.splitlines() if "ortkiln" in line]
    assert f"on the CPU provider, because {reason}" in warning


@pytest.mark.parametrize("flush", ["0", "1"])
def test_the_nested_session_treats_subnormals_as_the_outer_one(compiled, remove_compiler, monkeypatch, flush):
    """ONNX Runtime flushes only on a session's own workers, whose share of a run varies, so answers cannot tell."""
    entry, create, nested = "session.set_denormal_as_zero", ort.InferenceSession, []
    remove_compiler()
    session = load(compiled, {entry: flush}, fallback=True, load_compiled=0)
    monkeypatch.setattr(ort, "InferenceSession", lambda *args, **more: nested.append(args[1]) or create(*args, **more))

    assert_works(session)
    assert [options.get_session_config_entry(entry) for options in nested] == [flush]


def test_code_for_another_architecture_is_replaced():
    assert_works(load(compile_to_bytes(MODEL, target_cpu="riscv64")))


def test_code_never_runs_on_a_processor_that_lacks_one_of_its_instructions(compiled, monkeypatch, remove_compiler):
    host = targets.find_target("host")
    if not host.needs:
        pytest.skip("this processor is of its architecture's lowest level")
    has = targets._host_has
    monkeypatch.setattr(targets, "_host_has", lambda name: name != min(host.needs) and has(name))
    remove_compiler()

    with pytest.raises(Exception, match=f"it was made for {host.name}, and the target here is"):
        load(compiled)


def test_load_compiled_off_never_looks_at_the_code(compiled, remove_compiler, capfd):
    without_code = rewrite_archive(compiled, lambda content, buffers: content.update(code=None))

    assert_works(load(without_code, load_compiled="off"))
    assert capfd.readouterr().err == ""
    remove_compiler()
    with pytest.raises(Exception, match="load_compiled is off, and it cannot be compiled again"):
        load(compiled, load_compiled=0)


def test_a_node_that_is_no_longer_taken_runs_on_the_cpu(compiled, monkeypatch, capfd):
    monkeypatch.setattr(tracer, "find_rule", lambda node: tracer.require(False, "a later release declines it"))
    stale = rewrite_archive(compiled, another_convention)

    assert_works(load(stale, fallback=True))
    assert "a later release declines it" in capfd.readouterr().err
    with pytest.raises(Exception, match=r"a later release declines it.*CPU provider is disabled"):
        load(stale)


@pytest.mark.parametrize(("name", "stored", "asked"), [("precision", "bf16", "exact"), ("winograd", "1", "0")])
def test_a_session_that_asks_for_other_rounding_gets_it(compiled, remove_compiler, name, stored, asked):
    rounded = rewrite_archive(compiled, lambda content, buffers: content["options"].update({name: stored}))
    remove_compiler()

    assert_works(load(rounded))
    with pytest.raises(Exception, match=f"made with {name}='{stored}', and this session asks for '{asked}'"):
        load(rounded, **{name: asked})


def test_options_for_speed_apply_only_when_the_code_is_replaced(compiled, capfd):
    assert load(compiled, dim_specs="N(2,2)").plan.partitions[0].variants == 1
    assert "load_compiled=0 replaces it" in capfd.readouterr().err
    assert load(compiled, dim_specs="N(2,2)", load_compiled=0).plan.partitions[0].variants == 2


def test_unknown_and_missing_options_do_not_keep_a_model_from_opening(compiled):
    assert_works(load(rewrite_archive(compiled, lambda content, buffers: content.update(options={"later": "1"}))))


def test_many_partitions_without_a_compiler_cost_one_warning(rng, become_another, remove_compiler, capfd):
    model = parse(
        "g (float[N, 300] x) => (float[N, 300] y) { p = MatMul(x, w)  b = ai.onnx.ml.Binarizer(p)  y = MatMul(b, w) }",
        w=normal(rng, 300, 300).round(),
    )
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    data, feed = compile_to_bytes(model, fallback=True), {"x": normal(rng, 2, 300).round()}
    become_another()
    remove_compiler()
    capfd.readouterr()

    session = load(data, fallback=True)

    assert_same(session.run(None, feed), cpu_session(model).run(None, feed))
    assert (session.plan.share, session.plan.partitions) == (0, [])
    assert [each.op_type for each in session.plan.declined if "not trusted" in each.reason] == ["MatMul", "MatMul"]
    [warning] = [line for line in capfd.readouterr().err.splitlines() if "iree-base-compiler" in line]
    assert "Install iree-base-compiler" in warning
    assert "load_compiled=1" in warning


def test_a_session_leaves_untrusted_code_to_the_cpu_provider_unless_its_back_end_is_required(
    compiled, become_another, remove_compiler
):
    become_another()
    remove_compiler()

    for backend in (None, ["iree-cpu", "cpu"]):
        assert Session(compiled, backend).run({"x": np.float32([-1, 3])})["y"].tolist() == [0, 6]
    with pytest.raises(ArtifactError, match="Fallback to the CPU provider is disabled"):
        Session(compiled, "iree-cpu")
