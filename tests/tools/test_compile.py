import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortkiln
from helpers import normal, parse
from ortkiln import Session
from ortkiln.engines.engines import Engines
from ortkiln.models.embedded import detach_archives
from ortkiln.models.model import load_model
from ortkiln.models.origin import record_backend


def files(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("side_file", [False, True])
def test_a_compiled_model_is_checked_and_can_be_moved(dense, x, tmp_path, side_file):
    report = ortkiln.compile(dense, tmp_path / "new földer" / "model", side_file=side_file)

    assert (report.backend, report.checked, report.note, report.plan.share) == ("iree-cpu", True, None, 1)
    assert set(report.output.parent.iterdir()) == {report.output, *report.side_files}
    assert len(report.side_files) == side_file
    shutil.move(report.output.parent, tmp_path / "moved")
    session = Session(tmp_path / "moved" / "model", cache=False)
    assert session.plan.partitions[0].cached
    np.testing.assert_array_equal(session.run({"x": x})["y"], 2 * x)


@pytest.mark.parametrize("backend", [None, "iree-cpu", "fastest", ["cuda", "cpu", "iree-cpu"]])
def test_a_compiled_model_selects_its_back_end_and_keeps_its_cpu_nodes(mixed, x, tmp_path, backend):
    report = ortkiln.compile(mixed, tmp_path / "out.onnx")

    session = Session(report.output, backend)

    assert [decline.op_type for decline in report.plan.declined] == ["StringConcat"]
    assert (session.backend, session.fallback_events) == ("iree-cpu", [])
    assert session.run({"x": x, "s": ["a"]})["t"] == ["aa"]


def test_a_compiled_model_never_falls_back(dense, tmp_path):
    content = ortkiln.compile(dense, tmp_path / "out.onnx").output.read_bytes()
    damaged = bytearray(content)
    damaged[len(damaged) // 2] ^= 1

    with pytest.raises(ortkiln.BackendUnavailable, match="compiled for the back end iree-cpu, not for cpu"):
        Session(content, "cpu")
    with pytest.raises(ortkiln.ArtifactError):
        Session(bytes(damaged), ["iree-cpu", "cpu"])
    with pytest.raises(ortkiln.ModelError, match="compiled already"):
        ortkiln.compile(content, tmp_path / "again.onnx")


def test_a_model_compiled_by_onnx_runtime_selects_its_back_end_too(dense, x):
    ortkiln.register()
    settings = ort.SessionOptions()
    settings.add_provider_for_devices([next(d for d in ort.get_ep_devices() if d.ep_name == "IREE")], {})
    content = ort.ModelCompiler(settings, dense.SerializeToString(), True).compile_to_bytes()

    session = Session(content, ["cpu", "iree-cpu"], dims={"batch": 3})

    assert session.backend == "iree-cpu"
    np.testing.assert_array_equal(session.prepare({"x": x}).run()["y"], 2 * x)


def test_a_vendor_s_context_model_asks_for_that_vendor():
    model = parse(
        'g (float[1] x) => (float[1] y) { y = com.microsoft.EPContext<source="TensorrtExecutionProvider">(x) }'
    )

    with pytest.raises(ortkiln.BackendUnavailable, match="back end tensorrt: TensorrtExecutionProvider is not"):
        Session(model)


def test_a_model_cannot_choose_a_library(dense, tmp_path):
    onnx.save(dense, tmp_path / "model.onnx")
    record_backend(tmp_path / "model.onnx", ortkiln.get_library_path())

    assert Session(tmp_path / "model.onnx").backend == "iree-cpu"


def test_other_providers_compile_through_the_same_call(dense, x, tmp_path):
    report = ortkiln.compile(dense, tmp_path / "out.onnx", ["cuda", "cpu"])

    session = Session(report.output)

    assert (report.backend, report.checked, report.fallback_events[0].backend) == ("cpu", True, "cuda")
    assert session.backend == "cpu"
    np.testing.assert_array_equal(session.run({"x": x})["y"], 2 * x)


def test_an_output_is_replaced_only_on_request(dense, tmp_path):
    output = tmp_path / "out.onnx"
    output.write_text("precious")

    with pytest.raises(ortkiln.ArtifactError, match="it exists"):
        ortkiln.compile(dense, output)
    assert files(tmp_path) == {"out.onnx": b"precious"}
    assert ortkiln.compile(dense, output, overwrite=True).checked


@pytest.mark.parametrize(
    ("output", "side_file"), [("model.onnx", False), ("link.onnx", False), ("out.onnx.data", False), ("out.onnx", True)]
)
def test_the_source_is_never_destroyed(rng, tmp_path, output, side_file):
    model = parse("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }", w=normal(rng, 32, 32))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="out.onnx.data")
    (tmp_path / "link.onnx").symlink_to("model.onnx")
    before = files(tmp_path)

    with pytest.raises(ortkiln.ArtifactError, match="a file of the source model"):
        ortkiln.compile(tmp_path / "model.onnx", tmp_path / output, "cpu", overwrite=True, side_file=side_file)
    assert files(tmp_path) == before


@pytest.mark.parametrize("too_large", [False, True])
def test_the_output_needs_none_of_the_source_s_external_data(rng, monkeypatch, tmp_path, too_large):
    w, bias, x = normal(rng, 32, 32), normal(rng, 32, 32), normal(rng, 32, 32)
    text = "g (float[32, 32] x) => (float[32, 32] y) { p = MatMul(x, w) s = SequenceConstruct(p, bias)"
    model = parse(text + " y = SequenceAt(s, at) }", w=w, bias=bias, at=np.int64(1))
    model.graph.output.append(onnx.helper.make_tensor_value_info("p", 1, [32, 32]))
    (tmp_path / "source").mkdir()
    onnx.save(model, tmp_path / "source" / "model.onnx", save_as_external_data=True)
    if too_large:
        monkeypatch.setattr("ortkiln.provider.contexts._MOST_EMBEDDED", 1000)

    report = ortkiln.compile(tmp_path / "source" / "model.onnx", tmp_path / "out.onnx")
    shutil.rmtree(tmp_path / "source")
    outputs = Session(report.output).run({"x": x})

    assert len(report.side_files) == 2 * too_large
    np.testing.assert_array_equal(outputs["y"], bias)
    np.testing.assert_allclose(outputs["p"], x @ w, atol=1e-4)


def test_a_wrong_answer_leaves_the_folder_as_it_was(dense, monkeypatch, tmp_path):
    wrong = parse("g (float[batch, 4] x) => (float[batch, 4] y) { y = Neg(x) }")
    monkeypatch.setattr(Engines, "ours", lambda engines, model, **_: engines.reference(load_model(wrong)))
    (tmp_path / "out.onnx").write_text("precious")

    with pytest.raises(ortkiln.CompileError, match="'y' differs from the CPU provider's"):
        ortkiln.compile(dense, tmp_path / "out.onnx", overwrite=True, side_file=True)
    assert files(tmp_path) == {"out.onnx": b"precious"}


def test_other_failures_leave_nothing(dense, tmp_path):
    output = tmp_path / "new" / "out.onnx"

    with pytest.raises(ortkiln.InputError, match="rejects the inputs"):
        ortkiln.compile(dense, output, sample_inputs={"x": np.ones((1, 5), "f4")})
    with pytest.raises(ortkiln.CompileError, match="takes no node: StringConcat"):
        ortkiln.compile(parse("g (string[1] s) => (string[1] t) { t = StringConcat(s, s) }"), output)
    with pytest.raises(ortkiln.CompileError, match="takes no node: MatMul"):
        ortkiln.compile(dense, output, "azure")
    assert files(tmp_path) == {}


def test_dims_are_fixed_in_the_output(dense, tmp_path):
    report = ortkiln.compile(dense, tmp_path / "out.onnx", dims={"batch": 3})

    assert report.checked
    assert Session(report.output).prepare().outputs["y"].shape == (3, 4)


def test_a_model_for_an_absent_gpu_is_written_and_asks_for_that_gpu(dense, tmp_path):
    if any(device.backend == "iree-hip" and device.name for device in ortkiln.devices()):
        pytest.skip("this machine has an AMD GPU")

    report = ortkiln.compile(dense, tmp_path / "out.onnx", "iree-hip", target_arch="gfx1100")

    assert (report.plan.share, report.checked) == (1, False)
    with pytest.raises(ortkiln.BackendUnavailable, match="no hip device"):
        Session(report.output)


@pytest.mark.parametrize(
    ("graph", "note"),
    [
        ("g (int64[1] k) => (float[1] y) <float[1] w = {1}> { j = Mul(k, k) y = Gather(w, j) }", "Give 'k' yourself"),
        ("g (float[n,n] x) => (float[n,n] y) { p = MatMul(x, x) q = Relu(p) y = RandomNormalLike(q) }", "random"),
        ("g (bfloat16[2, 2] x) => (bfloat16[2, 2] y) { y = Sub(x, x) }", "CPU provider"),
    ],
)
def test_the_report_says_why_it_could_not_check(tmp_path, graph, note):
    report = ortkiln.compile(parse(graph), tmp_path / "out.onnx")

    assert not report.checked
    assert note in report.note
    assert Session(report.output).backend == "iree-cpu"


@pytest.mark.parametrize(
    "graph",
    [
        "g (uint2[4] x) => (float[4] y) { y = Cast<to=1>(x) }",
        "g (float[4] x) => (float4e2m1[4] y) { y = Cast<to=23>(x) }",  # which the CPU provider cannot take either
    ],
)
def test_a_type_that_no_context_node_takes_is_named(tmp_path, graph):
    if tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32):
        pytest.skip("these types are newer than this ONNX Runtime")

    with pytest.raises(ortkiln.CompileError, match=r"is (uint2|float4e2m1), which cannot enter or leave an EPContext"):
        ortkiln.compile(parse(graph, opset=25), tmp_path / "out.onnx")


