"""The vendors' providers, played by the CPU provider with the habits that their sources show."""

import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortkiln
from helpers import parse
from ortkiln import Session, TensorRtOptions
from ortkiln.engines import providers
from ortkiln.engines.vendors import VENDORS

CUDA, TENSORRT, CPU = "CUDAExecutionProvider", "TensorrtExecutionProvider", "CPUExecutionProvider"
WITH_KERNELS = (CUDA, "DmlExecutionProvider")
NO_KERNEL = "Softsign"
HEADS = """g (float[N, 8] x) => (float[N, 2, 4] y) <int64[1] zero = {0}, int64[2] heads = {2, 4}> {
    a = %s(x)  s = Shape(a)  [pick] n = Gather(s, zero)  t = Concat<axis = 0>(n, heads)  r = Reshape(a, t)  y = Abs(r)
}"""
X = {"x": np.arange(16, dtype="f4").reshape(2, 8)}


@pytest.fixture(autouse=True)
def vendors(monkeypatch):
    """An ONNX Runtime with every vendor built in. Gives the providers that were added, and their options."""
    added, state = {}, SimpleNamespace(is_preloaded=False)
    real_session, real_compiler = ort.InferenceSession, ort.ModelCompiler

    def add_provider(settings, name, keys):
        if name in (CUDA, TENSORRT) and not state.is_preloaded:
            raise RuntimeError("libcublasLt.so.13: cannot open shared object file")
        added[id(settings)] = settings, name, keys

    class StandIn(real_session):
        def __init__(self, source, settings, *rest, **options):
            _, name, keys = added.get(id(settings), (None, CPU, {}))
            model = onnx.load_from_string(source if isinstance(source, bytes) else Path(source).read_bytes())
            if model.graph.node[0].op_type == "EPContext":
                model = onnx.load_from_string(model.graph.node[0].attribute[0].s)
            self.places = list(place(model, name))
            if is_strict(settings) and any(owner == CPU for owner, _ in self.places):
                raise RuntimeError("fallback to CPU EP has been explicitly disabled by the user")
            if keys.get("trt_dump_ep_context_model") == "True":
                dump_engine(model, keys)
            super().__init__(model.SerializeToString(), providers=[CPU])

        def get_provider_graph_assignment_info(self):
            return [SimpleNamespace(ep_name=owner, get_nodes=lambda node=node: [node]) for owner, node in self.places]

    def compiler(settings, *arguments, **options):
        if added.get(id(settings), (None, CUDA))[1] not in WITH_KERNELS:
            raise RuntimeError("Unable to serialize model as it contains compiled nodes")
        return real_compiler(settings, *arguments, **options)

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CPU, *(name for name, _ in VENDORS.values())])
    monkeypatch.setattr(ort, "preload_dlls", lambda **_: setattr(state, "is_preloaded", True))
    monkeypatch.setattr(ort.SessionOptions, "add_provider", add_provider)
    monkeypatch.setattr(ort, "InferenceSession", StandIn)
    monkeypatch.setattr(ort, "ModelCompiler", compiler)
    providers._preload_nvidia_libraries.cache_clear()


def is_strict(settings):
    try:
        return settings.get_session_config_entry("session.disable_cpu_ep_fallback") == "1"
    except RuntimeError:
        return False


def place(model, provider):
    """A provider with kernels keeps what is computed from a shape on the CPU, where the shape is."""
    on_cpu = {tensor.name for tensor in model.graph.initializer}
    for node in model.graph.node:
        stays = provider in WITH_KERNELS and on_cpu.issuperset(node.input)
        if stays or node.op_type == "Shape":
            on_cpu.update(node.output)
        yield CPU if stays or node.op_type == NO_KERNEL else provider, node


def dump_engine(model, keys):
    dims = [dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim]
    if any(dim.dim_param for dim in dims) and "trt_profile_min_shapes" not in keys:
        return  # The engine is built, and dumped, in the first run.
    assert keys["trt_ep_context_embed_mode"] == "1"
    names = ([value.name for value in values] for values in (model.graph.input, model.graph.output))
    node = onnx.helper.make_node(
        "EPContext", *names, domain="com.microsoft", ep_cache_context=model.SerializeToString()
    )
    graph = onnx.helper.make_graph([node], "engine", model.graph.input, model.graph.output)
    onnx.save(onnx.helper.make_model(graph, ir_version=model.ir_version), keys["trt_ep_context_file_path"])


@pytest.mark.parametrize("backend", ["cuda", "directml"])
def test_a_required_provider_may_compute_sizes_on_the_cpu(backend):
    session = Session(parse(HEADS % "Neg"), backend)

    assert [decline.op_type for decline in session.plan.declined] == ["Gather", "Concat"]
    np.testing.assert_array_equal(session.run(X)["y"], X["x"].reshape(2, 2, 4))


@pytest.mark.parametrize("backend", ["cuda", "directml", "coreml"])
def test_a_required_provider_still_may_not_leave_real_work(backend):
    with pytest.raises(ortkiln.BackendUnavailable, match=r"it declines Softsign 'Softsign' \([^()]*\)\. To let"):
        Session(parse(HEADS % NO_KERNEL), backend)


@pytest.mark.parametrize("backend", ["tensorrt", "coreml", "migraphx", "cuda"])
def test_each_vendor_s_compiled_model_loads_on_it(tmp_path, backend):
    shapes = TensorRtOptions(min_shapes="x:1x8", opt_shapes="x:2x8", max_shapes="x:4x8")

    report = ortkiln.compile(parse(HEADS % "Neg"), tmp_path / "out.onnx", backend, tensorrt=shapes)
    session = Session(report.output)

    assert (report.checked, session.backend) == (True, backend)
    assert (onnx.load(report.output).graph.node[0].op_type == "EPContext") == (backend == "tensorrt")
    np.testing.assert_array_equal(session.run(X)["y"], X["x"].reshape(2, 2, 4))


@pytest.mark.parametrize(
    ("first", "options", "message"),
    [("Neg", {}, "input 'x' has a dynamic size"), (NO_KERNEL, {"dims": {"N": 2}}, "declines Softsign")],
)
def test_tensorrt_compiles_only_what_one_engine_can_hold(tmp_path, first, options, message):
    with pytest.raises(ortkiln.Error, match=message):
        ortkiln.compile(parse(HEADS % first), tmp_path / "out.onnx", "tensorrt", **options)

    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module", "provider", "backend", "found"),
    [
        ("directml", "DmlExecutionProvider", "directml", "directml"),
        ("amdgpu", "AMDGPUExecutionProvider", "amdgpu", "AMDGPUExecutionProvider"),
        ("amdgpu", "AMDGPUExecutionProvider", None, "AMDGPUExecutionProvider"),
    ],
)
def test_amd_s_plugins_are_found_under_their_own_names(dense, tmp_path, module, provider, backend, found):
    """Like theirs, our library takes the name under which it is registered."""
    onnx.save(dense, tmp_path / "model.onnx")
    (tmp_path / f"onnxruntime_ep_{module}.py").write_text(
        f"from ortkiln import get_library_path\ndef get_ep_name(): return {provider!r}"
    )
    program = f"import ortkiln; session = ortkiln.Session('model.onnx', {backend!r}); print(session.backend)"

    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)

    assert result.stdout == f"{found}\n", result.stderr


def test_the_install_beside_another_onnx_runtime_lacks_nothing_else():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    others = [each for each in project["project"]["dependencies"] if not each.startswith("onnxruntime")]

    assert project["dependency-groups"]["beside-onnxruntime"] == others
