"""No vendor's hardware is here, so these check what each provider would be given."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortkiln
from helpers import parse
from ortkiln import CoreMlOptions, CudaOptions, DirectMlOptions, MiGraphXOptions, Session, TensorRtOptions
from ortkiln.engines.engines import select_engines
from ortkiln.engines.vendors import VENDORS
from ortkiln.models.model import Model

SHAPES = {"min_shapes": {"x": (1, 4)}, "opt_shapes": " x : 2 x 4, ", "max_shapes": {"x": [8, 4]}}


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    monkeypatch.delenv("ORT_TENSORRT_CACHE_PATH", raising=False)
    monkeypatch.delenv("ORT_MIGRAPHX_MODEL_CACHE_PATH", raising=False)


@pytest.fixture
def added(monkeypatch):
    """The providers and their options that a session would get from an ONNX Runtime that has all vendors built in."""

    def add(backend, *later, source=b"", **options):
        providers = {}
        monkeypatch.setattr(ort, "get_available_providers", lambda: [name for name, _ in VENDORS.values()])
        monkeypatch.setattr(ort.SessionOptions, "add_provider", lambda _, name, keys: providers.update({name: keys}))
        select_engines(backend, options).settings_for(backend, later, 4, Model(source))
        return providers

    return add


def test_each_vendor_gets_its_own_keys(added, tmp_path):
    assert added("cuda", cuda=CudaOptions(device_id=1, tf32=False, cuda_graph=True)) == {
        "CUDAExecutionProvider": {"device_id": "1", "use_tf32": "0", "enable_cuda_graph": "1"}
    }
    assert added("coreml") == {"CoreMLExecutionProvider": {"ModelFormat": "MLProgram", "MLComputeUnits": "ALL"}}
    assert added("directml", directml=DirectMlOptions(device_id=2)) == {"DmlExecutionProvider": {"device_id": "2"}}
    assert added("migraphx", migraphx=MiGraphXOptions(precision="FP16", cache_dir=tmp_path)) == {
        "MIGraphXExecutionProvider": {
            "device_id": "0",
            "migraphx_fp16_enable": "1",
            "migraphx_model_cache_dir": str(*tmp_path.iterdir()),
        }
    }


def test_tensorrt_gets_its_keys_and_its_cache_from_the_environment(added, monkeypatch, tmp_path):
    monkeypatch.setenv("ORT_TENSORRT_CACHE_PATH", str(tmp_path))
    options = TensorRtOptions(fp16=True, workspace_bytes="2G", builder_optimization_level=5, **SHAPES)

    assert added("tensorrt", tensorrt=options)["TensorrtExecutionProvider"] == {
        "device_id": "0",
        "trt_fp16_enable": "True",  # This provider refuses 1 and 0.
        "trt_sparsity_enable": "False",
        "trt_max_workspace_size": "2147483648",
        "trt_builder_optimization_level": "5",
        "trt_auxiliary_streams": "-1",
        "trt_cuda_graph_enable": "False",
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(*tmp_path.iterdir()),
        "trt_profile_min_shapes": "x:1x4",
        "trt_profile_opt_shapes": "x:2x4",
        "trt_profile_max_shapes": "x:8x4",
    }


@pytest.mark.parametrize(
    ("backend", "key"),
    [
        ("tensorrt", "trt_engine_cache_path"),
        ("coreml", "ModelCacheDirectory"),
        ("migraphx", "migraphx_model_cache_dir"),
    ],
)
def test_each_checkpoint_has_its_own_folder_in_a_vendor_s_cache(added, tmp_path, backend, key):
    def folder(weight, operator="Mul", **options):
        model = parse(f"g (float[N] x) => (float[N] y) {{ y = {operator}(x, w) }}", w=np.float32([weight]))
        (tmp_path / "m.data").unlink(missing_ok=True)
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
        options[backend] = {"cache_dir": tmp_path / "cache"}
        [keys] = added(backend, source=tmp_path / "m.onnx", **options).values()
        return Path(keys[key])

    folders = {folder(1), folder(2), folder(1, "Add"), folder(1, dims={"N": 4}), folder(1)}

    assert len(folders) == 4
    assert folders == set((tmp_path / "cache").iterdir())


def test_migraphx_refuses_a_cache_that_all_checkpoints_would_share(added, monkeypatch, tmp_path):
    monkeypatch.setenv("ORT_MIGRAPHX_MODEL_CACHE_PATH", str(tmp_path))

    with pytest.raises(ortkiln.OptionError, match="unset it"):
        added("migraphx")


@pytest.mark.parametrize(
    ("backend", "options", "rounding"),
    [
        ("cuda", {}, "float16"),
        ("cuda", {"tf32": 0, "device_id": 1}, None),
        ("tensorrt", {"tf32": 0, "fp16": 1}, "float16"),
        ("tensorrt", {"tf32": 0, "sparsity": 1}, None),
        ("coreml", {}, "float16"),
        ("coreml", {"compute_units": "cpuonly"}, None),
        ("migraphx", {"precision": "bf16"}, "bfloat16"),
        ("directml", {}, None),
    ],
)
def test_the_options_tell_how_a_vendor_may_round(backend, options, rounding):
    assert select_engines("cpu", {backend: options}).rounding(backend) == rounding


def test_a_later_cuda_on_the_same_device_takes_tensorrt_s_leftovers(added):
    assert list(added("tensorrt", "iree-cpu", "cuda")) == ["TensorrtExecutionProvider", "CUDAExecutionProvider"]
    assert list(added("tensorrt", "cuda", cuda={"device_id": 1})) == list(added("tensorrt", "cpu"))


@pytest.mark.parametrize(("tf32", "variable", "need"), [(True, "0", "unset"), (False, None, "0"), (False, "1", "0")])
def test_tensorrt_s_tf32_must_agree_with_the_environment(dense, monkeypatch, tf32, variable, need):
    if variable:
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", variable)

    with pytest.raises(ortkiln.OptionError, match=f"NVIDIA_TF32_OVERRIDE (set to )?{need}"):
        Session(dense, "tensorrt", tensorrt=TensorRtOptions(tf32=tf32))
    assert Session(dense, ["tensorrt", "cpu"], tensorrt=TensorRtOptions(tf32=tf32)).backend == "cpu"


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (CudaOptions, {"device_id": -1}, "'device_id' is '-1'"),
        (CudaOptions, {"tf32": "perhaps"}, "'tf32' is 'perhaps'"),
        (TensorRtOptions, {"builder_optimization_level": 6}, "from 0 to 5"),
        (TensorRtOptions, {"auxiliary_streams": -2}, "from -1 to"),
        (TensorRtOptions, {"workspace_bytes": 0}, "above 0"),
        (TensorRtOptions, {"min_shapes": "x:1x4"}, "must all be given"),
        (TensorRtOptions, SHAPES | {"max_shapes": "y:8x4"}, "for the same inputs"),
        (TensorRtOptions, SHAPES | {"max_shapes": "x:1x4"}, "opt_shapes <= max_shapes"),
        (TensorRtOptions, SHAPES | {"max_shapes": "x:8"}, "one rank"),
        (TensorRtOptions, SHAPES | {"max_shapes": {"x": (-1, 4)}}, "as in x:1x3"),
        (CoreMlOptions, {"model_format": "mlmodel"}, "be MLProgram or NeuralNetwork"),
        (MiGraphXOptions, {"precision": "int8"}, "be exact, fp16 or bf16"),
    ],
)
def test_a_bad_value_is_refused_when_the_options_are_made(kind, fields, message):
    with pytest.raises(ortkiln.OptionError, match=message):
        kind(**fields)


@pytest.mark.parametrize(
    ("given", "message"), [(TensorRtOptions(), "must be a CudaOptions"), ({"fp16": 1}, "unknown option 'fp16' of cuda")]
)
def test_another_vendor_s_options_are_refused(dense, given, message):
    with pytest.raises(ortkiln.OptionError, match=message):
        Session(dense, "cpu", cuda=given)


@pytest.mark.parametrize(
    ("backend", "options", "error", "message"),
    [
        (["cuda", "cpu"], {"dims": {"batch": 1}}, ortkiln.OptionError, "one required back end"),
        (None, {"dims": {"batch": 1}}, ortkiln.OptionError, "one required back end"),
        ("cuda", {}, ortkiln.OptionError, "input 'x' has the size 'batch'"),
        ("cuda", {"dims": {"batch": 1}, "parallel_execution": True}, ortkiln.OptionError, "sequential"),
        ("cuda", {"dims": {"batch": 1}}, ortkiln.BackendUnavailable, "not installed"),
    ],
)
def test_the_rules_for_a_cuda_graph_are_checked_before_loading(dense, backend, options, error, message):
    with pytest.raises(error, match=message):
        Session(dense, backend, cuda=CudaOptions(cuda_graph=True), **options)
