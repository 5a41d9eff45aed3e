"""What a host without Python gets. A copy of the library, with Python's hooks replaced, serves this process."""

import ctypes
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortkiln
from compiled_models import attributes, compile_to_bytes, compile_to_file, only_variant, rewrite_archive
from format_fixture import MODEL as FIRST_RELEASE
from helpers import assert_same, cpu_session, normal, parse
from ortkiln.artifacts.signing import find_key_file

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows needs Python")

W = np.arange(40 * 50, dtype=np.float32).reshape(40, 50) % 7
MODEL = parse(
    """g (float[N, 40] x, float[M, 50] b, int64[K] rows) => (float[K, 50] y) {
        p = MatMul(x, w)  s = Add(p, b)  [pick] y = Gather(s, rows)
    }""",
    w=W,
)
FEED = {"x": np.eye(3, 40, dtype="f4"), "b": np.ones((3, 50), "f4"), "rows": np.array([2, 0])}
BROADCASTING = FEED | {"b": np.ones((1, 50), "f4")}


@pytest.fixture(scope="module")
def registered(tmp_path_factory):
    """Gives the device for a while. Other tests expect only one provider with ours."""
    library = shutil.copy(ortkiln.get_library_path(), tmp_path_factory.mktemp("standalone"))
    assert ctypes.CDLL(library).kiln_stand_alone(b"There is none.") & 0xFF

    @contextmanager
    def registered():
        ort.register_execution_provider_library("Bare", library)
        try:
            yield next(device for device in ort.get_ep_devices() if device.ep_name == "Bare")
        finally:
            ort.unregister_execution_provider_library("Bare")

    return registered


@pytest.fixture
def load(registered):
    def load(model, entries=None, *, fallback=False, weights=None, **provider_options):
        options = ort.SessionOptions()
        for key, value in {"session.disable_cpu_ep_fallback": int(not fallback), **(entries or {})}.items():
            options.add_session_config_entry(key, str(value))
        for name, value in (weights or {}).items():
            options.add_initializer(name, value)
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        with registered() as device:
            options.add_provider_for_devices([device], provider_options)
            return ort.InferenceSession(source, options, enable_fallback=False)

    return load


@pytest.fixture(scope="module")
def compiled():
    return compile_to_bytes(MODEL)


def assert_works(session, feed=FEED):
    np.testing.assert_array_equal(session.run(None, feed)[0], W[[2, 0]] + 1)


def warnings(capfd):
    return [line for line in capfd.readouterr().err.splitlines() if "[W:" in line and "ortkiln" in line]


def test_a_compiled_model_runs_without_a_word(load, compiled, capfd):
    assert_works(load(compiled))
    assert warnings(capfd) == []


def test_each_variant_has_the_packed_weights(load):
    session = load(compile_to_bytes(MODEL, dim_specs="N(3,3)"))

    assert_works(session)
    assert_works(session, FEED | {"x": np.eye(5, 40, dtype="f4"), "b": np.ones((5, 50), "f4")})


def test_partitions_with_odd_names_share_an_embedded_archive_around_the_cpu_provider(load, rng, capfd):
    text = (
        "g (float[N, 300] x) => (float[N, 300] y) { p = MatMul(x, w)  b = ai.onnx.ml.Binarizer(p)  y = MatMul(b, w) }"
    )
    model, prefix = parse(text, w=normal(rng, 300, 300).round()), 'é"\\\n€😀_'
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    data = compile_to_bytes(model, entries={"ep.context_node_name_prefix": prefix}, fallback=True)
    feed = {"x": normal(rng, 2, 300).round()}
    renamed = onnx.compose.add_prefix(onnx.load_from_string(data), "first_", rename_inputs=False)

    assert_same(load(renamed, fallback=True).run(None, feed), cpu_session(model).run(None, feed))
    contexts = [attributes(node) for node in renamed.graph.node if node.op_type == "EPContext"]
    assert [each["partition_name"].s.startswith(prefix.encode()) for each in contexts] == [True, True]
    assert "itself names a plugin's nodes" in capfd.readouterr().err


def test_a_run_that_fits_no_program_goes_to_the_cpu_provider(load, compiled, capfd):
    session = load(compiled, fallback=True)

    for _ in range(2):
        assert_works(session, BROADCASTING)
    assert ["the CPU provider runs it for them" in line for line in warnings(capfd)] == [True]
    with pytest.raises(Exception, match="broadcast"):
        session.run(None, FEED | {"b": np.ones((2, 50), "f4")})
    with pytest.raises(Exception, match=r"fit none of .* fallback to the CPU provider is disabled"):
        load(compiled).run(None, BROADCASTING)


def test_a_failed_check_names_its_node(load, compiled):
    session = load(compiled, fallback=True)

    with pytest.raises(Exception, match=r"Gather node 'pick': .*index"):
        session.run(None, FEED | {"rows": np.array([3])})
    assert_works(session)


@pytest.mark.parametrize("backend", ["iree-cpu", "iree-vulkan"])
def test_a_model_for_another_processor_or_a_gpu_runs_on_the_cpu_provider(load, backend, tmp_path, capfd):
    path = ortkiln.compile(MODEL, tmp_path / "model.onnx", backend, target_cpu="riscv64", side_file=True).output
    capfd.readouterr()

    assert_works(load(path, fallback=True))
    assert [f"none of its code, which is for '{backend} " in line for line in warnings(capfd)] == [True]
    with pytest.raises(Exception, match=r"none of its code.* is disabled"):
        load(path)


