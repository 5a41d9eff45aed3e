import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import ortkiln
from helpers import parse
from ortkiln import Session
from ortkiln.backends.gpu.discovery import GpuInfo
from ortkiln.engines import defaults
from ortkiln.engines.engines import Engines
from ortkiln.engines.names import parse_backend
from ortkiln.models.model import load_model
from ortkiln.tools import fastest

STRINGS = "g (string[1] s) => (string[1] t) { t = StringConcat(s, s) }"


def passed_over(session):
    return {event.backend: event.error for event in session.fallback_events}


def test_a_list_is_tried_in_order(dense, x):
    session = Session(dense, backend=["tensorrt", "cuda", "iree-cpu", "cpu"])

    assert (session.backend, session.plan.share) == ("iree-cpu", 1)
    assert list(passed_over(session)) == ["tensorrt", "cuda"]
    assert "CUDAExecutionProvider is not installed" in passed_over(session)["cuda"]
    np.testing.assert_array_equal(session.run({"x": x})["y"], 2 * x)


def test_one_name_must_run_every_node(mixed):
    with pytest.raises(
        ortkiln.BackendUnavailable, match=r"iree-cpu: it declines StringConcat 't' \(.*'iree-cpu', 'cpu'"
    ):
        Session(mixed, "iree-cpu")


def test_in_a_list_the_cpu_provider_takes_declined_nodes(mixed, x):
    session = Session(mixed, ["iree-cpu"])

    outputs = session.run({"x": x, "s": ["a"]})

    assert (session.backend, session.plan.share, outputs["t"]) == ("iree-cpu", 0.5, ["aa"])
    np.testing.assert_array_equal(outputs["y"], 2 * x)


def test_a_back_end_that_takes_no_node_is_passed_over():
    session = Session(parse(STRINGS))

    assert session.backend == "cpu"
    assert passed_over(session)["iree-cpu"].startswith("it takes no node: StringConcat")


def test_when_all_fail_the_error_has_each_reason(dense):
    with pytest.raises(ortkiln.BackendUnavailable, match=r"\[coreml\] CoreML.* \[iree-cpu\] .* cannot run .* riscv64"):
        Session(dense, ["coreml", "iree-cpu"], target_cpu="riscv64")


@pytest.mark.parametrize("backend", [None, "iree-cpu", "cpu", ["cuda", "iree-cpu"], "fastest"])
def test_a_damaged_model_is_blamed_on_any_back_end(dense, backend):
    with pytest.raises(ortkiln.ModelError, match="cannot load the model"):
        Session(dense.SerializeToString()[:40], backend)


@pytest.mark.parametrize(
    "spelling", [" IREE_CPU, Cpu ,", ("iree-cpu", "CPUExecutionProvider", "iree-cpu"), ["IREE,cpu"]]
)
def test_names_are_read_as_people_type_them(spelling):
    assert parse_backend(spelling) == parse_backend(["iree-cpu", "cpu"])


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ([], "is empty"),
        (3, "not 3"),
        (["fastest", "cpu"], "cannot be one of a list"),
        ("CUDAExecutionProvider", "use backend='cuda', with cuda=CudaOptions"),
        ("plugins/libonnxruntime_providers_cuda.so", "use backend='cuda'"),
        (["TensorrtExecutionProvider", "cpu"], "use backend='tensorrt'"),
    ],
)
def test_a_bad_selection_is_refused(dense, backend, message):
    with pytest.raises(ortkiln.OptionError, match=message):
        Session(dense, backend)


@pytest.mark.parametrize(
    ("platform", "order"),
    [("linux", ["migraphx", "iree-hip", "directml"]), ("win32", ["migraphx", "directml", "iree-hip"])],
)
def test_amdgpu_follows_the_platform(monkeypatch, platform, order):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        selection = parse_backend("amdgpu")

    assert (list(selection.names), selection.required) == (order, True)


def test_amdgpu_alone_never_falls_back_to_the_cpu(dense):
    with pytest.raises(ortkiln.BackendUnavailable, match=r"\[migraphx\] .* \[iree-hip\]"):
        Session(dense, "amdgpu")


@pytest.mark.parametrize("kind", ["cpu", "integrated-gpu", "discrete-gpu"])
def test_only_a_caller_that_checks_answers_gets_our_gpu_back_ends(monkeypatch, kind):
    monkeypatch.setattr(
        defaults, "all_gpus", lambda: [GpuInfo("vulkan", 0, "", "", kind == "cpu", None, {"type": kind})]
    )

    assert defaults.default_backends() == ("iree-cpu", "cpu")
    assert ("iree-vulkan" in defaults.default_backends(iree_gpus=True)) == (kind != "cpu")