def test_a_node_that_nobody_runs_is_named(tmp_path):
    text = "g (bfloat16[n, n] x) => (bfloat16[n, n] y) { p = MatMul(x, x) y = RandomUniformLike(p) }"

    with pytest.raises(ortkiln.CompileError, match=r"RandomUniformLike 'y' \(operator RandomUniformLike is not"):
        ortkiln.compile(parse(text, opset=22), tmp_path / "out.onnx")
    assert files(tmp_path) == {}


def test_an_embedded_archive_bypasses_onnx_runtime(dense, tmp_path):
    output = ortkiln.compile(dense, tmp_path / "out.onnx").output
    expected = onnx.load(output)
    [context] = (attribute for attribute in expected.graph.node[0].attribute if attribute.name == "ep_cache_context")

    rest, archives = detach_archives(load_model(output))

    assert list(map(bytes, archives.values())) == [context.s]
    context.s = b""
    assert onnx.load_from_string(rest) == expected


def test_samples_are_tried_even_without_the_cpu_provider(tmp_path):
    model = parse("g (bfloat16[2, 2] x) => (bfloat16[2, 2] y) { y = Sub(x, x) }")

    assert not ortkiln.compile(model, tmp_path / "a.onnx", sample_inputs={"x": [[1, 2], [3, 4]]}).checked
    with pytest.raises(ortkiln.InputError):
        ortkiln.compile(model, tmp_path / "b.onnx", sample_inputs={"x": [1, 2]})