def test_code_is_chosen_by_what_it_needs_and_by_the_option(load, compiled):
    def add_targets(content, buffers):
        code = content["code"]
        [own], [programs] = code["targets"], code["programs"].values()
        code["targets"][:0] = [own | {"needs": [*own["needs"], "future"]}, own | {"target": "unwanted"}]
        programs[:0] = [{"variants": [{}]}] * 2

    fleet = rewrite_archive(compiled, add_targets)
    own = ortkiln.targets.find_target("host").name

    assert_works(load(fleet, target_cpu=f" riscv64, {own.upper()} "))
    with pytest.raises(Exception, match="its code does not load"):
        load(fleet)


def test_onnx_runtime_can_ask_whether_a_model_fits(registered, compiled):
    [text] = (entry.value for entry in onnx.load_from_string(compiled).metadata_props if "compatibility" in entry.key)
    texts = [text, text.replace('"needs": [', '"needs": ["future", '), "["]

    with registered() as device:
        verdicts = [
            ort.capi._pybind_state.get_model_compatibility_for_ep_devices([device], each).name for each in texts
        ]

    assert verdicts == ["EP_SUPPORTED_OPTIMAL", "EP_SUPPORTED_PREFER_RECOMPILATION", "EP_NOT_APPLICABLE"]


def test_a_model_that_is_not_compiled_is_left_to_the_cpu_provider(load, capfd):
    assert_works(load(MODEL, fallback=True))
    assert ["`ortkiln compile` has written. There is none." in line for line in warnings(capfd)] == [True]


def test_only_trusted_code_runs(load, compiled, become_another, monkeypatch):
    def change_code(content, buffers):
        buffers[only_variant(content)["module"]] = bytes(len(buffers[only_variant(content)["module"]]))

    with pytest.raises(Exception, match="not signed"):
        load(rewrite_archive(compiled, change_code, signed=False), fallback=True)
    with pytest.raises(Exception, match="load_compiled is off"):
        load(compiled, load_compiled="0")
    secret, key = find_key_file().read_bytes(), become_another()
    key.parent.mkdir()
    for contents, mode in [(bytes(32), 0o600), (secret + b"\n", 0o600), (secret, 0o640)]:
        key.write_bytes(contents)
        key.chmod(mode)
        with pytest.raises(Exception, match=r"not signed.*ORTKILN_KEY_FILE.*load_compiled=1"):
            load(compiled, fallback=True)
    assert_works(load(compiled, {"ep.iree.Load-Compiled": " 'True' "}))
    monkeypatch.setenv("ORTKILN_LOAD_COMPILED", "1")
    assert_works(load(compiled))
    with pytest.raises(Exception, match="not signed"):
        load(compiled, load_compiled="own")
    key.chmod(0o600)
    assert_works(load(compiled, load_compiled="own"))


@pytest.mark.parametrize("variable", ["HOME", "XDG_STATE_HOME"])
def test_the_key_is_found_where_python_makes_it(load, variable, tmp_path, monkeypatch):
    for name in ("ORTKILN_KEY_FILE", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))

    assert_works(load(compile_to_bytes(MODEL)))
    assert find_key_file().is_relative_to(tmp_path)


def test_the_first_release_s_model_asks_to_be_compiled_again(load):
    model = onnx.load(FIRST_RELEASE)
    model.ir_version = MODEL.ir_version

    with pytest.raises(Exception, match=r"its code is of version 1.*compile it again"):
        load(model, load_compiled="1")


def test_a_replaced_weight_is_refused(load, compiled):
    with pytest.raises(Exception, match="AddInitializer replaces its weight 'w'"):
        load(compiled, weights={"w": ort.OrtValue.ortvalue_from_numpy(W)})


def test_a_node_whose_types_were_changed_is_refused(load, compiled):
    model = onnx.load_from_string(compiled)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8

    with pytest.raises(Exception, match="inputs and outputs are not those of its partition"):
        load(model)


def test_options_are_checked_or_said_to_be_ignored(load, compiled, capfd):
    for name, value in [("threads", "many"), ("threads", "257"), ("load_compiled", "sure")]:
        with pytest.raises(Exception, match=f"option '{name}' is '{value}'; it must be"):
            load(compiled, **{name: value})
    assert_works(load(compiled, threads=" 1 ", precision="bf16"))
    assert ["ignores the option 'precision'" in line for line in warnings(capfd)] == [True]


def test_side_files_follow_the_same_rules(load, tmp_path):
    model = compile_to_file(MODEL, tmp_path / "folder" / "model.onnx")
    [side_file] = model.parent.glob("*.bin")
    (tmp_path / "current.onnx").symlink_to(model)
    assert_works(load(tmp_path / "current.onnx"))
    assert_works(load(model.read_bytes(), {"ep.context_file_path": model}))
    with pytest.raises(Exception, match="the model has no path"):
        load(model.read_bytes())

    outside = Path(shutil.copy(side_file, tmp_path / "folder.bin"))
    (model.parent / "link.bin").symlink_to(outside)
    (model.parent / "short.bin").write_bytes(outside.read_bytes()[:-1])
    (model.parent / "empty.bin").touch()
    names = dict.fromkeys(["../folder.bin", str(outside), "link.bin"], "outside the model's folder")
    for name, message in (names | {"gone": "is missing", "short.bin": "truncated", "empty.bin": "truncated"}).items():
        proto = onnx.load(model)
        attributes(proto.graph.node[0])["ep_cache_context"].s = name.encode()
        onnx.save(proto, model)
        with pytest.raises(Exception, match=f"cannot load the compiled model: .*{message}"):
            load(model, fallback=True)