def test_a_built_in_provider_is_found_by_name_and_its_declined_nodes_are_named(dense):
    with pytest.raises(ortkiln.BackendUnavailable, match=r"declines MatMul .*azure does not take it"):
        Session(dense, "azure")
    assert "takes no node" in passed_over(Session(dense, ["AzureExecutionProvider", "cpu"]))["AzureExecutionProvider"]


def test_a_plugin_is_loaded_by_path_and_gets_its_options(dense, x):
    ortkiln.register()
    library = Path(ortkiln.get_library_path())

    session = Session(dense, library)

    assert (session.backend, session.plan.share) == ("IREE", 1)
    np.testing.assert_array_equal(session.run({"x": x})["y"], 2 * x)
    with pytest.raises(ortkiln.Error, match="option 'precision' is 'odd'"):
        Session(dense, str(library), provider_options={"precision": "odd"})


def test_an_installed_plugin_package_is_registered_on_demand(dense, tmp_path):
    """Our library takes the name under which it is registered, so it can stand for another project's."""
    onnx.save(dense, tmp_path / "model.onnx")
    (tmp_path / "onnxruntime_ep_acme.py").write_text(
        "from ortkiln import get_library_path\ndef get_ep_name(): return 'AcmeExecutionProvider'"
    )
    program = (
        "import ortkiln; session = ortkiln.Session('model.onnx', 'Acme');"
        "print(session.backend, session.plan.share, session.run({'x': [[1, 2, 3, 4]]})['y'].sum())"
    )

    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)

    assert result.stdout == "Acme 1.0 20.0\n", result.stderr


def test_a_file_that_is_no_plugin_is_passed_over(dense, tmp_path):
    (tmp_path / "text.so").write_text("no library")

    reasons = passed_over(Session(dense, [tmp_path / "text.so", "absent.so", "tpu", "cpu"])).values()

    for reason, expected in zip(reasons, ["cannot load the provider", "no such file", "unknown back end"], strict=True):
        assert expected in reason


@pytest.fixture
def race(monkeypatch):
    """Gives the candidates these seconds, in their order, and counts the races."""

    def install(*seconds):
        def time_rounds(runs, rounds):
            races.append([run()[0] for run in runs])
            return [(value,) * rounds for value in seconds]

        races = []
        monkeypatch.setattr(fastest, "time_rounds", time_rounds)
        return races

    return install


@pytest.mark.parametrize(("seconds", "winner", "loser"), [((1, 2), "iree-cpu", "cpu"), ((2, 1), "cpu", "iree-cpu")])
def test_fastest_measures_once_and_remembers(dense, x, race, tmp_path, seconds, winner, loser):
    races = race(*seconds)

    sessions = [Session(dense, "fastest", sample_inputs={"x": x}, cache_dir=tmp_path) for _ in range(2)]

    assert [(session.backend, list(passed_over(session))) for session in sessions] == [(winner, [loser])] * 2
    np.testing.assert_array_equal(races, [[2 * x, 2 * x]])
    Session(dense, "fastest", sample_inputs={"x": x[:1]}, cache_dir=tmp_path)
    dense.doc_string = "another model"
    Session(dense, "fastest", sample_inputs={"x": x}, cache_dir=tmp_path)
    assert len(races) == 3


def test_fastest_drops_a_back_end_whose_answers_are_off(dense, race, monkeypatch, tmp_path):
    def open_wrongly(engines, model, backend, *rest):
        wrong = parse("g (float[batch, 4] x) => (float[batch, 4] y) { y = Neg(x) }")
        return replace(engines.reference(model if backend == "cpu" else load_model(wrong)), backend=backend)

    monkeypatch.setattr(Engines, "_open", open_wrongly)
    race(1, 2)

    session = Session(dense, "fastest", cache_dir=tmp_path)

    assert session.backend == "cpu"
    assert "'y' differs from the CPU provider's" in passed_over(session)["iree-cpu"]


def test_explain_and_check_take_a_list_too(dense):
    assert ortkiln.explain(dense, ["cuda", "cpu"]).partitions[0].op_types == ("MatMul",)
    assert ortkiln.check(dense, backend=["cuda", "iree-cpu"]).backend == "iree-cpu"