@pytest.mark.parametrize(("name", "message"), [("new/", "a folder"), ("m.ort", "own format"), ("\udce9", "UTF-8")])
def test_an_output_that_could_not_be_loaded_is_refused(dense, tmp_path, name, message):
    with pytest.raises(ortkiln.ArtifactError, match=message):
        ortkiln.compile(dense, f"{tmp_path}/{name}")
    assert files(tmp_path) == {}


def test_a_name_may_start_with_a_tilde(dense, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    assert ortkiln.compile(bytearray(dense.SerializeToString()), "~new.onnx").output == tmp_path / "~new.onnx"
    assert Session("~new.onnx").backend == "iree-cpu"


@pytest.fixture
def weighty(rng):
    """With weights enough for a side file on any back end."""
    return lambda: parse("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }", w=normal(rng, 32, 32))


@pytest.mark.parametrize("backend", ["iree-cpu", "cpu"])
def test_a_replaced_model_takes_its_own_side_files_along(weighty, tmp_path, backend):
    other = ortkiln.compile(weighty(), tmp_path / "m.v1", backend, side_file=True)
    assert ortkiln.compile(weighty(), tmp_path / "m.v2", backend, side_file=True).side_files

    ortkiln.compile(weighty(), tmp_path / "m.v2", backend, overwrite=True)

    assert set(tmp_path.iterdir()) == {other.output, *other.side_files, tmp_path / "m.v2"}


@pytest.mark.parametrize("how", ["copied", "renamed", "not compiled"])
def test_side_files_that_may_be_another_model_s_stay(weighty, tmp_path, how):
    output = tmp_path / "out.onnx"
    if how == "copied":
        shutil.copy(ortkiln.compile(weighty(), output, side_file=True).output, tmp_path / "out.backup")
    elif how == "renamed":
        ortkiln.compile(weighty(), tmp_path / "first.onnx", side_file=True).output.rename(output)
    else:
        onnx.save(weighty(), output, save_as_external_data=True, location="out.onnx.data")
    before = set(tmp_path.iterdir())

    ortkiln.compile(weighty(), output, overwrite=True)

    assert set(tmp_path.iterdir()) == before


def test_a_body_on_the_cpu_provider_may_hold_constants_to_fold(tmp_path, rng):
    model = parse(
        """g (float[N, 64] x, bool c) => (float[N, 64] y) {
            p = MatMul(x, w)
            y = If(c) <
                then_branch = a () => (float[N, 64] t) {
                    two = Constant<value = float[1] {2}>()  four = Mul(two, two)
                    noise = RandomUniformLike<low = 1.0, high = 1.0>(p)  scaled = Mul(noise, four)  t = Add(p, scaled)
                },
                else_branch = b () => (float[N, 64] e) { e = Neg(p) }>
        }""",
        w=normal(rng, 64, 64),
    )
    feed = {"x": normal(rng, 3, 64), "c": np.array(True)}

    report = ortkiln.compile(model, tmp_path / "out.onnx", sample_inputs=feed)

    assert report.checked and report.plan.partitions
